//! Holds the stand-in for `nvidia-smi` to the forms and exit codes of NVIDIA's tool.

use std::io::{BufRead, BufReader};
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command, Stdio};

use testbed::nvidia::{self, Gpu, Gpus};
use testbed::{Workdir, output, run, until};

const USE: &str = "--query-gpu=index,utilization.gpu,memory.used --format=csv,noheader,nounits";
const BUSY: Gpu = Gpu::Used { percent: 87, memory_mib: 9000 };

fn tool(gpus: &Gpus, arguments: &str) -> Command {
    let mut command = Command::new(gpus.programs().join("nvidia-smi"));
    command.args(arguments.split(' '));
    command
}

#[track_caller]
fn assert_answer(gpus: &Gpus, arguments: &str, code: i32, text: &str) {
    let answer = output(&mut tool(gpus, arguments), "");
    assert_eq!((answer.status.code(), &*String::from_utf8_lossy(&answer.stdout)), (Some(code), text));
}

/// The tool ends at its next round once the lines are dropped.
fn start_loop(gpus: &Gpus, arguments: &str) -> (Child, impl Iterator<Item = String> + use<>) {
    let mut child = tool(gpus, &format!("{arguments} --loop-ms=10")).stdout(Stdio::piped()).spawn().unwrap();
    let lines = BufReader::new(child.stdout.take().unwrap()).lines().map(Result::unwrap);
    (child, lines.take(10_000))
}

#[test]
fn a_query_has_units_in_its_header_and_brackets_around_what_is_unknown() {
    let dir = Workdir::default();
    let gpus = Gpus::install(&dir, 4);
    for (index, gpu) in [BUSY, Gpu::NotAvailable, Gpu::Mig, Gpu::UncorrectedErrors(2)].into_iter().enumerate() {
        gpus.set(index, gpu);
    }
    let fields = "pci.bus_id,utilization.gpu,memory.total,ecc.errors.uncorrected.volatile.total,mig.mode.current";
    let all = "pci.bus_id, utilization.gpu [%], memory.total [MiB], ecc.errors.uncorrected.volatile.total, mig.mode.current\n\
               00000000:1A:00.0, 87, 81920, 0, Disabled\n\
               00000000:1B:00.0, [N/A], [N/A], 0, Disabled\n\
               00000000:1C:00.0, [N/A], 81920, 0, Enabled\n\
               00000000:1D:00.0, 0, 81920, 2, Disabled\n";
    assert_answer(&gpus, &format!("--query-gpu={fields} --format=csv,nounits"), 0, all);
    let with_units = "--query-gpu=index,utilization.gpu,memory.used --format=csv,noheader -i 0,0000:1d:00.0";
    assert_answer(&gpus, with_units, 0, "0, 87 %, 9000 MiB\n3, 0 %, 0 MiB\n");
    let listed = "GPU 1: NVIDIA A100-SXM4-80GB (UUID: GPU-7e57bed0-0000-4000-8000-000000000001)\n";
    assert_answer(&gpus, "-L --id=1", 0, listed);
    gpus.set(2, Gpu::MigInContainer);
    assert_answer(&gpus, &format!("{USE} --id=2"), 0, "2, [N/A], [Insufficient Permissions]\n");
}

#[test]
fn each_failure_has_its_documented_exit_code() {
    let dir = Workdir::default();
    let gpus = Gpus::install(&dir, 2);
    assert_answer(&gpus, "--query-gpu=index,heat --format=csv", 2, "Field \"heat\" is not a valid field to query.\n\n");
    for arguments in ["--query-gpu=index", "--no-such-flag", "-L --loop=0"] {
        assert_eq!(output(&mut tool(&gpus, arguments), "").status.code(), Some(2), "{arguments}");
    }
    assert_answer(&gpus, &format!("{USE} --id=2"), 6, "No devices were found\n");

    gpus.set(0, Gpu::Lost);
    let lost = "Unable to determine the device handle for GPU 0000:1A:00.0: GPU is lost.  Reboot the system to recover this GPU\n\n";
    assert_answer(&gpus, USE, 15, lost);
    assert_answer(&gpus, &format!("{USE} --id=1"), 0, "1, 0, 0\n");

    gpus.set(0, Gpu::Absent);
    assert_answer(&gpus, "--query-gpu=index,pci.bus_id --format=csv,noheader", 0, "0, 00000000:1B:00.0\n");
    gpus.set(1, Gpu::Absent);
    assert_answer(&gpus, USE, 6, "No devices were found\n");
}

#[test]
fn a_loop_has_one_header_and_follows_the_script() {
    let dir = Workdir::default();
    let gpus = Gpus::install(&dir, 1);
    gpus.set(0, Gpu::Lively);
    assert_answer(&gpus, USE, 0, "0, 0, 0\n");
    let (mut child, mut lines) = start_loop(&gpus, "--query-gpu=utilization.gpu --format=csv,nounits");
    assert_eq!(lines.next().unwrap(), "utilization.gpu [%]");
    let percents: Vec<u32> = lines.by_ref().take(20).map(|line| line.parse().unwrap()).collect();
    assert!(percents.iter().all(|percent| (1..=100).contains(percent)), "{percents:?}");
    assert!(percents.iter().any(|percent| *percent != percents[0]), "{percents:?}");

    gpus.set(0, Gpu::Lost);
    assert!(lines.any(|line| line == "[GPU is lost]"));
    gpus.set(0, Gpu::Hang);
    let status = format!("/proc/{}/status", child.id());
    until("the tool to hang, with SIGTERM blocked", || {
        std::fs::read_to_string(&status).unwrap().contains("SigBlk:\t0000000000004000")
    });
    gpus.set(0, BUSY);
    assert!(lines.any(|line| line == "87"));
    gpus.set(0, Gpu::Crash);
    assert_eq!(child.wait().unwrap().signal(), Some(11));
}

#[test]
fn a_steps_use_ends_with_its_shell_and_a_fault_stays() {
    let dir = Workdir::default();
    let gpus = Gpus::install(&dir, 4);
    let (sandbox, work) = (dir.open_folder("sandbox"), dir.open_folder("sandbox/gpujob-work"));
    let as_step = |played: &[Gpu]| {
        let script = format!("{}; {}/nvidia-smi {USE} --id=1,2,3", nvidia::play(played), gpus.programs().display());
        run(Command::new("sh").args(["-c", &script]).env("MESOS_SANDBOX", &work), "")
    };
    let as_executor = || output(tool(&gpus, &format!("{USE} --id=1")).env("MESOS_SANDBOX", &sandbox), "");
    assert_eq!(as_step(&[BUSY, Gpu::Mig]).unwrap(), "1, 87, 9000\n2, [N/A], 0\n3, [N/A], 0\n");
    assert_eq!(as_executor().stdout, b"1, 0, 0\n");
    as_step(&[Gpu::Lost]).unwrap_err();
    assert_eq!(as_executor().status.code(), Some(15));
    dir.write("sandbox/gpujob-work/gpu-use", "87 9000\n");
    assert_eq!(as_executor().stdout, b"1, 87, 9000\n");
}
