//! Scripts for sbatch are imported, and run as they were written.

use testbed::isolation::with_own_network;

use crate::harness::*;

const EXAMPLES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/slurm");

fn import(bed: &Testbed, arguments: &[&str], script: &str) -> String {
    gpujob(bed, &[&["import", "slurm"], arguments].concat(), script).exits(0).text()
}

/// The job gets the name that the script asks for, without a random ending.
fn submit(bed: &Testbed, arguments: &[&str], script: &str) {
    let manifest = import(bed, arguments, script);
    let prefix = manifest.lines().find_map(|line| line.trim().strip_prefix("generateName: ")).unwrap();
    gpujob(bed, &["run", "-f", "-", "--detach", "--name", prefix.trim_end_matches('-')], &manifest).exits(0);
}

fn sorted_lines(text: &str) -> Vec<&str> {
    let mut lines: Vec<&str> = text.lines().collect();
    lines.sort();
    lines
}

#[test]
fn an_array_and_a_script_that_requeues_itself_run_unedited() {
    let bed = Testbed::start(&[GPU_AGENT]);
    let _controller = bed.controller(&[]);
    for example in ["array", "requeue"] {
        submit(&bed, &[&format!("{EXAMPLES}/{example}.sbatch"), "--workspace-size=1Gi"], "");
    }
    let in_files = format!("--sbatch=--chdir={}", bed.dir.open_folder("files"));
    let login = "#!/bin/bash -l\n#SBATCH -J once -o out -e err\nsrun echo \"$1\" $#\necho wrong >&2\nexit 75";
    submit(&bed, &["-", &in_files, "--", "$(a b)", ""], login);
    let warned = "#!/bin/sh\n#SBATCH -J warned -n2 -t1 --signal=INT@45 -o warned\n\
                  srun -l bash -c 'trap \"echo INT; exit\" INT; while :; do sleep 0.1; done'";
    submit(&bed, &["-", &in_files], warned);

    assert_eq!(bed.ends("seeds", "Succeeded")["steps"][0]["completedIndexes"], "0-4");
    let line = "seed 10 of 5 found 3.0 on 2 CPUs\n";
    assert_eq!(command(&bed, "logs seeds --index 3").exits(0).text(), line);
    command(&bed, "cp seeds:logs files/logs").exits(0);
    assert_eq!(
        files_under(&bed, "files/logs"),
        ["001", "002", "003", "010", "020"].map(|id| format!("seeds-{id}.out"))
    );
    assert_eq!(bed.file("logs/seeds-010.out"), line);

    let attempts = bed.ends("slices", "Succeeded")["steps"][0]["attempts"].as_u64().unwrap();
    assert!(attempts >= 2);
    command(&bed, "cp slices files/slices").exits(0);
    let outputs: Vec<String> =
        files_under(&bed, "files/slices").into_iter().filter(|name| name.starts_with("slurm-")).collect();
    assert_eq!(outputs.len(), 1, "the job's id has changed");
    let output = bed.file(&format!("slices/{}", outputs[0]));
    let numbers_after = |word: &str| -> Vec<u64> {
        output.lines().filter_map(|line| line.strip_prefix(word)?.split(' ').next()?.parse().ok()).collect()
    };
    assert_eq!(numbers_after("epoch "), Vec::from_iter(1..=16), "{output}");
    assert_eq!(numbers_after("restart "), Vec::from_iter(0..attempts), "{output}");

    // A script's own exit code never makes it run again.
    let once = &bed.ends("once", "Failed")["steps"][0];
    assert_eq!((&once["attempts"], &once["exitCode"]), (&json!(1), &json!(1)));
    assert_eq!(bed.file("out"), "$(a b) 2\n");
    assert_says(bed.file("err"), &["wrong\n", "exited with code 75"]);
    assert_says(&once["logTail"], &["wrong"]);

    bed.ends("warned", "Succeeded");
    assert_eq!(sorted_lines(&bed.file("warned")), ["0: INT", "1: INT"]);
}

#[test]
fn each_submission_is_a_job_with_an_id_of_its_own_and_an_array_goes_on_after_a_failure() {
    let bed = Testbed::start(&[GPU_AGENT]);
    let _controller = bed.controller(&[]);
    let in_files = format!("--sbatch=--chdir={}", bed.dir.open_folder("files"));
    let script =
        "#!/bin/sh\n#SBATCH -J tune\necho $SLURM_JOB_ID >id-$1\nuntil test -e go; do sleep 0.1; done\ntest $1 = 0.01";
    let start = |rate: &str| {
        let file = bed.dir.write(&format!("{rate}.yaml"), import(&bed, &["-", &in_files, "--", rate], script));
        let run = gpujob_daemon(&bed, rate, &["run", "-f", &file]);
        until("the script to start", || !bed.file(&format!("id-{rate}")).is_empty());
        run
    };
    let (mut first, mut second) = (start("0.1"), start("0.01"));
    bed.dir.write("files/go", "");
    assert_eq!([first.wait().code(), second.wait().code()], [Some(1), Some(0)]);
    assert_says(first.log(), &["gpujob/tune-", "exited with code 1"]);
    assert_ne!(bed.file("id-0.1"), bed.file("id-0.01"));

    submit(&bed, &["-", &in_files], "#!/bin/sh\n#SBATCH -J sweep -a 0-2%1\ntest $SLURM_ARRAY_TASK_ID != 0");
    let step = &bed.ends("sweep", "Failed")["steps"][0];
    assert_eq!([&step["failedIndexes"], &step["completedIndexes"]], ["0", "1-2"]);
}

#[test]
fn the_script_runs_once_and_srun_reaches_every_node() {
    let mut bed = Testbed::start(&[]);
    for _ in 0..2 {
        bed.add_agent_with(
            GPU_AGENT,
            &[("MESOS_ATTRIBUTES", "gpu_isolation:none;gpu_model:a100;features:ib;features:nvlink")],
        );
    }
    let files = bed.dir.open_folder("files");
    let _controller = bed.controller(&[]);
    // It takes longer to save on the second node, and notes every SIGTERM.
    let saver = "import os, signal, sys, time\n\
                 node, terms = os.environ['NODE_RANK'], []\n\
                 signal.signal(signal.SIGTERM, lambda *_: terms.append(1))\n\
                 open(f'{sys.argv[1]}.{node}', 'w')\n\
                 while not terms: time.sleep(0.1)\n\
                 time.sleep(3 * int(node))\n\
                 print(f'{sys.argv[1]}: {node} saved after {len(terms)}')";
    bed.dir.write("files/saver.py", saver);
    let script = r#"#!/bin/bash
#SBATCH -J wide -N2 --ntasks-per-node=2 --gpus-per-task=a100:1 -C ib&nvlink -o wide.out
echo "$SLURM_NNODES $SLURM_RESTART_COUNT" >>starts
if [[ ! $SLURM_RESTART_COUNT ]]; then
  srun -n2 python3 saver.py requeue &
  until [[ -e requeue.0 && -e requeue.1 ]]; do sleep 0.1; done
  srun --overlap -r1 -N1 -n1 scontrol requeue $SLURM_JOB_ID
fi
export task='a "b'
unset PYTHONUNBUFFERED
mkdir within && cd within || exit
srun --cpu-bind none --unbuf bash >tasks <<<'echo $SLURM_PROCID $SLURM_LOCALID $NODE_RANK $CUDA_VISIBLE_DEVICES $task ${PWD##*/} $PYTHONUNBUFFERED'
srun --nodes=1 --ntasks=1 -w "$(scontrol show hostnames | head -1)" printenv NODE_RANK >first
for _ in 1 2; do srun -l -n2 -o 'task-%t' --open-mode=truncate seq 3000 | wc -l >>counts; done
srun -K bash -c '((SLURM_PROCID != 3)) && sleep 999; echo broken >&2; exit 200' | cat
echo "codes ${PIPESTATUS[0]} $(srun -n2 --wait=1 bash -c 'sleep ${SLURM_PROCID}000' 2>/dev/null || echo $?)"
srun -n2 python3 ../saver.py cancel
"#;
    submit(&bed, &["-", &format!("--sbatch=-D {files}")], script);
    eventually("the last tasks", || {
        let is_ready =
            ["0", "1"].iter().all(|node| files_under(&bed, "files").contains(&format!("within/cancel.{node}")));
        if is_ready { Ok(()) } else { Err((bed.status("wide")["message"].clone(), bed.file("wide.out"))) }
    });
    assert_eq!(bed.file("starts"), "2 \n2 1\n");
    let tasks = ["0 0 0 0", "1 1 0 1", "2 0 1 0", "3 1 1 1"].map(|task| format!("{task} a \"b within"));
    assert_eq!(sorted_lines(&bed.file("within/tasks")), tasks);
    assert_eq!(bed.file("within/first"), "0\n");
    assert_eq!(bed.file("within/counts"), "6000\n6000\n");
    assert!(bed.file("within/task-1") == String::from_iter((1..=3000).map(|number| format!("1: {number}\n"))));

    command(&bed, "cancel wide").exits(0);
    bed.ends("wide", "Failed");
    let saved = ["requeue: 0", "requeue: 1", "cancel: 0", "cancel: 1"].map(|who| format!("{who} saved after 1\n"));
    assert_says(bed.file("wide.out"), &saved.each_ref().map(String::as_str));
    assert_says(command(&bed, "logs wide").exits(0).text(), &["task 3 exited with code 200", "codes 200 143\n"]);
    assert_eq!(command(&bed, "logs wide --all").exits(0).text().matches(&saved[3]).count(), 1);

    submit(&bed, &["-", &format!("--sbatch=-J short -N2 -D {files}/within")], "#!/bin/sh\ntrue");
    bed.ends("short", "Succeeded");
    assert!(files_under(&bed, "files").iter().all(|path| !path.contains(".slurm-")));
    assert_nothing_left(&bed.master);
}

#[test]
#[ignore = "needs root, and GPUJOB_TEST_PYTHON: a folder whose bin/python3 has PyTorch"]
fn the_two_node_script_trains_with_real_pytorch() {
    let prefix = std::env::var("GPUJOB_TEST_PYTHON").unwrap();
    let environment = json!({"PATH": format!("{prefix}/bin:/usr/bin:/bin"), "GLOO_SOCKET_IFNAME": "lo"}).to_string();
    with_own_network(|| {
        let mut bed = Testbed::start(&[]);
        for _ in 0..2 {
            bed.add_agent_with(CPU_AGENT, &[("MESOS_EXECUTOR_ENVIRONMENT_VARIABLES", &environment)]);
        }
        let shared = bed.dir.open_folder("shared");
        let _controller = bed.controller(&["--lease-duration-seconds=60", "--allow-host-path", &shared]);
        submit(&bed, &[&format!("{EXAMPLES}/two-nodes.sbatch"), "--shared-path", &shared], "");
        bed.ends("two-nodes", "Succeeded");
        let expected = [0, 1, 2, 3].map(|rank| format!("rank {rank} on node {} learned 3.000", rank / 2));
        assert_says(command(&bed, "logs two-nodes").exits(0).text(), &expected.each_ref().map(String::as_str));
    });
}
