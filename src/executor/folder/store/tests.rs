//! Downloads from a server on loopback that follows a script.

use std::net::TcpListener;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use gpujob_contract::report::Ending;
use s2n_tls::config::Config;
use s2n_tls_tokio::TlsAcceptor;
use testbed::Workdir;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::time::timeout;

use super::download::MAX_FAILURES;
use super::*;
use crate::folder::unpack;
use crate::http::tls_settings;

const HASTY: Patience = Patience { stall: Duration::from_millis(500), first_pause: Duration::from_millis(1) };
const SIGNED_PATH: &str = "/bucket/ticket?X-Amz-Signature=hunter2";

/// How the server answers one request.
#[derive(Clone, Copy)]
enum Reply {
    Rest,
    CutAfter(usize),
    StallAfter(usize),
    IgnoreRange,
    Refuse(u16, &'static str),
}

fn content() -> Vec<u8> {
    (0..100_000_u32).flat_map(u32::to_le_bytes).collect()
}

fn archive() -> Vec<u8> {
    let mut builder = tar::Builder::new(Vec::new());
    let mut header = tar::Header::new_gnu();
    header.set_size(content().len() as u64);
    header.set_mode(0o644);
    builder.append_data(&mut header, "data", &content()[..]).unwrap();
    builder.into_inner().unwrap()
}

/// Returns the URL, and a thread that ends after the last reply with the offset that each request asked for.
fn serve(archive: Vec<u8>, replies: &[Reply], tls: Option<Config>) -> (String, JoinHandle<Vec<usize>>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    listener.set_nonblocking(true).unwrap();
    let url =
        format!("{}://{}{SIGNED_PATH}", if tls.is_some() { "https" } else { "http" }, listener.local_addr().unwrap());
    let replies = replies.to_vec();
    let serve_all = async move {
        let listener = tokio::net::TcpListener::from_std(listener).unwrap();
        let mut offsets = Vec::new();
        for reply in replies {
            let (connection, _) = timeout(Duration::from_secs(30), listener.accept()).await.unwrap().unwrap();
            match &tls {
                None => offsets.push(answer(connection, &archive, reply).await),
                Some(tls) => {
                    if let Ok(connection) = TlsAcceptor::new(tls.clone()).accept(connection).await {
                        offsets.push(answer(connection, &archive, reply).await);
                    }
                }
            }
        }
        offsets
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    (url, thread::spawn(move || runtime.block_on(serve_all)))
}

async fn answer(mut connection: impl AsyncRead + AsyncWrite + Unpin, archive: &[u8], reply: Reply) -> usize {
    let mut request = String::new();
    while !request.ends_with("\r\n\r\n") {
        request.push(connection.read_u8().await.unwrap().into());
    }
    assert!(request.starts_with(&format!("GET {SIGNED_PATH} ")), "{request}");
    let offset =
        request.split_once("range: bytes=").map_or(0, |(_, rest)| rest.split('-').next().unwrap().parse().unwrap());
    let refusal =
        |code: &str| format!("<Error><Code>{code}</Code><Resource>{SIGNED_PATH}</Resource></Error>").into_bytes();
    let (status, body) = match reply {
        Reply::Refuse(status, code) => (status, refusal(code)),
        Reply::IgnoreRange => (200, archive.to_vec()),
        _ if offset >= archive.len() => (416, refusal("InvalidRange")),
        _ => (if offset == 0 { 200 } else { 206 }, archive[offset..].to_vec()),
    };
    let range = format!("bytes {offset}-{}/{}", archive.len() - 1, archive.len());
    let head = format!("HTTP/1.1 {status} X\r\ncontent-length: {}\r\ncontent-range: {range}\r\n\r\n", body.len());
    let length = if let Reply::CutAfter(length) | Reply::StallAfter(length) = reply { length } else { body.len() };
    connection.write_all(&[head.as_bytes(), &body[..length]].concat()).await.ok();
    if let Reply::StallAfter(_) = reply {
        connection.read_u8().await.ok();
    }
    offset
}

#[derive(Debug)]
struct Failure {
    why: String,
    ending: Ending,
}

fn download(url: &str, authorities: Option<&str>) -> Result<(), Failure> {
    let dir = Workdir::default();
    let store = Store { sandbox: &dir.path, settings: Settings::new(authorities, HASTY) };
    let opened = store.open(&Given::Archive(Source::Url(url.into())));
    if let Err(error) = opened.and_then(|archive| unpack::upload(archive, &dir.path, &[])) {
        let why = error.to_string();
        assert!(["hunter2", "ticket", "127.0.0.1"].iter().all(|secret| !why.contains(secret)), "{why}");
        return Err(Failure { why, ending: Unreadable::within(&error).unwrap().ending() });
    }
    assert!(std::fs::read(dir.path.join("data")).unwrap() == content());
    Ok(())
}

#[test]
fn a_download_goes_on_after_cuts_a_stall_and_a_busy_store() {
    let mut replies = vec![Reply::CutAfter(1000); 6];
    replies.extend([Reply::StallAfter(70_000), Reply::Refuse(503, "SlowDown"), Reply::Rest]);
    let (url, server) = serve(archive(), &replies, None);
    download(&url, None).unwrap();
    assert_eq!(server.join().unwrap(), [0, 1000, 2000, 3000, 4000, 5000, 6000, 76_000, 76_000]);
}

#[test]
fn a_store_that_ignores_the_range_gives_no_byte_twice() {
    let (url, server) = serve(archive(), &[Reply::CutAfter(200_001), Reply::IgnoreRange], None);
    download(&url, None).unwrap();
    assert_eq!(server.join().unwrap(), [0, 200_001]);
}

#[test]
fn a_store_with_which_a_download_makes_no_progress_is_away() {
    for reply in [Reply::CutAfter(0), Reply::Refuse(503, "SlowDown")] {
        let (url, server) = serve(archive(), &[reply; MAX_FAILURES as usize], None);
        let Failure { why, ending } = download(&url, None).unwrap_err();
        assert!(why.contains("must reach the store"), "{why}");
        assert_eq!(ending, Ending::StoreAway { why });
        server.join().unwrap();
    }
}

#[test]
fn an_archive_that_the_store_has_only_a_part_of_is_refused() {
    let without_end_mark = archive()[..archive().len() - 1024].to_vec();
    let (url, server) = serve(without_end_mark, &[Reply::Rest], None);
    assert!(download(&url, None).unwrap_err().why.contains("ends too early"));
    server.join().unwrap();
}

#[test]
fn only_an_expired_signature_or_token_counts_as_expired() {
    for (replies, has_expired, words) in [
        (&[Reply::Refuse(403, "AccessDenied")][..], true, "403 AccessDenied"),
        (&[Reply::CutAfter(1000), Reply::Refuse(400, "ExpiredToken")], true, "400 ExpiredToken"),
        (&[Reply::Refuse(400, "InvalidArgument")], false, "endpoint"),
        (&[Reply::Refuse(404, "NoSuchKey")], false, "gpujob run --upload"),
    ] {
        let (url, server) = serve(archive(), replies, None);
        let Failure { why, ending } = download(&url, None).unwrap_err();
        assert!(why.contains(words), "{why}");
        assert_eq!(ending, Ending::NoUpload { why, has_expired });
        server.join().unwrap();
    }
}

#[test]
fn a_store_with_tls_is_trusted_only_with_its_authority() {
    let dir = Workdir::default();
    let [certificate, key] =
        testbed::service_certificate(&dir, "store").map(|path| std::fs::read_to_string(path).unwrap());
    let mut settings = tls_settings().unwrap();
    settings.set_max_blinding_delay(0).unwrap();
    settings.load_pem(certificate.as_bytes(), key.as_bytes()).unwrap();
    let replies = [Reply::Rest; 1 + MAX_FAILURES as usize];
    let (url, server) = serve(archive(), &replies, Some(settings.build().unwrap()));
    download(&url, Some(&certificate)).unwrap();
    assert!(download(&url, None).unwrap_err().why.contains("untrusted"));
    assert_eq!(server.join().unwrap(), [0]);
}
