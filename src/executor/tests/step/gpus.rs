//! Steps with the testbed's pretend `nvidia-smi`.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use gpujob_contract::gpu::{GpuFault, GpuSample, GpuVendor, LiveGpus};
use gpujob_contract::instructions::{Gpus, Program};
use gpujob_contract::report::{Ending, Report};
use gpujob_contract::sandbox::GPUS_FILE;
use serde_json::json;
use testbed::nvidia::{self, Gpu};
use testbed::{Workdir, eventually, isolation, run, until};

use crate::{SECOND, SUCCESS, Step, script};

const HOLD: &str = "until test -e released; do sleep 0.1; done";
const BUSY: Gpu = Gpu::Used { percent: 80, memory_mib: 900 };

/// An agent with four GPUs that it does not fence.
struct Machine {
    gpus: nvidia::Gpus,
    _dir: Workdir,
}

impl Machine {
    fn new() -> Self {
        let dir = Workdir::default();
        Self { gpus: nvidia::Gpus::install(&dir, 4), _dir: dir }
    }

    fn start(&self, indexes: &[u32], text: &str) -> Step {
        let gpus = Gpus { count: indexes.len() as u32, indexes: Some(indexes.into()), ..Gpus::default() };
        self.start_program(Program { gpus, ..script(text) })
    }

    fn start_program(&self, program: Program) -> Step {
        Step::start_on_path(program, 600 * SECOND, &format!("{}:/usr/bin:/bin", self.gpus.programs().display()))
    }
}

impl Step {
    fn await_sample(&mut self, holds: impl Fn(&GpuSample) -> bool) -> GpuSample {
        loop {
            if let Ok(sample) = serde_json::from_value(self.next("Sample")["gpu"].clone())
                && holds(&sample)
            {
                return sample;
            }
        }
    }

    fn await_live(&self, holds: impl Fn(&LiveGpus) -> bool) -> LiveGpus {
        eventually("the GPUs' file", || {
            let text = fs::read_to_string(self.dir.path.join(GPUS_FILE)).unwrap_or_default();
            serde_json::from_str(&text).ok().filter(&holds).ok_or(text)
        })
    }

    fn release(&mut self) -> Report {
        self.dir.write("gpujob-work/released", "");
        self.end().0
    }

    /// The processes that have this step's sandbox, which the tool and the process that runs it do too.
    fn processes(&self) -> usize {
        let variable = format!("MESOS_SANDBOX={}\0", self.dir.path.display());
        let all =
            fs::read_dir("/proc").unwrap().flatten().filter_map(|entry| fs::read(entry.path().join("environ")).ok());
        all.filter(|variables| String::from_utf8_lossy(variables).contains(&variable)).count()
    }
}

#[test]
fn only_the_tasks_own_gpus_are_measured_and_no_process_stays() {
    let machine = Machine::new();
    machine.gpus.set_all(Gpu::Used { percent: 100, memory_mib: 70000 });
    machine.gpus.set(1, BUSY);
    machine.gpus.set(3, Gpu::Idle);
    let mut step = machine.start(&[1, 3], HOLD);
    assert_eq!(step.await_sample(|_| true).all_idle_millis, 0);
    let live = step.await_live(|live| !live.readings.is_empty());
    assert_eq!(Vec::from_iter(live.readings.iter().map(|reading| reading.utilization_percent)), [Some(80), Some(0)]);
    assert!(step.processes() >= 3);
    let report = step.release();
    let totals = report.gpu.unwrap();
    assert_eq!((report.ending, report.bad_gpu), (SUCCESS, None));
    assert_eq!((totals.mean_utilization_percent, totals.never_used), (40, 1));
    assert_eq!((totals.peak_memory_mib, totals.total_memory_mib), (Some(900), Some(81920)));
    assert_eq!(totals.idle_millis * 2, totals.measured_millis);
    until("the step's processes to end", || step.processes() == 0);
}

#[test]
fn idle_time_ends_with_work_or_with_the_tools_silence_and_measuring_goes_on_afterwards() {
    std::thread::scope(|scope| {
        for interruption in [BUSY, Gpu::Hang, Gpu::Crash, Gpu::NotAvailable, Gpu::Lost] {
            scope.spawn(move || {
                let machine = Machine::new();
                let mut step = machine.start(&[0], HOLD);
                step.await_sample(|sample| sample.all_idle_millis > 0);
                machine.gpus.set(0, interruption);
                let interrupted = step.await_sample(|sample| sample.all_idle_millis == 0);
                machine.gpus.set(0, Gpu::Idle);
                let later = step.await_sample(|sample| sample.all_idle_millis > 0);
                let measured_since = later.totals.measured_millis - interrupted.totals.measured_millis;
                assert!(later.all_idle_millis <= measured_since, "{interruption:?}");
                assert_eq!(step.release().ending, SUCCESS);
            });
        }
    });
}

#[test]
fn a_step_that_cannot_be_measured_runs_and_fails_as_any_other() {
    let machine = Machine::new();
    for (index, gpu) in [Gpu::MigInContainer, Gpu::Crash, Gpu::Hang].into_iter().enumerate() {
        machine.gpus.set(index, gpu);
    }
    let failing = format!("{HOLD}; exit 3");
    let one_of_any = || Program { gpus: Gpus { count: 1, ..Gpus::default() }, ..script(&failing) };
    let other_machine = Machine::new();
    for (mut step, problem) in [
        (machine.start(&[0], &failing), "MIG"),
        (machine.start(&[1], &failing), "tool has failed"),
        (other_machine.start_program(one_of_any()), "other GPUs than its own"),
        (Step::start_on_path(one_of_any(), SECOND, "/usr/bin:/bin"), "no nvidia-smi"),
        (machine.start(&[2], &failing), "does not answer"),
    ] {
        step.await_live(|live| live.problem.as_ref().is_some_and(|own| own.contains(problem)));
        let report = step.release();
        assert_eq!((report.ending, report.gpu, report.bad_gpu), (Ending::Exited { code: 3 }, None, None), "{problem}");
        until("the step's processes to end", || step.processes() == 0);
    }
}

#[test]
fn a_bad_gpu_keeps_the_program_from_starting_and_its_neighbour_does_not() {
    for (gpu, fault) in [
        (Gpu::Lost, "is missing"),
        (Gpu::Absent, "is missing"),
        (Gpu::UncorrectedErrors(2), "the GPU at 00000000:1D:00.0 has 2 uncorrected memory errors"),
        (Gpu::Used { percent: 0, memory_mib: 30000 }, "holds 30000 MiB of another process's memory"),
    ] {
        let machine = Machine::new();
        machine.gpus.set(3, gpu);
        let mut step = machine.start(&[0, 3], "echo 1 >ran");
        assert_eq!(machine.start(&[2], "true").end().0.ending, SUCCESS, "{gpu:?}");
        let (report, _) = step.end();
        assert!(matches!(report.ending, Ending::NotStarted { .. }) && step.file("ran").is_empty(), "{report:?}");
        assert!(report.bad_gpu.unwrap().describe().contains(fault) && report.log_tail.contains(fault), "{gpu:?}");
    }
}

#[test]
fn a_gpu_is_blamed_only_for_a_failure_or_a_stop_and_only_if_it_is_bad() {
    let machine = Machine::new();
    let [lost, full] = [Gpu::Lost, Gpu::Used { percent: 100, memory_mib: 81900 }].map(|gpu| nvidia::play(&[gpu]));
    for (text, is_blamed) in [
        (format!("{lost}; exit 1"), true),
        (format!("{lost}; kill -ABRT $$"), true),
        (format!("{lost}; exit 0"), false),
        (format!("{full}; echo CUDA out of memory; exit 1"), false),
    ] {
        let (report, _) = machine.start(&[0], &text).end();
        assert!(report.ending.exit_code().is_some());
        assert_eq!(matches!(report.bad_gpu, Some(GpuFault::Missing { .. })), is_blamed, "{text}");
        assert_eq!(report.bad_gpu.is_some(), is_blamed, "{text}");
    }
    let mut stopped = machine.start(&[0], &format!("{lost}; echo 1 >ready; {HOLD}"));
    stopped.await_file("ready");
    stopped.order(json!({"Stop": {}}));
    assert!(stopped.end().0.bad_gpu.is_some());
}

#[test]
fn memory_that_outlasts_a_failed_program_is_a_strangers_unless_it_is_freed_or_a_command_has_joined_the_step() {
    let machine = Machine::new();
    let [mut stranger, mut freed, mut joined] =
        [0, 1, 2].map(|index| machine.start(&[index], &format!("echo $$ >pids; {HOLD}; exit 1")));
    for step in [&stranger, &freed, &joined] {
        step.await_file("pids");
    }
    let mut enter = Command::new(env!("CARGO_BIN_EXE_gpujob-executor"));
    run(enter.args(["enter", "", "true"]).env("MESOS_SANDBOX", &joined.dir.path), "").unwrap();
    machine.gpus.set_all(Gpu::Used { percent: 0, memory_mib: 30000 });
    for step in [&stranger, &freed] {
        step.dir.write("gpujob-work/released", "");
        until("the program to end", || !step.has_left_a_process());
    }
    assert_eq!(joined.release().bad_gpu, None);
    machine.gpus.set(1, Gpu::Idle);
    assert_eq!(freed.end().0.bad_gpu, None);
    assert!(matches!(stranger.end().0.bad_gpu, Some(GpuFault::ForeignMemory { mebibytes: 30000, .. })));
}

/// In a gang, the peers of the rank with the bad GPU fail too, and the controller then stops that rank.
#[test]
fn a_stop_during_the_check_after_a_failure_leaves_the_failure_and_its_cause() {
    let machine = Machine::new();
    let mut step = machine.start(&[0], &format!("echo $$ >pids; {HOLD}; exit 1"));
    step.await_file("pids");
    machine.gpus.set(0, Gpu::Hang);
    step.dir.write("gpujob-work/released", "");
    until("the program to end", || !step.has_left_a_process());
    step.order(json!({"Stop": {}}));
    machine.gpus.set(0, Gpu::UncorrectedErrors(1));
    let (report, stop) = step.end();
    assert!(stop.is_null() && report.bad_gpu.is_some(), "{report:?}");
}

/// The device file and the topology are made in mounts of this test's own.
#[test]
fn an_amd_gpu_needs_its_device_file_gets_only_its_own_variable_and_is_measured_by_its_address() {
    if !testbed::has_root() {
        return;
    }
    let dir = Workdir::default();
    let tool = dir.write(
        "bin/amd-smi",
        r#"#!/bin/sh
        case "$*" in *"--gpu 0000:c1:00.0") ;; *) exit 1 ;; esac
        while printf 'gpu,gfx_activity,vcn_activity,total_vram,used_vram\r\n0,55,"[0, 0]",196592,283\r\n\n'; do
          case "$*" in *--watch*) sleep 1 ;; *) exit 0 ;; esac
        done"#,
    );
    fs::set_permissions(tool, fs::Permissions::from_mode(0o755)).unwrap();
    isolation::mount_small_disk("/sys/class", "1m");
    isolation::mount_small_disk("/dev", "1m");
    run(Command::new("mknod").args(["/dev/null", "c", "1", "3"]), "").unwrap();
    let ending_in_image = || {
        let gpus = Gpus { count: 1, indexes: Some(vec![1]), vendor: Some(GpuVendor::Amd), ..Gpus::default() };
        Step::start(Program { gpus, user_in_image: Some("root".into()), ..script("true") }).end().0.ending
    };
    assert!(matches!(ending_in_image(), Ending::NoDriver { why } if why.contains("/dev/kfd")));

    let devices = "mknod /dev/kfd c 1 3; nodes=/sys/class/kfd/kfd/topology/nodes
        node() { mkdir -p $nodes/$1; printf 'simd_count %s\\nlocation_id %s\\ndomain 0\\n' $2 $3 >$nodes/$1/properties; }
        node 0 0 0; node 1 304 53504; node 2 304 49408";
    run(Command::new("sh").args(["-ec", devices]), "").unwrap();
    assert_eq!(ending_in_image(), SUCCESS);
    let program = Program {
        gpus: Gpus { count: 1, indexes: Some(vec![1]), ..Gpus::default() },
        variables: ["CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"].map(|name| (name.into(), "1".into())).into(),
        ..script(&format!("env | grep _VISIBLE_ >variables; {HOLD}"))
    };
    let mut step = Step::start_on_path(program, SECOND, &format!("{}/bin:/usr/bin:/bin", dir.path.display()));
    let totals = step.await_sample(|_| true).totals;
    assert_eq!((totals.mean_utilization_percent, totals.total_memory_mib), (55, Some(196592)));
    assert_eq!(step.release().ending, SUCCESS);
    assert_eq!(step.file("variables"), "ROCR_VISIBLE_DEVICES=1\n");
}
