//! A loopback proxy that cuts, stalls or tampers with what passes between two real programs.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use crate::free_port;
use crate::protobuf::{bytes_field, number_field};

pub const SUBSCRIBE: u64 = 1;
pub const ACCEPT: u64 = 3;
pub const REVIVE: u64 = 5;
pub const KILL: u64 = 6;
pub const ACKNOWLEDGE: u64 = 8;

pub struct Request {
    pub head: String,
    pub body: Vec<u8>,
}

impl Request {
    /// Whether it is a scheduler call of this type.
    pub fn is(&self, call: u64) -> bool {
        self.head.contains("/scheduler ") && number_field(&self.body, 2) == Some(call)
    }

    pub fn offer_ids(&self) -> Vec<&[u8]> {
        bytes_field(&self.body, 4).first().map(|accept| bytes_field(accept, 1)).unwrap_or_default()
    }
}

/// Returns a status line, headers and perhaps a body to answer with, in place of passing the request on.
type Tamper = dyn Fn(&Request) -> Option<String> + Send + Sync;

/// Returns the head to pass on in place of a request's own.
type Rewrite = dyn Fn(&str) -> String + Send + Sync;

#[derive(Default)]
struct Shared {
    links: Mutex<Vec<(TcpStream, Arc<AtomicBool>)>>,
    cut: AtomicBool,
    held: AtomicBool,
    closed: AtomicBool,
    passed_bytes: AtomicU64,
    /// 0 means never.
    hold_at_bytes: AtomicU64,
    tamper: Option<Box<Tamper>>,
    rewrite: Option<Box<Rewrite>>,
}

pub struct Proxy {
    pub port: u16,
    shared: Arc<Shared>,
}

impl Proxy {
    pub fn tcp(target: u16) -> Self {
        Self::start(target, Shared::default())
    }

    /// Replies are passed on a few bytes at a time, so that records arrive split at odd places.
    pub fn http(target: u16, tamper: impl Fn(&Request) -> Option<String> + Send + Sync + 'static) -> Self {
        Self::start(target, Shared { tamper: Some(Box::new(tamper)), ..Shared::default() })
    }

    pub fn rewriting(target: u16, rewrite: impl Fn(&str) -> String + Send + Sync + 'static) -> Self {
        Self::start(
            target,
            Shared { tamper: Some(Box::new(|_| None)), rewrite: Some(Box::new(rewrite)), ..Shared::default() },
        )
    }

    fn start(target: u16, shared: Shared) -> Self {
        let (port, shared) = (free_port(), Arc::new(shared));
        let (listener, state) = (TcpListener::bind(("127.0.0.1", port)).unwrap(), shared.clone());
        thread::spawn(move || {
            for client in listener.incoming().flatten().take_while(|_| !state.closed.load(SeqCst)) {
                join(client, target, &state).ok();
            }
        });
        Self { port, shared }
    }

    pub fn address(&self) -> String {
        format!("127.0.0.1:{}", self.port)
    }

    /// Closes every connection, and refuses new ones until `mend`.
    pub fn cut(&self) {
        self.shared.cut.store(true, SeqCst);
        self.shared.links.lock().unwrap().drain(..).for_each(|(client, _)| drop(client.shutdown(Shutdown::Both)));
    }

    /// Delays everything until `mend`.
    pub fn hold(&self) {
        self.shared.held.store(true, SeqCst);
    }

    /// Lets that many more bytes pass in either direction, even after a cut, and then holds.
    pub fn hold_after(&self, bytes: u64) {
        self.shared.hold_at_bytes.store(self.passed_bytes() + bytes, SeqCst);
        self.shared.held.store(false, SeqCst);
        self.shared.cut.store(false, SeqCst);
    }

    pub fn is_holding(&self) -> bool {
        self.shared.held.load(SeqCst)
    }

    pub fn passed_bytes(&self) -> u64 {
        self.shared.passed_bytes.load(SeqCst)
    }

    pub fn mend(&self) {
        self.shared.hold_at_bytes.store(0, SeqCst);
        self.shared.cut.store(false, SeqCst);
        self.shared.held.store(false, SeqCst);
    }

    /// Leaves the present connections open, but never passes anything on them again.
    pub fn silence(&self) {
        self.shared.links.lock().unwrap().iter().for_each(|(_, silent)| silent.store(true, SeqCst));
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.shared.closed.store(true, SeqCst);
        self.cut();
        TcpStream::connect(("127.0.0.1", self.port)).ok();
    }
}

fn join(client: TcpStream, target: u16, shared: &Arc<Shared>) -> io::Result<()> {
    let mut links = shared.links.lock().unwrap();
    if shared.cut.load(SeqCst) {
        return Ok(());
    }
    let (server, silent) = (TcpStream::connect(("127.0.0.1", target))?, Arc::new(AtomicBool::new(false)));
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;
    links.push((client.try_clone()?, silent.clone()));
    for (from, to, upstream) in [(client.try_clone()?, server.try_clone()?, true), (server, client, false)] {
        let (shared, silent) = (shared.clone(), silent.clone());
        thread::spawn(move || {
            pump(&from, &to, upstream, &shared, &silent).ok();
            if !silent.load(SeqCst) {
                to.shutdown(Shutdown::Both).ok();
            }
        });
    }
    Ok(())
}

fn pump(
    mut from: &TcpStream,
    mut to: &TcpStream,
    upstream: bool,
    shared: &Shared,
    silent: &AtomicBool,
) -> io::Result<()> {
    let mut reader = BufReader::new(from);
    while !reader.fill_buf()?.is_empty() {
        let data = match &shared.tamper {
            Some(tamper) if upstream => {
                let request = read_request(&mut reader)?;
                if let Some(answer) = tamper(&request) {
                    let (head, body) = answer.split_once("\r\n\r\n").unwrap_or((&answer, ""));
                    write!(from, "HTTP/1.1 {head}\r\nContent-Length: {}\r\n\r\n{body}", body.len())?;
                    continue;
                }
                let head = shared.rewrite.as_ref().map_or(request.head.clone(), |rewrite| rewrite(&request.head));
                [head.into_bytes(), request.body].concat()
            }
            _ => {
                let data = reader.buffer().to_vec();
                reader.consume(data.len());
                data
            }
        };
        let passed = shared.passed_bytes.fetch_add(data.len() as u64, SeqCst);
        if (1..=passed).contains(&shared.hold_at_bytes.load(SeqCst)) {
            shared.held.store(true, SeqCst);
        }
        while shared.held.load(SeqCst) && !shared.closed.load(SeqCst) {
            thread::sleep(Duration::from_millis(10));
        }
        let piece = if shared.tamper.is_some() && !upstream { fastrand::usize(1..64) } else { data.len() };
        data.chunks(piece).filter(|_| !silent.load(SeqCst)).try_for_each(|piece| to.write_all(piece))?;
    }
    Ok(())
}

pub fn read_request(reader: &mut impl BufRead) -> io::Result<Request> {
    let mut head = String::new();
    while !head.ends_with("\r\n\r\n") {
        if reader.read_line(&mut head)? == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
    }
    let (lower, mut body) = (head.to_lowercase(), Vec::new());
    let length = lower.lines().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
    reader.take(length.unwrap_or(0)).read_to_end(&mut body)?;
    let mut more = lower.contains("transfer-encoding: chunked");
    while more {
        let mut line = String::new();
        reader.read_line(&mut line)?;
        let size = u64::from_str_radix(line.trim(), 16).map_err(io::Error::other)?;
        reader.take(size).read_to_end(&mut body)?;
        reader.read_line(&mut line)?;
        more = size > 0;
    }
    Ok(Request { head, body })
}
