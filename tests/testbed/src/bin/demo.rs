//! `cargo demo`: runs the README's example on a cluster of its own.

use std::process::ExitCode;
use std::time::{Duration, Instant};

use clap::Parser;
use serde_json::json;
use testbed::nvidia::{self, Gpu};
use testbed::{Controller, Testbed, build_workspace, built, eventually, tool, within};

const EXAMPLE: &str = include_str!("../../../../examples/train.yaml");
const AGENT_RESOURCES: &str = "cpus:16;mem:65536;disk:200000";
const GPUS_PER_AGENT: usize = 4;
const PORTS_PER_AGENT: usize = 300;
/// The namespace of the jobs that keep the screens from being empty.
const LAB: &str = "lab";

/// Starts Kubernetes, Mesos, the controller and the server on loopback, and runs examples/train.yaml
#[derive(Parser)]
struct Flags {
    /// Leave the cluster up until Ctrl-C, and print how to reach it
    #[arg(long)]
    keep: bool,
}

/// The agents share one address, so each offers ports of its own.
fn agent_resources(position: usize) -> String {
    let first = 31000 + PORTS_PER_AGENT * position;
    format!("{AGENT_RESOURCES};ports:[{first}-{}]", first + PORTS_PER_AGENT - 1)
}

/// Any step looks busy on this agent, unless the step plays its own use.
fn add_gpu_agent(bed: &mut Testbed, flags: &[(&str, &str)]) {
    bed.add_unfenced_agent(&agent_resources(bed.agents.len()), GPUS_PER_AGENT, flags).set_all(Gpu::Lively);
}

/// These jobs fill an agent of their own, so that they take nothing from the examples.
fn start_lab(bed: &mut Testbed) {
    add_gpu_agent(bed, &[("MESOS_ATTRIBUTES", "gpu_isolation:none;gpu_vendor:nvidia;owner:lab")]);
    bed.kube.kubectl(&format!("create namespace {LAB}"));
    let jobs: [(&str, &[Gpu]); 3] = [
        ("pretrain", &[Gpu::Lively]),
        ("notebook", &[Gpu::Used { percent: 0, memory_mib: 2300 }]),
        ("one-of-two", &[Gpu::Lively, Gpu::Idle]),
    ];
    for (name, gpus) in jobs {
        let step = json!({
            "name": "main",
            "resources": {"gpu": gpus.len()},
            "agentSelector": {"owner": "lab"},
            "script": format!("{}\necho only pretending to use GPUs\nwhile true; do sleep 3600; done", nvidia::play(gpus)),
        });
        let metadata = json!({"name": name, "namespace": LAB});
        let job =
            json!({"apiVersion": "gpujob.dev/v1", "kind": "GpuJob", "metadata": metadata, "spec": {"steps": [step]}});
        bed.kube.apply(&job.to_string());
    }
    for (name, _) in jobs {
        eventually(name, || {
            let status = bed.kube.job(&format!("{LAB}/{name}"))?["status"].clone();
            if status["phase"] == "Running" { Ok(()) } else { Err(status.to_string()) }
        });
    }
}

fn main() -> ExitCode {
    let flags = Flags::parse();
    build_workspace();
    println!("Starting kube-apiserver, a Mesos master, a CPU agent and two agents with 4 pretend GPUs each");
    let mut bed = Testbed::start_with_own_api_server(&[], &[&agent_resources(0)]);
    for _ in 0..2 {
        add_gpu_agent(&mut bed, &[]);
    }
    let store = bed.folder_store();
    let shared = bed.dir.open_folder("shared");
    let python_cache = bed.python_cache();
    let controller_flags = [&store, &python_cache, "--allow-host-path", &shared];
    let _controller =
        Controller::start_fetching(&bed.dir, &bed.kube.kubeconfig, &bed.master.address(), &controller_flags);
    let _server = bed.server(&[&store]);
    println!("$ kubectl apply -f examples/train.yaml");
    bed.kube.apply(EXAMPLE);

    let (start, mut shown) = (Instant::now(), String::new());
    let succeeded = within(Duration::from_secs(300), "the job to end", || {
        let status = bed.kube.job("train")?["status"].clone();
        let [phase, progress, message] =
            ["phase", "progress", "message"].map(|field| status[field].as_str().unwrap_or_default());
        let line = format!("{phase:9} {progress}  {} GPUs  {message}", status["gpus"]);
        if !phase.is_empty() && line != shown {
            println!("{:5.1}s  {line}", start.elapsed().as_secs_f64());
            shown = line;
        }
        if matches!(phase, "Succeeded" | "Failed") { Ok(phase == "Succeeded") } else { Err(status.to_string()) }
    });
    println!("\n$ kubectl get gj -o wide\n{}", bed.kube.kubectl("get gj -o wide"));
    let steps = r#"jsonpath={range .status.steps[*]}{.name}{"\t"}{.phase}{"\t"}attempts: {.attempts}{"\t"}{.message}{"\n"}{end}"#;
    print!("{}", bed.kube.try_kubectl(&["get", "gj", "train", "-o", steps], "").unwrap());

    if flags.keep {
        start_lab(&mut bed);
        let _garbage_collector = bed.kube.start_garbage_collector(&bed.dir);
        let dashboard = bed.dashboard(&bed.kube.kubeconfig, &[]);
        println!("\nThe dashboard is at {}", dashboard.address);
        println!("\nThe cluster stays up until Ctrl-C. In another terminal:\n");
        println!("  export KUBECONFIG={}", bed.kube.kubeconfig);
        println!("  alias kubectl={} gpujob={}", tool("kubectl").display(), built("gpujob").display());
        println!(
            "\nGPU use is made up. A third GPU agent runs a busy, an idle and a half-used job: gpujob -n {LAB} top"
        );
        println!("All agents share the folder {shared}, for workspace.sharedPath and --shared-path.");
        println!(
            "The Mesos master is at http://{}, and all logs are in {}",
            bed.master.address(),
            bed.dir.path.display()
        );
        loop {
            std::thread::park();
        }
    }
    if succeeded { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
