//! Starts and signals the task's command.

use std::collections::BTreeMap;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus, exit};
use std::time::Duration;
use std::{env, fs, thread};

use nix::sys::signal::{Signal, kill};
use nix::unistd::{Pid, User, getsid, setsid};
use serde_json::{Value, json};

/// As with the real executor, the whole launch travels in one argument, and so has the same size limit.
pub const LAUNCH_FLAG: &str = "--launch_info=";

fn flag(name: &str) -> Option<String> {
    env::args().find_map(|argument| argument.strip_prefix(&format!("--{name}=")).map(Into::into))
}

fn json_flag(name: &str) -> Option<Value> {
    flag(name).map(|text| serde_json::from_str(&text).unwrap())
}

fn variables(environment: &Value) -> impl Iterator<Item = (String, String)> {
    let all = environment["variables"].as_array().into_iter().flatten();
    all.filter_map(|variable| Some((variable["name"].as_str()?.into(), variable["value"].as_str()?.into())))
}

/// Returns once the command is in a session of its own. `ended` gets whether it succeeded, and Mesos's message.
pub fn start(task: &Value, ended: impl FnOnce(bool, String) + Send + 'static) -> Option<u32> {
    let command = json_flag("task_command").unwrap_or(task["command"].clone());
    let mut environment: BTreeMap<String, String> =
        env::vars().filter(|(name, _)| name != crate::TOKEN_VARIABLE).collect();
    environment.extend(variables(&json_flag("task_environment").unwrap_or_default()));
    environment.extend(variables(&command["environment"]));
    environment.insert(
        "MESOS_ALLOCATION_ROLE".into(),
        task["resources"][0]["allocation_info"]["role"].as_str().unwrap_or("*").into(),
    );

    let mut launch = json_flag("task_launch_info").unwrap_or(json!({}));
    launch["command"] = command;
    launch["environment"] = json!({"variables": environment.iter().map(|(name, value)| json!({"name": name, "type": "VALUE", "value": value})).collect::<Vec<_>>()});
    if let Some(rootfs) = flag("rootfs") {
        launch["rootfs"] = json!(rootfs);
        launch["working_directory"] = json!(flag("working_directory").or(flag("sandbox_directory")));
        if let Some(user) = flag("user").and_then(|name| User::from_name(&name).unwrap()) {
            nix::unistd::chown(".", Some(user.uid), Some(user.gid)).unwrap();
            launch["user"] = json!(user.name);
        }
    }
    let launcher_dir = format!("--launcher_dir={}", flag("launcher_dir").unwrap());
    let mut child = match Command::new(env::current_exe().unwrap())
        .args([format!("{LAUNCH_FLAG}{launch}"), launcher_dir])
        .env_remove(crate::TOKEN_VARIABLE)
        .spawn()
    {
        Ok(child) => child,
        Err(error) => {
            ended(false, format!("Command exited with status {}", error.raw_os_error().unwrap_or(1)));
            return None;
        }
    };
    let (id, pid) = (child.id(), Pid::from_raw(child.id().try_into().unwrap()));
    while getsid(Some(pid)) != Ok(pid) && child.try_wait().unwrap().is_none() {
        thread::sleep(Duration::from_millis(1));
    }
    thread::spawn(move || {
        let status = child.wait().unwrap();
        ended(status.success(), describe(status));
    });
    Some(id)
}

fn describe(status: ExitStatus) -> String {
    let Some(signal) = status.signal() else { return format!("Command exited with status {}", status.code().unwrap()) };
    let name = match Signal::try_from(signal) {
        Ok(Signal::SIGHUP) => "Hangup",
        Ok(Signal::SIGINT) => "Interrupt",
        Ok(Signal::SIGABRT) => "Aborted",
        Ok(Signal::SIGKILL) => "Killed",
        Ok(Signal::SIGSEGV) => "Segmentation fault",
        Ok(Signal::SIGPIPE) => "Broken pipe",
        Ok(Signal::SIGTERM) => "Terminated",
        _ => &format!("Unknown signal {signal}"),
    };
    format!("Command terminated with signal {name}{}", if status.core_dumped() { " (core dumped)" } else { "" })
}

/// The second half of `start`, in the child.
pub fn become_task(launch_info: &str) -> ! {
    setsid().unwrap();
    let launch: Value = serde_json::from_str(launch_info).unwrap();
    let program = launch["command"]["value"].as_str().unwrap_or_default();
    let error = if launch["rootfs"].is_string() {
        let mut containerizer = Command::new(format!("{}/mesos-containerizer", flag("launcher_dir").unwrap()));
        containerizer.args(["launch", "--unshare_namespace_mnt", &format!("{LAUNCH_FLAG}{launch_info}")]).exec()
    } else {
        let mut argv: Vec<&str> =
            launch["command"]["arguments"].as_array().into_iter().flatten().filter_map(Value::as_str).collect();
        let mut command = Command::new(program);
        if launch["command"]["shell"] != false {
            (command, argv) = (Command::new("sh"), vec!["sh", "-c", program]);
        }
        command
            .arg0(argv.first().unwrap_or(&program))
            .args(argv.iter().skip(1))
            .env_clear()
            .envs(variables(&launch["environment"]))
            .exec()
    };
    eprintln!("Failed to execute command: {error}");
    exit(1)
}

/// Signals `root`, its descendants and every member of their sessions. All are stopped first, so that none escapes.
/// Returns them with their whole command lines, as the real executor prints them.
pub fn signal_tree(root: u32, signal: Signal) -> String {
    let mut tree = vec![i32::try_from(root).unwrap()];
    let mut stopped = 0;
    while stopped < tree.len() {
        tree[stopped..].iter().for_each(|pid| _ = kill(Pid::from_raw(*pid), Signal::SIGSTOP));
        stopped = tree.len();
        for stat in fs::read_dir("/proc")
            .unwrap()
            .flatten()
            .filter_map(|entry| fs::read_to_string(entry.path().join("stat")).ok())
        {
            let Some((Ok(pid), rest)) =
                stat.split_once(' ').zip(stat.rsplit_once(") ")).map(|((pid, _), (_, rest))| (pid.parse(), rest))
            else {
                continue;
            };
            // After the state come the parent, the group and the session.
            let related = rest.split(' ').skip(1).take(3).any(|id| id.parse().is_ok_and(|id| tree.contains(&id)));
            if related && !tree.contains(&pid) {
                tree.push(pid);
            }
        }
    }
    let mut drawing = "[ \n".to_owned();
    for (position, pid) in tree.iter().enumerate() {
        let command_line = fs::read(format!("/proc/{pid}/cmdline")).unwrap_or_default();
        let branch = if position == 0 { "-+-" } else { " \\---" };
        drawing += &format!("{branch} {pid} {}\n", String::from_utf8_lossy(&command_line).replace('\0', " "));
    }
    for signal in [signal, Signal::SIGCONT] {
        tree.iter().for_each(|pid| _ = kill(Pid::from_raw(*pid), signal));
    }
    drawing + "]"
}
