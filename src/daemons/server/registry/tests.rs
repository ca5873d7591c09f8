//! The whole proxy on loopback, in front of registries that behave as public or broken ones do.

use std::io::Write;
use std::sync::atomic::{AtomicUsize, Ordering};

use serde_json::json;
use testbed::registry::{SideHost, reply};
use tokio::io::{AsyncReadExt, AsyncWriteExt, copy_bidirectional};

use super::*;
use gpujob_core::model::image::{ImageProxy, Resolution};
use gpujob_edges::registry::{Platform, Resolver};

type Connection = std::net::TcpStream;

const LOGIN: &str = "authorization: Basic eDp5";
const TOKEN: &str = "authorization: Bearer t";
const LAYER: &str = "the layer";
const BASIC_CHALLENGE: &str = "401 Unauthorized\r\nWWW-Authenticate: Basic realm=\"r\"";

fn digest(content: &str) -> String {
    format!("sha256:{}", openssl::sha::sha256(content.as_bytes()).map(|byte| format!("{byte:02x}")).concat())
}

fn config() -> String {
    json!({"rootfs": {"diff_ids": [digest(LAYER)]}}).to_string()
}

/// The layer's stated size leaves room for a layer that never ends.
fn manifest(compression: &str) -> String {
    let media_type = format!("application/vnd.oci.image.layer.v1.tar{compression}");
    let layer = json!({"mediaType": media_type, "digest": digest(LAYER), "size": 1_u64 << 50});
    let config = json!({"mediaType": "", "digest": digest(&config()), "size": 0});
    json!({"schemaVersion": 2, "config": config, "layers": [layer]}).to_string()
}

fn path_of(head: &str) -> &str {
    head.split(' ').nth(1).unwrap_or_default()
}

fn is_for_layer(head: &str) -> bool {
    path_of(head).ends_with(&digest(LAYER))
}

/// Every repository has the one image, under every tag but `missing`.
fn serve_image(head: &str, connection: &mut Connection, compression: &str) {
    match path_of(head) {
        path if path.ends_with("/missing") => reply(connection, "404 Not Found", b""),
        path if path.contains("/manifests/") => reply(connection, "200 OK", manifest(compression).as_bytes()),
        _ if is_for_layer(head) => reply(connection, "200 OK", LAYER.as_bytes()),
        _ => reply(connection, "200 OK", config().as_bytes()),
    }
}

/// Takes only tokens, and answers a login with 403 and no challenge.
fn registry_with_tokens(tokens: &SideHost) -> SideHost {
    let challenge = format!("401 Unauthorized\r\nWWW-Authenticate: Bearer realm=\"http://{}/token\"", tokens.address);
    SideHost::scripted(move |head, connection| match head {
        _ if head.contains(TOKEN) => serve_image(head, connection, ""),
        _ if head.contains(LOGIN) => reply(connection, "403 Forbidden", b""),
        _ => reply(connection, &challenge, b""),
    })
}

fn token_server() -> SideHost {
    SideHost::scripted(|_, connection| reply(connection, "200 OK", br#"{"token": "t"}"#))
}

fn redirect(connection: &mut Connection, host: &str, path: &str) {
    reply(connection, &format!("307 Temporary Redirect\r\nLocation: http://{host}{path}"), b"");
}

fn count(host: &SideHost, text: &str) -> usize {
    host.requests().iter().filter(|head| head.contains(&text.to_lowercase())).count()
}

async fn until(what: &str, is_done: impl Fn() -> bool) {
    let wait = async {
        while !is_done() {
            sleep(Duration::from_millis(5)).await;
        }
    };
    timeout(Duration::from_secs(20), wait).await.expect(what);
}

#[derive(Clone)]
struct Proxy {
    address: String,
    registry: String,
}

impl Proxy {
    /// The first host is the images' registry.
    async fn start(allowed: &[&SideHost]) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap().to_string();
        let hosts = allowed.iter().map(|host| host.address.parse().unwrap()).collect();
        let images = Images::new(hosts, Platform::default(), None).unwrap();
        tokio::spawn(Registry { listener, certificate: None, images }.run());
        Self { address, registry: allowed[0].address.clone() }
    }

    /// Asks as the controller does, with the login.
    async fn resolve(&self, image: &str) -> Result<Resolution, String> {
        let proxy =
            ImageProxy { address: self.address.parse().unwrap(), default_registry: self.registry.parse().unwrap() };
        let docker_config = json!({"auths": {&self.registry: {"auth": "eDp5"}}}).to_string();
        Resolver::new(proxy, None).unwrap().resolve(image, Some(docker_config.as_bytes())).await
    }

    async fn send(&self, path: &str) -> TcpStream {
        let mut connection = TcpStream::connect(&self.address).await.unwrap();
        connection.write_all(format!("GET {path} HTTP/1.1\r\nHost: x\r\n{LOGIN}\r\n\r\n").as_bytes()).await.unwrap();
        connection
    }

    async fn ask_for_layer(&self, repository: &str, compression: &str) -> TcpStream {
        let hex = digest(&manifest(compression)).replace("sha256:", "");
        self.send(&format!("/v2/{}/{repository}/{hex}/blobs/{}", self.registry.replace(':', "_"), digest(LAYER))).await
    }

    /// Returns the whole response.
    async fn pull_layer(&self, repository: &str) -> String {
        let mut connection = self.ask_for_layer(repository, "").await;
        let mut response = String::new();
        timeout(Duration::from_secs(20), connection.read_to_string(&mut response)).await.unwrap().unwrap();
        response
    }
}

fn found() -> Result<Resolution, String> {
    Ok(Resolution::Digest(digest(&manifest(""))))
}

#[track_caller]
fn assert_refused(answer: Result<Resolution, String>, says: &str) {
    assert!(matches!(&answer, Ok(Resolution::Refused(why)) if why.contains(says)), "{answer:?}");
}

#[tokio::test]
async fn a_registry_that_takes_only_tokens_never_sees_the_login() {
    let tokens = token_server();
    let registry = registry_with_tokens(&tokens);
    assert_eq!(Proxy::start(&[&registry, &tokens]).await.resolve("a").await, found());
    assert_eq!([count(&registry, LOGIN), count(&tokens, LOGIN)], [0, 1]);
}

#[tokio::test]
async fn the_login_follows_a_basic_challenge_which_is_remembered() {
    // The second registry hides its images, and has its challenge only at its root.
    for (refusal, requests_without_login) in [(BASIC_CHALLENGE, 1), ("404 Not Found", 2)] {
        let registry = SideHost::scripted(move |head, connection| match path_of(head) {
            "/v2/" => reply(connection, BASIC_CHALLENGE, b""),
            _ if head.contains(LOGIN) => serve_image(head, connection, ""),
            _ => reply(connection, refusal, b""),
        });
        let proxy = Proxy::start(&[&registry]).await;
        assert_eq!(proxy.resolve("a").await, found());
        assert!(proxy.pull_layer("a").await.contains(LAYER));
        assert_eq!(registry.requests().len() - count(&registry, LOGIN), requests_without_login);
    }
}

#[tokio::test]
async fn a_registry_behind_a_redirect_gets_an_anonymous_token_for_its_own_repository() {
    let tokens = token_server();
    let real = registry_with_tokens(&tokens);
    let address = real.address.clone();
    let vanity = SideHost::scripted(move |head, connection| {
        redirect(connection, &address, &path_of(head).replace("/v2/", "/v2/team/"));
    });
    let proxy = Proxy::start(&[&vanity, &real, &tokens]).await;
    assert_eq!(proxy.resolve("a").await, found());
    assert!(proxy.pull_layer("a").await.contains(LAYER));
    assert_eq!([count(&tokens, "scope=repository%3Ateam%2Fa%3Apull"), tokens.requests().len()], [1, 1]);
    assert_eq!([count(&vanity, "authorization"), count(&real, LOGIN), count(&tokens, "authorization")], [0; 3]);
    assert_refused(proxy.resolve("a:missing").await, "check the name and the tag");
}

#[tokio::test]
async fn a_refusal_by_a_cdn_is_an_outage_and_is_not_held_against_the_image() {
    for status in ["400 Bad Request", BASIC_CHALLENGE, "403 Forbidden", "404 Not Found"] {
        let cdn = SideHost::scripted(move |_, connection| reply(connection, status, b""));
        let address = cdn.address.clone();
        let registry = SideHost::scripted(move |head, connection| match head {
            _ if is_for_layer(head) => redirect(connection, &address, path_of(head)),
            _ => serve_image(head, connection, ""),
        });
        let proxy = Proxy::start(&[&registry, &cdn]).await;
        let response = proxy.pull_layer("a").await;
        assert!(response.starts_with("HTTP/1.1 503") && response.contains(&cdn.address), "{response}");
        assert_eq!(proxy.resolve("a").await, found());
        assert_eq!(count(&cdn, "authorization"), 0);
    }
}

#[tokio::test]
async fn a_transfer_stops_when_its_agent_has_gone_although_no_piece_is_ever_full() {
    const SKIPPABLE_FRAME: [u8; 9] = [0x50, 0x2a, 0x4d, 0x18, 1, 0, 0, 0, 7];
    for compression in ["", "+zstd"] {
        let hang_ups = Arc::new(AtomicUsize::new(0));
        let counter = hang_ups.clone();
        let registry = SideHost::scripted(move |head, connection| {
            if !is_for_layer(head) {
                return serve_image(head, connection, compression);
            }
            connection.write_all(b"HTTP/1.1 200 OK\r\n\r\n").unwrap();
            while connection.write_all(&SKIPPABLE_FRAME).is_ok() {
                std::thread::sleep(Duration::from_millis(10));
            }
            counter.fetch_add(1, Ordering::Relaxed);
        });
        let mut agent = Proxy::start(&[&registry]).await.ask_for_layer("a", compression).await;
        agent.read_u8().await.unwrap();
        drop(agent);
        until("the proxy to hang up", || hang_ups.load(Ordering::Relaxed) == 1).await;
    }
}

/// Holds the connection until the proxy closes it.
fn stall(connection: &mut Connection) {
    std::io::copy(connection, &mut std::io::sink()).ok();
}

#[tokio::test]
async fn a_gang_behind_one_address_has_most_transfers_and_leaves_some_for_another_image() {
    let registry = SideHost::scripted(|head, connection| match head {
        _ if is_for_layer(head) && head.contains("/gang/") => stall(connection),
        _ => serve_image(head, connection, ""),
    });
    let proxy = Proxy::start(&[&registry]).await;
    let layer_of_gang = format!("/gang/blobs/{}", digest(LAYER));
    let mut agents = Vec::new();
    for _ in 0..routes::TRANSFERS_AT_ONCE {
        agents.push(proxy.ask_for_layer("gang", "").await);
    }
    until("the gang's transfers", || count(&registry, &layer_of_gang) == routes::TRANSFERS_PER_REPOSITORY).await;
    assert!(proxy.pull_layer("other").await.contains(LAYER));
}

#[tokio::test]
async fn slow_lookups_share_one_bound_under_any_spelling_and_hold_up_no_known_image() {
    let registry = SideHost::scripted(|head, connection| match head {
        _ if head.contains("/slow/") => stall(connection),
        _ => serve_image(head, connection, ""),
    });
    let proxy = Proxy::start(&[&registry]).await;
    assert_eq!(proxy.resolve("a").await, found());
    let mut controllers = Vec::new();
    for zeros in 0..24 {
        let spelling = registry.address.replace(':', &format!(":{}", "0".repeat(zeros)));
        controllers.push(proxy.send(&format!("/resolve?registry={spelling}&repository=slow&version=1")).await);
    }
    until("the slow lookups", || count(&registry, "/slow/") >= 16).await;
    assert!(proxy.pull_layer("a").await.contains(LAYER));
    assert_eq!(count(&registry, "/slow/"), 16);
}

#[tokio::test]
async fn the_controller_learns_the_cause_that_only_another_replica_knows() {
    let registry = SideHost::scripted(|head, connection| match head {
        _ if is_for_layer(head) => reply(connection, "200 OK", b"altered"),
        _ => serve_image(head, connection, ""),
    });
    let replicas = [Proxy::start(&[&registry]).await, Proxy::start(&[&registry]).await];
    assert!(!replicas[1].pull_layer("a").await.contains("altered"));
    let image = format!("a@{}", digest(&manifest("")));
    assert_eq!(replicas[0].resolve(&image).await, found());

    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let service = Proxy { address: listener.local_addr().unwrap().to_string(), ..replicas[0].clone() };
    tokio::spawn(async move {
        for replica in [0, 0, 0, 1] {
            let (mut caller, _) = listener.accept().await.unwrap();
            let mut replica = TcpStream::connect(&replicas[replica].address).await.unwrap();
            tokio::spawn(async move { copy_bidirectional(&mut caller, &mut replica).await });
        }
    });
    assert_refused(service.resolve(&image).await, "does not match its digest");
}
