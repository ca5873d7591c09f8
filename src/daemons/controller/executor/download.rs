//! Serves the executor's program over HTTP, and nothing else.
//!
//! Anyone may connect, so all that a client can take is bounded: connections, buffers and time. The server has a thread
//! of its own, so that no number of downloads delays the engine or the Lease.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::routing::get;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};

/// Further clients wait in the kernel's backlog, where they take none of the controller's file descriptors.
const MAX_CONNECTIONS: usize = 64;
const BACKLOG: u32 = 1024;
/// The kernel counts a socket's buffers as the controller's memory, and would let each grow to megabytes.
const SOCKET_BUFFER_BYTES: u32 = 128 << 10;
/// The least that hyper accepts.
const MAX_REQUEST_BYTES: usize = 8 << 10;
const REQUEST_TIMEOUT: Duration = Duration::from_secs(3);
/// An agent gives up after this long too, unless its `--executor_registration_timeout` is raised.
const DOWNLOAD_TIMEOUT: Duration = Duration::from_secs(60);
const PAUSE_AFTER_ERROR: Duration = Duration::from_secs(1);

/// Serves `program` at `path` until the process ends. Returns the address that it listens on.
pub fn start(address: SocketAddr, path: &str, program: &'static [u8]) -> io::Result<SocketAddr> {
    let listener = listen(address)?;
    let address = listener.local_addr()?;
    // axum answers HEAD too, with the length that Mesos's cache asks for before it downloads.
    let router = Router::new().route(path, get(async move || program));
    std::thread::Builder::new().name("executor-http".into()).spawn(move || {
        if let Err(error) = serve_on_this_thread(listener, router) {
            tracing::error!("the executor cannot be served: {error}");
        }
    })?;
    Ok(address)
}

fn listen(address: SocketAddr) -> io::Result<std::net::TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    // Each connection inherits these sizes.
    socket.set_send_buffer_size(SOCKET_BUFFER_BYTES)?;
    socket.set_recv_buffer_size(MAX_REQUEST_BYTES as u32)?;
    socket.bind(address)?;
    socket.listen(BACKLOG)?.into_std()
}

fn serve_on_this_thread(listener: std::net::TcpListener, router: Router) -> io::Result<()> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        let listener = TcpListener::from_std(listener)?;
        let connections = Arc::new(Semaphore::new(MAX_CONNECTIONS));
        loop {
            let permit = connections.clone().acquire_owned().await;
            match listener.accept().await {
                Ok((connection, _)) => {
                    let answered = timeout(DOWNLOAD_TIMEOUT, answer_one_request(connection, router.clone()));
                    tokio::spawn(async move {
                        // A failure is not logged, or any client could fill the log.
                        let _ = answered.await;
                        drop(permit);
                    });
                }
                Err(error) => {
                    tracing::warn!("cannot accept a request for the executor: {error}");
                    sleep(PAUSE_AFTER_ERROR).await;
                }
            }
        }
    })
}

async fn answer_one_request(connection: TcpStream, router: Router) -> hyper::Result<()> {
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(REQUEST_TIMEOUT).max_buf_size(MAX_REQUEST_BYTES);
    // Use vectored writes. Otherwise hyper copies the program for each client.
    http.keep_alive(false).writev(true);
    http.serve_connection(TokioIo::new(connection), TowerToHyperService::new(router)).await
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};
    use std::net::TcpStream;

    use super::*;

    fn start_server() -> SocketAddr {
        start(([127, 0, 0, 1], 0).into(), "/digest/gpujob-executor", b"program").unwrap()
    }

    fn ask(address: SocketAddr, request: &str) -> String {
        let mut connection = TcpStream::connect(address).unwrap();
        connection.set_read_timeout(Some(DOWNLOAD_TIMEOUT / 2)).unwrap();
        write!(connection, "{request} HTTP/1.1\r\nHost: controller\r\n\r\n").unwrap();
        let mut answer = String::new();
        connection.read_to_string(&mut answer).unwrap();
        answer
    }

    #[tokio::test]
    async fn it_serves_the_program_with_its_length_and_nothing_else() {
        let address = start_server();
        assert!(ask(address, "GET /digest/gpujob-executor").ends_with("\r\n\r\nprogram"));
        let head = ask(address, "HEAD /digest/gpujob-executor");
        assert!(head.contains("content-length: 7\r\n") && head.ends_with("\r\n\r\n"), "{head}");
        for request in ["GET /", "GET /metrics", "GET /other/gpujob-executor", "PUT /digest/gpujob-executor"] {
            assert!(ask(address, request).starts_with("HTTP/1.1 40"), "{request}");
        }
    }

    #[tokio::test]
    async fn silent_clients_are_dropped_and_the_next_client_waits_for_that() {
        let address = start_server();
        let started = std::time::Instant::now();
        let _silent: Vec<_> = (0..MAX_CONNECTIONS).map(|_| TcpStream::connect(address).unwrap()).collect();
        assert!(ask(address, "GET /digest/gpujob-executor").ends_with("program"));
        assert!(started.elapsed() >= REQUEST_TIMEOUT);
    }
}
