//! `cargo demo`: runs the README's example on a cluster of its own.

use std::process::ExitCode;
use std::time::{Duration, Instant};

use clap::Parser;
use testbed::{Controller, Testbed, build_workspace, built, tool, within};

const EXAMPLE: &str = include_str!("../../../../examples/train.yaml");
/// They share one address, so each offers ports of its own.
const AGENTS: [&str; 3] = [
    "cpus:16;mem:65536;disk:200000;ports:[31000-31299]",
    "cpus:16;mem:65536;disk:200000;gpus:4;ports:[31300-31599]",
    "cpus:16;mem:65536;disk:200000;gpus:4;ports:[31600-31899]",
];

/// Starts Kubernetes, Mesos, the controller and the server on loopback, and runs examples/train.yaml
#[derive(Parser)]
struct Flags {
    /// Leave the cluster up until Ctrl-C, and print how to reach it
    #[arg(long)]
    keep: bool,
}

fn main() -> ExitCode {
    let flags = Flags::parse();
    build_workspace();
    println!("Starting kube-apiserver, a Mesos master, a CPU agent and two agents with 4 pretend GPUs each");
    let bed = Testbed::start_with_own_api_server(&[], &AGENTS);
    let store = bed.folder_store();
    let shared = bed.dir.open_folder("shared");
    let controller_flags = [&store, "--allow-host-path", &shared];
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
        let _garbage_collector = bed.kube.start_garbage_collector(&bed.dir);
        let dashboard = bed.dashboard(&bed.kube.kubeconfig, &[]);
        println!("\nThe dashboard is at {}", dashboard.address);
        println!("\nThe cluster stays up until Ctrl-C. In another terminal:\n");
        println!("  export KUBECONFIG={}", bed.kube.kubeconfig);
        println!("  alias kubectl={} gpujob={}", tool("kubectl").display(), built("gpujob").display());
        println!("\nAll agents share the folder {shared}, for workspace.sharedPath and --shared-path.");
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
