//! Mesos's real `gpu/nvidia` isolator, over device files with no driver behind them. These tests need root.

use std::collections::{BTreeMap, BTreeSet};

use testbed::image;
use testbed::nvidia::{self, Gpu};

use crate::harness::*;

/// Tries to open every GPU's device file.
pub const PROBE: &str = "for file in /dev/nvidia[0-9]*; do cat $file 2>&1 || true; done";
const FILES: &str = "volumes: [{hostPath: '@DIR', mountPath: '@DIR'}]";

/// The GPUs that the fence let `PROBE` reach. Every other GPU of the agent must have been denied.
#[track_caller]
pub fn reached(printed: &str, agent_gpus: usize) -> BTreeSet<usize> {
    assert_eq!(printed.lines().count(), agent_gpus, "{printed}");
    let mut reached = BTreeSet::new();
    for (minor, line) in printed.lines().enumerate() {
        assert_says(line, &[&format!("/dev/nvidia{minor}")]);
        if line.ends_with("No such device or address") {
            reached.insert(minor);
        } else {
            assert_says(line, &["Operation not permitted"]);
        }
    }
    reached
}

pub fn fenced_cluster(gpu_count: usize) -> Option<(Testbed, nvidia::Gpus)> {
    (testbed::has_root() && image::can_build()).then(|| {
        let mut bed = Testbed::start(&[]);
        nvidia::build_image(&bed.dir);
        let gpus = bed.add_fenced_agent(gpu_count, &[]);
        (bed, gpus)
    })
}

/// A job that probes when it starts, and again when it is released.
struct Holder {
    name: &'static str,
    gpus: usize,
    form: Form,
}

#[derive(PartialEq)]
enum Form {
    Plain,
    InImage,
    /// Runs under Mesos's command executor.
    Entrypoint,
}

const AGENT_GPUS: usize = 8;
/// They leave one GPU free.
const HOLDERS: [Holder; 7] = [
    Holder { name: "plain-0", gpus: 0, form: Form::Plain },
    Holder { name: "plain-1", gpus: 1, form: Form::Plain },
    Holder { name: "plain-2", gpus: 2, form: Form::Plain },
    Holder { name: "image-0", gpus: 0, form: Form::InImage },
    Holder { name: "image-1", gpus: 1, form: Form::InImage },
    Holder { name: "image-2", gpus: 2, form: Form::InImage },
    Holder { name: "entrypoint", gpus: 1, form: Form::Entrypoint },
];

impl Holder {
    fn submit(&self, bed: &Testbed) {
        let script = format!("{PROBE} >@DIR/$GPUJOB_NAME.first; MARK; HOLD; {PROBE} >@DIR/$GPUJOB_NAME.last");
        let program = match self.form {
            Form::Plain => format!("script: '{script}'"),
            Form::InImage => format!("image: {}, {FILES}, script: '{script}'", nvidia::IMAGE),
            Form::Entrypoint => format!("image: {}, {FILES}, args: ['{script}']", nvidia::IMAGE),
        };
        bed.submit(self.name, &format!("steps: [{{name: a, resources: {{gpu: {}}}, {program}}}]", self.gpus));
    }

    #[track_caller]
    fn reached_at_start(&self, bed: &Testbed) -> BTreeSet<usize> {
        bed.await_marks(self.name, 1);
        let own = reached(&bed.file(&format!("{}.first", self.name)), AGENT_GPUS);
        assert_eq!(own.len(), self.gpus, "{} reached {own:?}", self.name);
        own
    }

    #[track_caller]
    fn reached_by_exec(&self, bed: &Testbed) -> BTreeSet<usize> {
        bed.shows(self.name, "Running");
        reached(&gpujob(bed, &["exec", self.name, "--", "sh", "-c", PROBE], "").exits(0).text(), AGENT_GPUS)
    }

    #[track_caller]
    fn reached_at_end(&self, bed: &Testbed) -> BTreeSet<usize> {
        bed.release(self.name);
        bed.ends(self.name, "Succeeded");
        assert_eq!(bed.marks(self.name), ["a:1"]);
        reached(&bed.file(&format!("{}.last", self.name)), AGENT_GPUS)
    }
}

#[test]
fn a_step_opens_just_its_own_gpus_also_through_exec_and_after_the_agent_has_restarted() {
    let Some((mut bed, _gpus)) = fenced_cluster(AGENT_GPUS) else { return };
    let _controller = bed.controller(&["--allow-host-path", &bed.dir.open_folder("files")]);
    let _server = bed.server(&[]);
    HOLDERS.iter().for_each(|holder| holder.submit(&bed));
    let held: BTreeMap<_, _> = HOLDERS.iter().map(|holder| (holder.name, holder.reached_at_start(&bed))).collect();
    let free: BTreeSet<usize> = (0..AGENT_GPUS).filter(|gpu| !held.values().any(|own| own.contains(gpu))).collect();
    assert_eq!(free.len(), 1, "two steps share a GPU: {held:?}");
    let check_sessions = |bed: &Testbed, holders: &[&Holder]| {
        // At once, since a session takes two seconds.
        std::thread::scope(|scope| {
            for holder in holders {
                scope.spawn(|| assert_eq!(holder.reached_by_exec(bed), held[holder.name], "{}", holder.name));
            }
        });
    };
    check_sessions(&bed, &HOLDERS.each_ref());

    // One step ends while the agent is away, so the agent recovers a container whose GPU is to be freed.
    let [unattended, ending, stopped] = ["plain-1", "plain-2", "image-2"];
    bed.agents[0].daemon.kill();
    bed.release(unattended);
    until("the step to end", || bed.file(&format!("{unattended}.last")).lines().count() == AGENT_GPUS);
    bed.agents[0].daemon.start();
    let newcomer = Holder { name: "newcomer", gpus: 2, form: Form::InImage };
    newcomer.submit(&bed);
    assert_eq!(newcomer.reached_at_start(&bed), &free | &held[unattended]);
    check_sessions(&bed, &HOLDERS.iter().filter(|holder| holder.name != unattended).collect::<Vec<_>>());

    // The agent is full, so each of these waits, and starts as soon as Mesos offers the freed GPUs.
    let after_end = Holder { name: "after-end", gpus: 2, form: Form::InImage };
    after_end.submit(&bed);
    let find = |name| HOLDERS.iter().find(|holder| holder.name == name).unwrap();
    assert_eq!(find(ending).reached_at_end(&bed), held[ending]);
    assert_eq!(after_end.reached_at_start(&bed), held[ending]);
    let after_stop = Holder { name: "after-stop", gpus: 2, form: Form::Plain };
    after_stop.submit(&bed);
    bed.patch(stopped, json!({"suspend": true}));
    assert_eq!(after_stop.reached_at_start(&bed), held[stopped]);

    for holder in HOLDERS.iter().filter(|holder| holder.name != stopped) {
        assert_eq!(holder.reached_at_end(&bed), held[holder.name], "{}", holder.name);
    }
}

#[test]
fn the_task_that_prepares_a_workspace_is_fenced_and_leaves_its_gpus_to_the_next_step() {
    let Some((bed, _gpus)) = fenced_cluster(2) else { return };
    let store = bed.folder_store();
    let _controller = bed.controller(&[&store, "--allow-host-path", &bed.dir.open_folder("files")]);
    let _server = bed.server(&[&store]);
    bed.dir.write("project/probe", PROBE);
    bed.dir.write("files/data", "downloaded");
    let counts = [1, 2, 0, 2];
    let steps = counts.iter().enumerate().map(|(position, gpus)| {
        let image = if position % 2 == 0 { format!("image: {},", nvidia::IMAGE) } else { String::new() };
        let fetch = if position == 0 { "fetch: [{uri: '@DIR/data', once: true}]," } else { "" };
        let script = "grep -q downloaded data; sh probe >@DIR/$GPUJOB_STEP";
        format!("{{name: s{position}, resources: {{gpu: {gpus}}}, {image} {fetch} {FILES}, script: '{script}'}}")
    });
    let spec = format!("workspace: {{size: 10Mi}}, steps: [{}]", steps.collect::<Vec<_>>().join(", "));
    gpujob(&bed, &["run", "-f", "-", "--upload", "project"], &bed.manifest("job", &spec)).exits(0);
    assert_eq!(column(&bed.ends("job", "Succeeded"), "attempts"), json!([1, 1, 1, 1]));
    for (position, gpus) in counts.into_iter().enumerate() {
        assert_eq!(reached(&bed.file(&format!("s{position}")), 2).len(), gpus, "step {position}");
    }
}

#[test]
fn a_step_has_the_agents_driver_whose_tool_lists_just_the_steps_gpus() {
    let Some((bed, gpus)) = fenced_cluster(2) else { return };
    let _controller = bed.controller(&["--allow-host-path", &bed.dir.open_folder("files")]);
    let query = "nvidia-smi --query-gpu=index,pci.bus_id,utilization.gpu,memory.used --format=csv,noheader";
    let play = nvidia::play(&[Gpu::Used { percent: 87, memory_mib: 9000 }]);
    let script = format!("exec >@DIR/$GPUJOB_NAME; load-cuda; MARK; HOLD; {query}; {play}; {query}");
    // One after the other, since the isolator hands out the lowest free GPU.
    for (name, image) in [("plain", String::new()), ("image", format!("image: {},", nvidia::IMAGE))] {
        bed.submit(name, &format!("steps: [{{name: a, resources: {{gpu: 1}}, {image} {FILES}, script: '{script}'}}]"));
        bed.await_marks(name, 1);
    }
    bed.submit("none", "steps: [{name: a, script: 'nvidia-smi -L >@DIR/none || test $? = 6'}]");
    for (index, (name, bus)) in [("plain", "1A"), ("image", "1B")].into_iter().enumerate() {
        gpus.set(index, Gpu::Used { percent: 12, memory_mib: 300 });
        bed.release(name);
        bed.ends(name, "Succeeded");
        let gpu = format!("0, 00000000:{bus}:00.0");
        assert_eq!(bed.file(name), format!("host driver\n{gpu}, 12 %, 300 MiB\n{gpu}, 87 %, 9000 MiB\n"));
    }
    bed.ends("none", "Succeeded");
    assert_eq!(bed.file("none"), "No devices were found\n");
}

/// The executor mends both of these for a GPU step. Without that, tests of the executor could pass for no reason.
#[test]
fn mesos_alone_gives_an_unmarked_image_no_driver_and_prefers_an_images_older_driver() {
    let Some((bed, _gpus)) = fenced_cluster(1) else { return };
    let _controller = bed.controller(&["--allow-host-path", &bed.dir.open_folder("files")]);
    let config = |variables: &[&str]| json!({"Env": variables, "Entrypoint": ["/bin/sh", "-c"]});
    image::save(&bed.dir, "unmarked", config(&["PATH=/bin"]), &nvidia::add_load_cuda());
    let with_compat = nvidia::add_load_cuda() + &nvidia::add_compat_driver();
    image::save(&bed.dir, "compat", config(&["PATH=/bin", "NVIDIA_VISIBLE_DEVICES=all"]), &with_compat);
    for (image, expected) in [("unmarked", "libcuda.so.1: cannot open shared object"), ("compat", "compat driver")] {
        // An entrypoint runs without gpujob's executor.
        bed.submit(
            image,
            &format!("steps: [{{name: a, image: {image}, {FILES}, args: ['load-cuda >@DIR/{image}; true']}}]"),
        );
        bed.ends(image, "Succeeded");
        assert_says(bed.file(image), &[expected]);
    }
}
