//! Fetches and checks blobs on a few threads, ahead of the thread that writes the files.

use std::cell::Cell;
use std::collections::VecDeque;
use std::io::{self, BufRead, Cursor, Read};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Mutex, PoisonError};
use std::{thread, vec};

use gpujob_contract::digest::ContentDigest;
use gpujob_contract::tree::{Blob, MAX_ROOT_BYTES, Piece};

use super::failure::damaged;
use super::ticket::Ticket;

/// Each thread has a connection of its own. Small objects need this many to hide a bucket's latency.
pub const MAX_THREADS: usize = 12;
const MAX_PIECES_AHEAD: usize = 4 * MAX_THREADS;

pub struct Fetcher {
    ticket: Arc<Ticket>,
    requests: Sender<Request>,
    queue: Arc<Mutex<Receiver<Request>>>,
    threads: Cell<usize>,
}

struct Request {
    digest: ContentDigest,
    max_bytes: usize,
    /// The asking thread allocates this, since the allocator would keep a freed blob's memory for each thread apart.
    buffer: Vec<u8>,
    answer: Sender<io::Result<Vec<u8>>>,
}

/// An object that has been asked for.
pub struct Awaited(Receiver<io::Result<Vec<u8>>>);

impl Awaited {
    pub fn wait(self) -> io::Result<Vec<u8>> {
        self.0.recv().map_err(|_| io::Error::other("a thread that reads the store has ended; retry the step"))?
    }
}

impl Fetcher {
    pub fn new(ticket: Ticket) -> Self {
        let (requests, queue) = channel();
        Self { ticket: Arc::new(ticket), requests, queue: Arc::new(Mutex::new(queue)), threads: Cell::new(0) }
    }

    pub fn ask_for_root(&self, digest: ContentDigest) -> io::Result<Awaited> {
        self.ask(digest, MAX_ROOT_BYTES, Vec::new())
    }

    fn ask_for_blob(&self, Blob { digest, size }: Blob) -> io::Result<Awaited> {
        self.ask(digest, size as usize, Vec::with_capacity(size as usize))
    }

    fn ask(&self, digest: ContentDigest, max_bytes: usize, buffer: Vec<u8>) -> io::Result<Awaited> {
        if self.threads.get() < MAX_THREADS {
            let (ticket, queue) = (self.ticket.clone(), self.queue.clone());
            match thread::Builder::new().spawn(move || serve(&ticket, &queue)) {
                Ok(_) => self.threads.set(self.threads.get() + 1),
                Err(error) if self.threads.get() == 0 => return Err(error),
                // The task has reached a limit on threads, and fewer will do.
                Err(_) => {}
            }
        }
        let (answer, awaited) = channel();
        self.requests.send(Request { digest, max_bytes, buffer, answer }).ok();
        Ok(Awaited(awaited))
    }
}

/// Ends when the `Fetcher` is dropped.
fn serve(ticket: &Ticket, queue: &Mutex<Receiver<Request>>) {
    let next_request = || queue.lock().unwrap_or_else(PoisonError::into_inner).recv();
    let mut download = None;
    while let Ok(Request { digest, max_bytes, mut buffer, answer }) = next_request() {
        let fetched = ticket.fetch(digest, max_bytes, &mut buffer, &mut download);
        answer.send(fetched.map(|()| buffer)).ok();
    }
}

/// The bytes of some pieces, one after another. No byte is given out before its whole blob has been checked.
pub struct Stream<'a> {
    fetcher: &'a Fetcher,
    unasked: vec::IntoIter<Piece>,
    ahead: VecDeque<Ahead>,
    bytes_ahead: u64,
    /// No further blob is asked for while this much is ahead.
    enough_bytes_ahead: u64,
    current: Cursor<Vec<u8>>,
}

enum Ahead {
    Inline(Vec<u8>),
    Blob { size: u32, awaited: Awaited },
}

impl<'a> Stream<'a> {
    pub fn new(fetcher: &'a Fetcher, pieces: Vec<Piece>, enough_bytes_ahead: u64) -> Self {
        let unasked = pieces.into_iter();
        Self {
            fetcher,
            unasked,
            ahead: VecDeque::new(),
            bytes_ahead: 0,
            enough_bytes_ahead,
            current: Cursor::default(),
        }
    }

    /// The piece is empty at the stream's end.
    fn next_piece(&mut self) -> io::Result<Vec<u8>> {
        while self.bytes_ahead < self.enough_bytes_ahead
            && self.ahead.len() < MAX_PIECES_AHEAD
            && let Some(piece) = self.unasked.next()
        {
            self.ahead.push_back(match piece {
                Piece::Inline(bytes) => Ahead::Inline(bytes),
                Piece::Blob(blob) => {
                    self.bytes_ahead += u64::from(blob.size);
                    Ahead::Blob { size: blob.size, awaited: self.fetcher.ask_for_blob(blob)? }
                }
            });
        }
        match self.ahead.pop_front() {
            None => Ok(Vec::new()),
            Some(Ahead::Inline(bytes)) => Ok(bytes),
            Some(Ahead::Blob { size, awaited }) => {
                self.bytes_ahead -= u64::from(size);
                let bytes = awaited.wait()?;
                if bytes.len() != size as usize {
                    return Err(damaged("its root has the wrong size for one of its parts"));
                }
                Ok(bytes)
            }
        }
    }
}

impl BufRead for Stream<'_> {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        if self.current.fill_buf()?.is_empty() {
            // The finished piece is freed first, so that the next request can have its memory.
            self.current = Cursor::default();
            self.current = Cursor::new(self.next_piece()?);
        }
        self.current.fill_buf()
    }

    fn consume(&mut self, count: usize) {
        self.current.consume(count);
    }
}

impl Read for Stream<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.fill_buf()?.read(buffer)?;
        self.consume(count);
        Ok(count)
    }
}
