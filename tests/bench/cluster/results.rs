//! Artifacts into the store and out of it, beside `tar | tar` and plain HTTP, and the time that a hit in the cache takes.

use std::fs::{self, File, Permissions};
use std::io::{self, BufRead, BufReader, Write};
use std::net::TcpListener;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;
use std::time::{Duration, Instant};

use testbed::{S3, Testbed, run};

use crate::table::{Table, Target};
use crate::transfer::{self, GIB, assert_same_and_remove, settle, time_until, write_noise};
use crate::{median, plain_http, usage};

const ROUNDS: usize = 3;
const SMALL_FILE_BYTES: usize = 4096;
const POLL_PERIOD: Duration = Duration::from_millis(20);
const LONGEST_JOB: Duration = Duration::from_secs(900);
const SOURCE: &str = "source/data";
const AGENT: &str = "cpus:4;mem:8192;disk:100000";

pub fn measure(table: &mut Table) {
    crate::build_stand_ins();
    let bed = Testbed::start_with_own_api_server(&[], &[AGENT]);
    let store = bed.folder_store();
    let (controller, server) = (bed.controller(&[&store]), bed.server(&[&store]));
    measure_hit(&bed, table, "");
    let plain_url = serve_through_api_server(&bed);
    let megabytes = [1, 10].map(|gibibytes| measure_large(&bed, table, &plain_url, gibibytes, ""));
    let peaks = [
        ("the controller", usage::peak_megabytes(&controller.daemon)),
        ("the server", usage::peak_megabytes(&server.daemon)),
        ("the executor and of cp", megabytes.into_iter().fold(0.0, f64::max)),
    ];
    for (process, megabytes) in peaks {
        table.state(&format!("Peak memory of {process} meanwhile, MB"), megabytes, Target::AtMost(100.0));
    }
    for count in [5_000, 50_000] {
        measure_small(&bed, table, count, "");
    }
    drop((controller, server, bed));

    let bed = Testbed::start_with_own_api_server(&[], &[AGENT]);
    let s3 = S3::start(&bed.dir);
    let flags = S3::flags(s3.port);
    let flags = flags.each_ref().map(String::as_str);
    let _daemons = (bed.controller(&flags), bed.server(&flags));
    measure_hit(&bed, table, "S3: ");
    measure_large(&bed, table, &serve_through_api_server(&bed), 1, "S3: ");
    measure_small(&bed, table, 50_000, "S3: ");
}

fn serve_through_api_server(bed: &Testbed) -> String {
    plain_http::start(bed, bed.dir.path.join(SOURCE).display().to_string())
}

/// The S3 server takes a large share of the same cores, so only the folder's rows are judged.
fn target_for(store: &str, target: Target) -> Target {
    if store.is_empty() { target } else { Target::None }
}

fn submit(bed: &Testbed, name: &str, step: &str) {
    let manifest =
        format!("{{apiVersion: gpujob.dev/v1, kind: GpuJob, metadata: {{name: {name}}}, spec: {{steps: [{step}]}}}}");
    bed.kube.apply_job(name, &manifest);
}

fn has_succeeded(bed: &Testbed, name: &str) -> bool {
    let status = &bed.kube.job(name).unwrap()["status"];
    assert!(status["phase"] != "Failed", "{status:#}");
    status["phase"] == "Succeeded"
}

fn poll_until(mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < LONGEST_JOB, "a job is stuck");
        std::thread::sleep(POLL_PERIOD);
    }
}

/// From the job's creation to its success, in seconds.
fn time_job(bed: &Testbed, step: &str) -> (String, f64) {
    let name = format!("job-{:x}", fastrand::u32(..));
    let start = Instant::now();
    submit(bed, &name, step);
    poll_until(|| has_succeeded(bed, &name));
    (name, start.elapsed().as_secs_f64())
}

fn time_small_job(bed: &Testbed) -> f64 {
    time_job(bed, "{name: a, script: 'true'}").1
}

/// Times a small job now and then, during a transfer that is long enough for that.
struct SmallJobs {
    is_wanted: bool,
    last: Option<Instant>,
    seconds: Vec<f64>,
}

impl SmallJobs {
    fn new(gibibytes: usize) -> Self {
        Self { is_wanted: gibibytes > 1, last: None, seconds: Vec::new() }
    }

    fn run_if_due(&mut self, bed: &Testbed) {
        if self.is_wanted && self.last.get_or_insert_with(Instant::now).elapsed() > Duration::from_secs(1) {
            self.seconds.push(time_small_job(bed));
            self.last = None;
        }
    }
}

fn time_shell(bed: &Testbed, script: &str, mut meanwhile: impl FnMut()) -> f64 {
    let mut shell = Command::new("sh");
    shell.args(["-c", script]).current_dir(&bed.dir.path);
    settle(bed);
    let start = Instant::now();
    let timing = std::thread::spawn(move || run(&mut shell, "").map(|_| start.elapsed().as_secs_f64()));
    poll_until(|| {
        meanwhile();
        timing.is_finished()
    });
    timing.join().unwrap().unwrap()
}

fn measure_hit(bed: &Testbed, table: &mut Table, store: &str) {
    let step = "{name: a, cache: true, artifacts: {data: data}, script: 'head -c 200000000 /dev/urandom >data'}";
    time_job(bed, step);
    let hits = Vec::from_iter((0..5).map(|_| {
        let (name, seconds) = time_job(bed, step);
        assert_eq!(bed.kube.job(&name).unwrap()["status"]["steps"][0]["reason"], "Cached");
        seconds
    }));
    let slowest = hits.into_iter().fold(0.0, f64::max);
    table.state(
        &format!("{store}A job that hits a result of 200 MB, the slowest of five, s"),
        slowest,
        Target::AtMost(1.0),
    );
}

/// Runs the job `maker`, whose artifact `data` is made by `script`. Calls `meanwhile` until the artifact is saved, and
/// returns the seconds from the program's end until the job's success.
fn time_saving(bed: &Testbed, script: &str, mut meanwhile: impl FnMut()) -> f64 {
    let marks = bed.dir.open_folder("marks");
    let script = format!("{script}; touch {marks}/ready; read <{marks}/go");
    run(Command::new("mkfifo").args(["-m", "666", &format!("{marks}/go")]), "").unwrap();
    submit(bed, "maker", &format!("{{name: a, artifacts: {{data: data}}, script: '{script}'}}"));
    poll_until(|| fs::exists(format!("{marks}/ready")).unwrap());
    settle(bed);
    let start = Instant::now();
    fs::write(format!("{marks}/go"), "\n").unwrap();
    poll_until(|| {
        meanwhile();
        has_succeeded(bed, "maker")
    });
    let seconds = start.elapsed().as_secs_f64();
    fs::remove_dir_all(marks).unwrap();
    seconds
}

/// Runs a job that uses the artifact. Returns the job's seconds, the path of its copy, and its executor's peak MB.
fn time_use(bed: &Testbed) -> (f64, String, f64) {
    let facts = format!("{}/facts", bed.dir.open_folder("user"));
    let script = format!("echo $PWD/data $(grep VmHWM /proc/$PPID/status) >{facts}");
    settle(bed);
    let (_, seconds) =
        time_job(bed, &format!("{{name: a, uses: [{{job: maker, step: a, artifact: data}}], script: '{script}'}}"));
    let facts = fs::read_to_string(facts).unwrap();
    let [path, _, kibibytes, _] = facts.split_whitespace().collect::<Vec<_>>()[..] else { panic!("{facts}") };
    (seconds, path.into(), kibibytes.parse::<f64>().unwrap() * 1024.0 / 1e6)
}

/// Frees the disk, and sees that the next round's bytes are new to the store.
fn clean_up(bed: &Testbed) {
    bed.kube.kubectl("delete gj --all");
    poll_until(|| bed.master.tasks().is_empty());
    let mut remove = Command::new("sh");
    remove
        .args(["-c", "rm -rf source store/objects store/tickets/*; rm -rf $0/work/slaves/*/frameworks/*/executors/*"]);
    run(remove.arg(&bed.agents[0].folder).current_dir(&bed.dir.path), "").unwrap();
}

/// Answers one request with the file, as a web server does, and returns the URL.
fn serve_once(path: &str) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}/", listener.local_addr().unwrap());
    let mut file = File::open(path).unwrap();
    std::thread::spawn(move || {
        let (mut connection, _) = listener.accept().unwrap();
        BufReader::new(&connection).lines().find(|line| line.as_ref().unwrap().is_empty());
        write!(connection, "HTTP/1.1 200 OK\r\nContent-Length: {}\r\n\r\n", file.metadata().unwrap().len()).unwrap();
        io::copy(&mut file, &mut connection).unwrap();
    });
    url
}

/// Returns the peak memory of the executor and of `cp`, in MB.
fn measure_large(bed: &Testbed, table: &mut Table, plain_url: &str, gibibytes: usize, store: &str) -> f64 {
    let source = write_noise(bed, SOURCE, gibibytes * GIB);
    // The step's user may link only to a file that it can write to.
    fs::set_permissions(&source, Permissions::from_mode(0o666)).unwrap();
    let copy = bed.dir.path.join("copy");
    let mut compare = |what: &str, ours: f64, with: &str, theirs: f64| {
        let speed = |seconds: f64| (gibibytes * GIB) as f64 / seconds;
        let work = format!("{store}{gibibytes} GiB {what}, MiB/s");
        table.compare(&work, speed(ours), with, speed(theirs), target_for(store, Target::AtLeast(0.5)));
    };
    let time_download = |then: &str, meanwhile: &mut dyn FnMut()| {
        let script = format!("curl -fsS --noproxy '*' -o copy {} && {then}", serve_once(&source));
        let seconds = time_shell(bed, &script, meanwhile);
        fs::remove_file(&copy).unwrap();
        seconds
    };

    let alone = median(Vec::from_iter((0..9).map(|_| time_small_job(bed))));
    let (mut beside_plain, mut beside_ours) = (SmallJobs::new(gibibytes), SmallJobs::new(gibibytes));
    // A saved artifact has reached the disk, so the plain copy has to as well.
    let plain = time_download("sync copy", &mut || beside_plain.run_if_due(bed));
    let saving = time_saving(bed, &format!("ln {source} data"), || beside_ours.run_if_due(bed));
    compare("saved", saving, "plain HTTP", plain);

    let plain = time_download("true", &mut || {});
    let (using, used, executor_megabytes) = time_use(bed);
    assert_same_and_remove(&source, used.as_ref());
    compare("given to another job", using, "plain HTTP", plain);

    let plain = transfer::time_curl(bed, plain_url, ["-o", "copy"]).as_secs_f64();
    fs::remove_file(&copy).unwrap();
    let (copying, command_megabytes) = time_until(bed, "cp maker:data copy", "copied 1 file");
    assert_same_and_remove(&source, &copy);
    compare("out with cp", copying.as_secs_f64(), "plain HTTP through the API server", plain);

    if gibibytes > 1 {
        let (work, ours) =
            ("Another job while that is saved, from creation to success, s", median(beside_ours.seconds));
        table.compare(work, ours, "alone", alone, Target::AtMost(2.0));
        table.compare(work, ours, "during the plain copy", median(beside_plain.seconds), Target::None);
    }
    clean_up(bed);
    executor_megabytes.max(command_megabytes)
}

fn measure_small(bed: &Testbed, table: &mut Table, count: usize, store: &str) {
    let (mut with_tar, mut saving, mut using, mut copying) = (Vec::new(), Vec::new(), Vec::new(), Vec::new());
    for _ in 0..ROUNDS {
        let mut content = [0; SMALL_FILE_BYTES];
        for number in 0..count {
            fastrand::fill(&mut content);
            bed.dir.write(&format!("source/data/class-{}/sample-{number}.png", number / 100), content);
        }
        let source = bed.dir.path.join("source/data").display().to_string();
        let assert_same =
            |copy: &str| run(Command::new("diff").args(["-r", &source, copy]).current_dir(&bed.dir.path), "").unwrap();
        with_tar.push(time_shell(
            bed,
            "mkdir source/untarred; tar -cf - -C source data | tar -xf - -C source/untarred",
            || {},
        ));
        saving.push(time_saving(bed, &format!("cp -r {source} data"), || {}));
        let (seconds, used, _) = time_use(bed);
        assert_same(&used);
        using.push(seconds);
        copying.push(time_until(bed, "cp maker:data source/copy", "copied ").0.as_secs_f64());
        assert_same("source/copy");
        clean_up(bed);
    }
    for (what, ours) in [("saved", saving), ("given to another job", using), ("out with cp", copying)] {
        let work = format!("{store}{count} small files {what}, s");
        table.compare_rounds(&work, ours, "tar | tar", with_tar.clone(), target_for(store, Target::AtMost(3.0)));
    }
}
