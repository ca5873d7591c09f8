//! A large file in through `run --upload` and out through `cp`, beside plain HTTP through the same API server.

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use serde_json::Value;
use testbed::proxy::Proxy;
use testbed::{Testbed, built, eventually, run};

use crate::table::{Table, Target};
use crate::{plain_http, usage};

pub const GIB: usize = 1024;
const DATA: &str = "project/data";
const ROUNDS: usize = 5;
const POLL_PERIOD: Duration = Duration::from_millis(10);
const MANIFEST: &str = "{apiVersion: gpujob.dev/v1, kind: GpuJob, metadata: {name: job},
    spec: {workspace: {size: 30Gi}, suspend: true, steps: [{name: a, script: 'true'}]}}";

/// The times of one round, and the commands' peak memory.
struct Round {
    into: Duration,
    out: Duration,
    megabytes: f64,
}

pub fn measure(table: &mut Table) {
    crate::build_stand_ins();
    let bed = Testbed::start_with_own_api_server(&[], &["cpus:4;mem:4096;disk:100000"]);
    let store = bed.folder_store();
    let _controller = bed.controller(&[&store]);
    let server = bed.server(&[&store, "--max-upload=11Gi"]);
    let url = plain_http::start(&bed, bed.dir.write("plain", ""));
    let speed = |mebibytes: usize, time: Duration| mebibytes as f64 / time.as_secs_f64();

    let (mut ours, mut plain) = (Vec::new(), Vec::new());
    for _ in 0..ROUNDS {
        let data = write_noise(&bed, DATA, GIB);
        plain.push(plain_round(&bed, &url, &data));
        ours.push(our_round(&bed, &data));
    }
    let speeds = |rounds: &[Round], time: fn(&Round) -> Duration| {
        Vec::from_iter(rounds.iter().map(|round| speed(GIB, time(round))))
    };
    let half = Target::AtLeast(0.5);
    let into = speeds(&ours, |round| round.into);
    let out = speeds(&ours, |round| round.out);
    table.compare_rounds(
        "1 GiB in with run --upload, MiB/s",
        into.clone(),
        "plain HTTP",
        speeds(&plain, |round| round.into),
        half,
    );
    table.compare_rounds(
        "1 GiB out with cp, MiB/s",
        out.clone(),
        "plain HTTP",
        speeds(&plain, |round| round.out),
        half,
    );

    for count in [5_000, 50_000] {
        measure_small_files_in(&bed, table, count);
    }

    let large = our_round(&bed, &write_noise(&bed, DATA, 10 * GIB));
    table.compare("10 GiB in, MiB/s", speed(10 * GIB, large.into), "1 GiB", crate::median(into), Target::None);
    table.compare("10 GiB out, MiB/s", speed(10 * GIB, large.out), "1 GiB", crate::median(out), Target::None);
    let commands = ours.iter().map(|round| round.megabytes).fold(large.megabytes, f64::max);
    table.state("Peak memory of the commands meanwhile, MB", commands, Target::AtMost(100.0));
    table.state(
        "Peak memory of the server meanwhile, MB",
        usage::peak_megabytes(&server.daemon),
        Target::AtMost(100.0),
    );
}

/// Uploads 500 MB in `count` files, and then one more line in one of those files.
fn measure_small_files_in(bed: &Testbed, table: &mut Table, count: usize) {
    let mut content = vec![0; 500_000_000 / count];
    let name = |number: usize| format!("small/package-{}/module-{number}.py", number / 100);
    for number in 0..count {
        fastrand::fill(&mut content);
        bed.dir.write(&name(number), &content);
    }
    let mut tar = Command::new("sh");
    tar.args(["-c", "mkdir untarred && tar -cf - small | tar -xf - -C untarred"]).current_dir(&bed.dir.path);
    settle(bed);
    let start = Instant::now();
    run(&mut tar, "").unwrap();
    let with_tar = start.elapsed().as_secs_f64();
    bed.dir.write("job.yaml", MANIFEST);
    let upload = "run -f job.yaml --detach --upload small";
    let ours = time_until(bed, upload, "gpujob/job applied").0.as_secs_f64();
    table.compare(&format!("{count} files in with run --upload, s"), ours, "tar | tar", with_tar, Target::AtMost(3.0));

    bed.dir.write(&name(count - 1), [&content[..], b"lr = 1\n"].concat());
    let proxy = Proxy::tcp(bed.kube.port);
    time_until(
        bed,
        &format!("--kubeconfig {} {upload}", bed.kube.kubeconfig_for(proxy.port, None)),
        "gpujob/job applied",
    );
    let megabytes = proxy.passed_bytes() as f64 / 1e6;
    table.state(&format!("Traffic for an edit to one of those {count} files, MB"), megabytes, Target::AtMost(1.0));
    bed.kube.kubectl("delete gj --all");
    for folder in ["small", "untarred"] {
        fs::remove_dir_all(bed.dir.path.join(folder)).unwrap();
    }
}

/// Each round has new bytes, so the store never has them already.
pub fn write_noise(bed: &Testbed, name: &str, mebibytes: usize) -> String {
    let path = bed.dir.write(name, "");
    let mut file = File::create(&path).unwrap();
    let mut piece = vec![0; 1 << 20];
    for _ in 0..mebibytes {
        fastrand::fill(&mut piece);
        file.write_all(&piece).unwrap();
    }
    path
}

/// Gives every measurement the same start.
pub fn settle(bed: &Testbed) {
    // Otherwise it would pay for writing out what came before it.
    run(&mut Command::new("sync"), "").unwrap();
    // A virtual machine may give free memory back to its host, and writing to a file then takes four times as long. That
    // would hit whichever side had not just been left some by a deletion.
    fs::remove_file(write_noise(bed, "warm-up", 3 * GIB)).unwrap();
}

pub fn assert_same_and_remove(original: &str, copy: &Path) {
    run(Command::new("cmp").arg(original).arg(copy), "").unwrap();
    fs::remove_file(copy).unwrap();
}

/// One request through the API server.
pub fn time_curl(bed: &Testbed, url: &str, arguments: [&str; 2]) -> Duration {
    let kubeconfig: Value = serde_json::from_slice(&fs::read(&bed.kube.kubeconfig).unwrap()).unwrap();
    let authorization = format!("Authorization: Bearer {}", kubeconfig["users"][0]["user"]["token"].as_str().unwrap());
    let mut curl = Command::new("curl");
    curl.args(["-fsS", "--http1.1", "--noproxy", "*", "-H", "Expect:", "-H", &authorization, "--cacert"])
        .arg(bed.kube.authority());
    settle(bed);
    let start = Instant::now();
    run(curl.args(arguments).arg(url).current_dir(&bed.dir.path), "").unwrap();
    start.elapsed()
}

fn plain_round(bed: &Testbed, url: &str, data: &str) -> Round {
    let round =
        Round { into: time_curl(bed, url, ["-T", data]), out: time_curl(bed, url, ["-o", "copy"]), megabytes: 0.0 };
    assert_same_and_remove(data, &bed.dir.path.join("copy"));
    fs::remove_file(bed.dir.path.join("plain")).unwrap();
    round
}

/// The job is suspended at first, so that the agent's fetch is no part of the time.
fn our_round(bed: &Testbed, data: &str) -> Round {
    bed.dir.write("job.yaml", MANIFEST);
    let (into, uploading) = time_until(bed, "run -f job.yaml --upload project", "gpujob/job applied");
    bed.kube.kubectl(r#"patch gj job --type=merge -p {"spec":{"suspend":false}}"#);
    eventually("the job", || {
        let status = bed.kube.job("job")?["status"].clone();
        if status["phase"] == "Succeeded" { Ok(()) } else { Err(status.to_string()) }
    });
    fs::remove_dir_all(bed.dir.path.join("store/objects")).unwrap();
    let (out, copying) = time_until(bed, "cp job:data copy", "copied 1 file");
    assert_same_and_remove(data, &bed.dir.path.join("copy"));
    bed.kube.kubectl("delete gj --all");
    Round { into, out, megabytes: uploading.max(copying) }
}

/// Returns the time from the command's start until it says `done`, and its peak memory in MB.
pub fn time_until(bed: &Testbed, arguments: &str, done: &str) -> (Duration, f64) {
    let mut command = Command::new(built("gpujob"));
    command.args(arguments.split(' ')).envs(bed.kube.client_variables()).current_dir(&bed.dir.path);
    settle(bed);
    let start = Instant::now();
    let mut daemon = bed.dir.daemon(&format!("command-{:x}", fastrand::u32(..)), command);
    let mut megabytes = 0.0;
    loop {
        megabytes = usage::try_peak_megabytes(&daemon).unwrap_or(megabytes);
        let is_running = daemon.is_running();
        if daemon.log().contains(done) {
            return (start.elapsed(), megabytes);
        }
        assert!(is_running, "{}", daemon.log());
        std::thread::sleep(POLL_PERIOD);
    }
}
