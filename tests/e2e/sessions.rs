//! `exec` and `port-forward`.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpStream};
use std::process::{Command, Stdio};

use testbed::{Daemon, SERVER_API, built, image, run};

use crate::harness::*;

/// Returns the command, and the address at which it listens.
pub fn forward_port(bed: &Testbed, arguments: &[&str]) -> (Daemon, String) {
    let forwarder = gpujob_daemon(bed, &format!("forward-{:x}", fastrand::u32(..)), arguments);
    let address = eventually("the port to be forwarded", || {
        let log = forwarder.log();
        log.split_once("Forwarding from ")
            .and_then(|(_, rest)| rest.split_once(' '))
            .map(|(address, _)| address.to_owned())
            .ok_or(log.clone())
    });
    (forwarder, address)
}

/// Once a connection's input has ended, it answers with its index and that input.
const ECHO_SERVER: &str = "#!/usr/bin/python3
import os, socket
server = socket.create_server(('127.0.0.1', int(os.environ['GPUJOB_PORT_ECHO'])))
while True:
    with server.accept()[0] as connection, connection.makefile('rb') as reader:
        if data := reader.read():
            connection.sendall(os.environ['GPUJOB_INDEX'].encode() + data)
";

/// Types into a shell on a terminal, as a person would. Each `await_text` is something that the shell must print.
const TERMINAL_USER: &str = r#"
import fcntl, os, pty, struct, sys, termios
pid, terminal = pty.fork()
if pid == 0:
    fcntl.ioctl(0, termios.TIOCSWINSZ, struct.pack("4H", 30, 100, 0, 0))
    os.execvp("sh", ["sh", "-c", 'before=$(stty -g); "$@"; echo "code $?"; [ "$before" = "$(stty -g)" ] && echo restored', "sh"] + sys.argv[1:])
seen = b""
def await_text(keys, text):
    global seen
    os.write(terminal, keys)
    while text not in seen:
        seen += os.read(terminal, 4096)
        print(seen, file=sys.stderr)
    seen = seen.split(text, 1)[1]
await_text(b"", b"PROMPT>")
await_text(b"echo $(stty size) $TERM\r", b"30 100 vt220")
fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 40, 120, 0, 0))
await_text(b"until stty size | grep 40; do sleep 0.1; done\r", b"40 120")
await_text(b"sh -c 'echo $((6 * 7)); exec sleep 999'\r", b"42")
await_text(b"\x03", b"PROMPT>")
await_text(b"exit 5\r", b"code 5")
await_text(b"", b"restored")
"#;

#[test]
fn a_command_joins_its_task_with_streams_a_terminal_and_an_exit_code() {
    if !(testbed::has_root() && image::can_build()) {
        return;
    }
    let mut bed = Testbed::start(&[]);
    image::build(&bed.dir);
    bed.add_isolating_agent(&with_free_ports(GPU_AGENT, 4), &[]);
    let controller = bed.controller(&[]);
    assert_says(command(&bed, "exec job -- true").exits(3).stderr, &["needs the gpujob server"]);
    let _server = bed.server(&[]);
    bed.kube.kubectl("create secret generic login --from-literal=TOKEN=hunter2");
    bed.submit(
        "job",
        &format!(
            "workspace: {{size: 10Mi}}, defaults: {{envFrom: [{{secretRef: {{name: login}}}}]}}, steps: [
               {{name: plain, needs: [], array: {{count: 2}}, ports: [echo], script: {ECHO_SERVER:?},
                 readiness: {{tcp: {{port: echo}}, periodSeconds: 1}}}},
               {{name: boxed, needs: [], image: busybox, script: 'touch boxed; sleep 999'}}]"
        ),
    );
    bed.await_status("job", |status| {
        let is_ready = |index: usize| status["steps"][0]["tasks"][index]["readiness"]["ready"] == true;
        is_ready(0) && is_ready(1) && status["steps"][1]["phase"] == "Running"
    });
    let exec = |flags: &str, script: &str, input: &str| {
        gpujob(
            &bed,
            &[&["exec", "job"], &flags.split(' ').collect::<Vec<_>>()[..], &["--", "sh", "-c", script]].concat(),
            input,
        )
    };

    let tell = "echo $(id -u) $TOKEN $GPUJOB_STEP $GPUJOB_INDEX $FROM_IMAGE ${PWD##*/} boxed*";
    for (flags, expected) in
        [("--step plain --index 1", "plain 1"), ("--step plain", "plain 0"), ("--step boxed", "boxed yes")]
    {
        // A task is running a moment before its program does.
        eventually("the task's surroundings", || {
            let told = exec(flags, tell, "").exits(0).text();
            if told == format!("65534 hunter2 {expected} run-1 boxed\n") { Ok(()) } else { Err(told) }
        });
    }
    let ran = exec("--step boxed", "cat; echo out; echo err >&2; exit 7", "unread").exits(7);
    assert_eq!((ran.text(), ran.stderr), ("out\n".into(), "err\n".into()));
    exec("--step boxed", "kill -9 $$", "").exits(137);
    command(&bed, "exec job --step boxed -- no-such-program").exits(127);
    let lines = "a line\n".repeat(500_000);
    assert!(exec("-i --step plain", "cat", &lines).exits(0).text() == lines);
    assert_eq!(exec("-i --step plain", "head -1", &lines).exits(0).text(), "a line\n");

    // Output that nobody reads holds up neither the input nor a signal.
    let mut unread = Command::new(built("gpujob"));
    unread.args([
        "exec",
        "-i",
        "job",
        "--step",
        "plain",
        "--",
        "sh",
        "-c",
        "head -c 999999 /dev/zero; cat >/dev/null; sleep 999",
    ]);
    let mut unread =
        unread.envs(bed.kube.client_variables()).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    unread.stdin.as_mut().unwrap().write_all(lines.as_bytes()).unwrap();
    run(Command::new("kill").arg(unread.id().to_string()), "").unwrap();
    assert_eq!(unread.wait().unwrap().code(), Some(130));

    let mut terminal = Command::new("timeout");
    terminal.args(["60", "python3", "-c", TERMINAL_USER]).arg(built("gpujob"));
    terminal.args("exec -it job --step boxed -- env PS1=PROMPT> sh".split(' '));
    run(terminal.envs(bed.kube.client_variables()).env("TERM", "vt220"), "").unwrap();

    // A command ends when its user leaves, and nothing of it stays in the sandbox.
    let sleeper = ["exec", "job", "--step", "plain", "--", "sh", "-c", "echo begun; exec sleep 98765"];
    let mut leaving = gpujob_daemon(&bed, "leaving", &sleeper);
    until("the command to begin", || leaving.log().contains("begun"));
    leaving.kill();
    until("the command to end", || run(Command::new("pgrep").args(["-xf", "sleep 98765"]), "").is_err());
    until("its folder to go", || !files_under(&bed, "").iter().any(|path| path.contains("/containers/exec-")));

    let (_forwarder, address) = forward_port(&bed, &["port-forward", "job", "--index", "1", "echo"]);
    let sent = noise(3 << 20);
    let mut connection = TcpStream::connect(&address).unwrap();
    connection.write_all(&sent).unwrap();
    connection.shutdown(Shutdown::Write).unwrap();
    let mut received = Vec::new();
    connection.read_to_end(&mut received).unwrap();
    assert!(received == [b"1", &sent[..]].concat(), "{} bytes came back", received.len());

    for (line, words) in [
        ("exec job -- true", "job runs several steps; choose one of boxed, plain with --step"),
        ("exec job --step other -- true", "has no running step other"),
        ("exec job --step plain --index 2 -- true", "has no running task with the index 2"),
        ("port-forward job 22", "has no running task with a port named 22; it has echo"),
        ("port-forward job --step boxed echo", "add that name to the step's ports"),
    ] {
        assert_says(command(&bed, line).exits(3).stderr, &[words]);
    }

    // Whoever can write status still reaches neither another port nor another job's task.
    let task = bed.status("job")["steps"][0]["tasks"][0].clone();
    bed.submit("forged", "suspend: true, steps: [{name: plain, script: 'true'}]");
    drop(controller);
    let forge = |job: &str, task: serde_json::Value| {
        let patch = json!({"status": {"steps": [{"name": "plain", "tasks": [task]}]}}).to_string();
        bed.kube.try_kubectl(&["patch", "gj", job, "--subresource=status", "--type=merge", "-p", &patch], "").unwrap();
    };
    forge("forged", task.clone());
    assert_says(command(&bed, "exec forged -- true").exits(3).stderr, &["names a task of another job"]);
    let mut elsewhere = task;
    elsewhere["addresses"]["echo"] = json!(bed.agents[0].address());
    forge("job", elsewhere);
    let raw = format!("{SERVER_API}/namespaces/default/gpujobs/job/portforward?port=echo");
    assert_says(bed.kube.read(&raw).unwrap_err(), &["a port that its task does not hold"]);
}

/// Prints what a command writes to a terminal of 30 rows and 100 columns, and exits with the command's code.
const ON_A_TERMINAL: &str = r#"
import fcntl, os, pty, struct, sys, termios
pid, terminal = pty.fork()
if pid == 0:
    fcntl.ioctl(0, termios.TIOCSWINSZ, struct.pack("4H", 30, 100, 0, 0))
    os.execvp(sys.argv[1], sys.argv[1:])
try:
    while data := os.read(terminal, 4096):
        sys.stdout.buffer.write(data)
except OSError:
    pass
sys.exit(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
"#;

#[test]
fn a_command_waits_for_a_task_that_is_starting_and_its_terminal_has_a_size_every_time() {
    let mut bed = Testbed::start(&[]);
    // The step's tar waits, so that the task runs for a while before its program does.
    let gate = bed.dir.path.join("files/unpack").display().to_string();
    let slow_tar = format!("#!/bin/sh\nuntil test -e {gate}; do sleep 0.1; done\nPATH=/usr/bin:/bin exec tar \"$@\"\n");
    run(Command::new("chmod").args(["755", &bed.dir.write("tools/tar", slow_tar)]), "").unwrap();
    let variables = json!({"PATH": format!("{}/tools:/usr/bin:/bin", bed.dir.path.display())}).to_string();
    bed.add_agent_with(CPU_AGENT, &[("MESOS_EXECUTOR_ENVIRONMENT_VARIABLES", &variables)]);
    let store = bed.folder_store();
    let (_controller, _server) = (bed.controller(&[&store]), bed.server(&[&store]));
    // The master still offers a paused agent, so the task is launched and does not start.
    bed.agents[0].daemon.pause();
    bed.dir.write("project/input", "uploaded");
    let manifest = bed.manifest("job", "steps: [{name: a, env: [{name: WORD, value: set}], script: HOLD}]");
    let _runner =
        gpujob_daemon(&bed, "runner", &["run", "--upload", "project", "-f", &bed.dir.write("job.yaml", manifest)]);
    bed.shows("job", "Starting");

    let mut early = gpujob_daemon(&bed, "early", &["exec", "job", "--", "sh", "-c", "echo $WORD $(cat input)"]);
    until("the command to wait", || early.log().contains("is starting; waiting for it"));
    bed.agents[0].daemon.resume();
    until("the command to join", || files_under(&bed, "").iter().any(|path| path.contains("/containers/exec-")));
    bed.dir.write("files/unpack", "");
    assert!(early.wait().success(), "{}", early.log());
    assert!(early.log().ends_with("\nset uploaded\n"), "{}", early.log());

    for _ in 0..10 {
        let mut terminal = Command::new("timeout");
        terminal.args(["120", "python3", "-c", ON_A_TERMINAL]).arg(built("gpujob"));
        terminal.args("exec -it job -- stty size".split(' ')).envs(bed.kube.client_variables());
        let output = testbed::output(&mut terminal, "");
        assert_eq!((output.status.code(), &*String::from_utf8_lossy(&output.stdout)), (Some(0), "30 100\r\n"));
    }
}
