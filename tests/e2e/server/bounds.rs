//! No user takes all of the server, of an agent's file service, or of the store.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::{Duration, Instant, SystemTime};

use openssl::ssl::{SslConnector, SslFiletype, SslMethod, SslStream, SslVerifyMode};
use testbed::SERVER_API;

use crate::harness::*;

/// The most memory that the process has had, in MiB.
fn peak_memory(pid: u32) -> u64 {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    status.split_once("VmHWM:").unwrap().1.split_whitespace().next().unwrap().parse::<u64>().unwrap() / 1024
}

#[test]
fn five_hundred_reads_of_a_log_take_little_memory_and_those_past_the_bound_are_refused() {
    let (mut bed, _controller, server) = with_server(&[]);
    bed.submit("job", "steps: [{name: a, script: 'head -c 2000000 /dev/zero; MARK; HOLD'}]");
    bed.await_marks("job", 1);
    bed.kube.kubectl("create namespace other");
    command(&bed, "-n other run --name job -- echo served").exits(0);
    until("the archive", || !files_under(&bed, "store/logs").is_empty());
    until("all of the output", || command(&bed, "logs job").stdout.len() == 2_000_000);
    let before = peak_memory(server.daemon.pid());

    let mut connector = SslConnector::builder(SslMethod::tls_client()).unwrap();
    connector.set_verify(SslVerifyMode::NONE);
    connector.set_certificate_chain_file(bed.kube.folder.join("proxy.crt")).unwrap();
    connector.set_private_key_file(bed.kube.folder.join("proxy.key"), SslFiletype::PEM).unwrap();
    let connector = connector.build();
    let connect = |_| connector.connect("localhost", TcpStream::connect(("127.0.0.1", server.port)).unwrap()).unwrap();
    let mut connections: Vec<_> = (0..500).map(connect).collect();
    // No answer is read until all have been asked for, and the agent gives none until another namespace has been served.
    bed.agents[0].daemon.pause();
    let request = format!(
        "GET {SERVER_API}/namespaces/default/gpujobs/job/log?step=a&launch=1&file=.gpujob.task/log HTTP/1.1\r\n\
         Host: localhost\r\nX-Remote-User: admin\r\nX-Remote-Group: system:masters\r\nConnection: close\r\n\r\n"
    );
    connections.iter_mut().for_each(|connection| connection.write_all(request.as_bytes()).unwrap());
    assert_eq!(command(&bed, "-n other logs job").exits(0).text(), "served\n");
    bed.agents[0].daemon.resume();
    let is_served = |mut connection: SslStream<TcpStream>| {
        let mut answer = Vec::new();
        connection.read_to_end(&mut answer).ok();
        let is_served = answer.starts_with(b"HTTP/1.1 200") && answer.len() > 1 << 20;
        if !is_served {
            assert_says(
                String::from_utf8_lossy(&answer),
                &["429", "too many such requests at once, from namespace default"],
            );
        }
        is_served
    };
    let served = std::thread::scope(|scope| {
        let readers =
            Vec::from_iter(connections.into_iter().map(|connection| scope.spawn(move || is_served(connection))));
        readers.into_iter().filter_map(|reader| reader.join().unwrap().then_some(())).count()
    });
    let peak = peak_memory(server.daemon.pid());
    eprintln!("the server's peak went from {before} to {peak} MiB, and it served {served} of 500");
    assert!((8..500).contains(&served) && peak < before + 100);
}

#[test]
fn the_copies_of_a_large_folders_files_share_its_listing() {
    assert_one_listing_serves(1500);
}

#[test]
#[ignore = "takes minutes"]
fn a_folder_of_99_990_files_is_copied_while_logs_are_read() {
    assert_one_listing_serves(99_990);
}

fn assert_one_listing_serves(count: usize) {
    let (bed, _controller, _server) = with_server(&[]);
    let script = format!("mkdir out; cd out; seq {count} | split -l 1 -a 5 -d; echo made; HOLD");
    bed.submit("job", &format!("steps: [{{name: a, script: '{script}'}}]"));
    until("the files", || command(&bed, "logs job").text() == "made\n");
    let agent = &bed.agents[0].daemon;
    let listings = || agent.log().lines().filter(|line| line.contains("LIST_FILES") && line.ends_with("/out'")).count();

    // These reads begin with no listing at hand, as on another replica than the one that listed the folder.
    let read = |number| {
        format!("{SERVER_API}/namespaces/default/gpujobs/job/files?action=read&step=a&launch=1&path=out/x0000{number}")
    };
    std::thread::scope(|scope| {
        for number in 0..8 {
            let (kube, path) = (&bed.kube, read(number));
            scope.spawn(move || assert_eq!(kube.read(&path).unwrap(), json!(number + 1)));
        }
    });
    assert_eq!(listings(), 1);

    let start = Instant::now();
    let mut copy = gpujob_daemon(&bed, "copy", &["cp", "job:out", "copy"]);
    eventually("the copy to end", || {
        assert_eq!(command(&bed, "logs job").exits(0).text(), "made\n");
        std::thread::sleep(Duration::from_millis(count as u64 / 20));
        if copy.is_running() { Err(agent.log().len()) } else { Ok(()) }
    });
    assert!(copy.wait().success(), "{}", copy.log());
    let (took, listings) = (start.elapsed().as_secs(), listings());
    eprintln!("{count} files took {took} s and {listings} listings, and the agent {} MiB", peak_memory(agent.pid()));
    assert_eq!(files_under(&bed, "copy").len(), count);
    assert!(listings as u64 <= 3 + took / 10);
}

#[test]
fn an_upload_that_does_not_fit_leaves_its_room_to_others_and_so_does_an_abandoned_one() {
    if !testbed::has_root() {
        return;
    }
    // The folder's watchdog starts first, so it never sees the mount and can remove the folder.
    let dir = Workdir::default();
    testbed::isolation::mount_small_disk(&dir.open_folder("store"), "22M");
    let bed = Testbed::start_in(dir, &[], &[GPU_AGENT]);
    let store = bed.folder_store();
    let (_controller, _server) = (bed.controller(&[&store]), bed.server(&[&store]));
    bed.dir.write("large/data", noise(40 << 20));
    assert_says(command(&bed, "run --upload large -- true").exits(3).stderr, &["No space left"]);
    let parts_bytes = || {
        let sizes = files_under(&bed, "store/parts").into_iter();
        sizes
            .filter_map(|name| fs::metadata(bed.dir.path.join("store/parts").join(name)).ok())
            .map(|file| file.len())
            .sum::<u64>()
    };
    until("its parts to go", || parts_bytes() == 0);
    bed.dir.write("small/data", noise(10 << 20));
    command(&bed, "run --upload small -- true").exits(0);
    assert_nothing_left(&bed.master);

    let abandoned = bed.dir.write("store/parts/other.abc.1", noise(11 << 20));
    fs::File::open(abandoned).unwrap().set_modified(SystemTime::now() - Duration::from_secs(600)).unwrap();
    // Random bytes, since the archive has to be too large for the disk even when it is compressed.
    command(&bed, "run --name loud -- head -c 2000000 /dev/urandom").exits(0);
    assert_nothing_left(&bed.master);
    bed.kube.kubectl("delete gj loud");
    assert_eq!(command(&bed, "logs loud").exits(0).stdout.len(), 2_000_000);
}
