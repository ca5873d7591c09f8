//! Copies the step's stdout and stderr to its log, on a thread of its own.
//!
//! The step writes to pipes, since `>/dev/stdout` would empty a plain file.

use std::fs::File;
use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::JoinHandle;
use std::time::{Instant, SystemTime};

use nix::errno::Errno;
use nix::fcntl::{FallocateFlags, FcntlArg, OFlag, fallocate, fcntl};
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};

use gpujob_contract::log::{BLOCK_BYTES, HEADER_BYTES, Record, Stream, first_kept};
use gpujob_contract::text;

/// Linux gives a new pipe this capacity.
const SMALL_PIPE_BYTES: usize = 64 << 10;
/// Only a pipe that has been found full grows to this. Large pipes count against a limit for the whole user, past which
/// all of that user's new pipes are tiny.
const LARGE_PIPE_BYTES: usize = 1 << 20;
const TAIL_BYTES: usize = 64 << 10;
/// The number that epoll reports for the pipe whose closing ends the copy. The streams have 0 and 1.
const FINISH: u64 = 2;

pub struct Output {
    pub stdout: PipeWriter,
    pub stderr: PipeWriter,
    last_written: Arc<Mutex<Instant>>,
    finish: PipeWriter,
    copier: JoinHandle<[Tail; 2]>,
}

impl Output {
    pub fn start(log: &Path) -> io::Result<Self> {
        let log = Log { file: File::create(log)?, size: 0, encoded: Vec::new() };
        let ((stdout_end, stdout), (stderr_end, stderr), (finish_end, finish)) =
            (io::pipe()?, io::pipe()?, io::pipe()?);
        // With edge triggering, epoll lists the pipes in the order in which they were written to.
        let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
        for (number, pipe) in (0..).zip([&stdout_end, &stderr_end, &finish_end]) {
            fcntl(pipe, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
            epoll.add(pipe, EpollEvent::new(EpollFlags::EPOLLIN | EpollFlags::EPOLLET, number))?;
        }
        let last_written = Arc::new(Mutex::new(Instant::now()));
        let source = |stream, pipe| Source { stream, pipe, tail: Tail::default() };
        let sources = [source(Stream::Stdout, stdout_end), source(Stream::Stderr, stderr_end)];
        let copier = Copier { epoll, sources, log, last_written: last_written.clone(), _finish: finish_end };
        Ok(Self { stdout, stderr, last_written, finish, copier: std::thread::Builder::new().spawn(|| copier.run())? })
    }

    /// Adds a line of the executor's own to the step's stderr.
    pub fn note(&self, line: &str) {
        (&self.stderr).write_all(format!("{line}\n").as_bytes()).ok();
    }

    /// Returns a function that does what `note` does, for another thread.
    pub fn note_from_thread(&self) -> impl Fn(&str) + use<> {
        let stderr = self.stderr.try_clone();
        move |line| {
            if let Ok(mut stderr) = stderr.as_ref() {
                stderr.write_all(format!("{line}\n").as_bytes()).ok();
            }
        }
    }

    pub fn last_written(&self) -> Instant {
        *self.last_written.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Completes the log, and returns the last lines of stderr, or else of stdout. This does not wait for the pipes to
    /// be closed, since a command that has joined the step may have opened them.
    pub fn finish(self) -> Vec<String> {
        drop(self.finish);
        let [stdout, stderr] = self.copier.join().unwrap_or_default();
        let lines = stderr.lines();
        if lines.iter().any(|line| !line.trim().is_empty()) { lines } else { stdout.lines() }
    }
}

struct Copier {
    epoll: Epoll,
    sources: [Source; 2],
    log: Log,
    last_written: Arc<Mutex<Instant>>,
    _finish: PipeReader,
}

struct Source {
    stream: Stream,
    pipe: PipeReader,
    tail: Tail,
}

impl Copier {
    fn run(mut self) -> [Tail; 2] {
        let mut buffer = vec![0; LARGE_PIPE_BYTES];
        let mut events = [EpollEvent::empty(); 3];
        let mut is_finished = false;
        while !is_finished {
            let count = match self.epoll.wait(&mut events, EpollTimeout::NONE) {
                Ok(count) => count,
                Err(Errno::EINTR) => continue,
                Err(_) => break,
            };
            for event in &events[..count] {
                match event.data() {
                    FINISH => is_finished = true,
                    source => self.copy(source as usize, &mut buffer),
                }
            }
        }
        self.sources.map(|source| source.tail)
    }

    /// Empties the pipe. One read does that, unless the step has made its pipe larger than the buffer.
    fn copy(&mut self, source: usize, buffer: &mut [u8]) {
        let Source { stream, pipe, tail } = &mut self.sources[source];
        while let Ok(count @ 1..) = pipe.read(buffer) {
            let unix_millis = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64;
            self.log.append(Record { stream: *stream, unix_millis, bytes: &buffer[..count] });
            tail.append(&buffer[..count]);
            *self.last_written.lock().unwrap_or_else(PoisonError::into_inner) = Instant::now();
            let capacity = if count < SMALL_PIPE_BYTES { Ok(0) } else { fcntl(&*pipe, FcntlArg::F_GETPIPE_SZ) };
            let capacity = capacity.unwrap_or(0) as usize;
            if count == capacity && capacity < LARGE_PIPE_BYTES {
                fcntl(&*pipe, FcntlArg::F_SETPIPE_SZ(LARGE_PIPE_BYTES as i32)).ok();
            }
            if capacity <= buffer.len() {
                break;
            }
        }
    }
}

struct Log {
    file: File,
    size: u64,
    encoded: Vec<u8>,
}

impl Log {
    fn append(&mut self, record: Record) {
        let start = self.size;
        self.encoded.clear();
        record.encode(start, &mut self.encoded);
        if self.file.write_all_at(&self.encoded, start).is_ok() {
            self.size += self.encoded.len() as u64;
        } else {
            // The step goes on with a full disk, and its log shows a gap. A hole takes no room.
            self.size = (start + HEADER_BYTES as u64 + 1).next_multiple_of(BLOCK_BYTES);
            self.file.set_len(start).and_then(|()| self.file.set_len(self.size)).ok();
        }
        let (freed, unwanted) = (first_kept(start), first_kept(self.size));
        if unwanted > freed {
            let hole = FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE;
            fallocate(&self.file, hole, freed.cast_signed(), (unwanted - freed).cast_signed()).ok();
        }
    }
}

/// The end of one stream.
#[derive(Default)]
struct Tail {
    bytes: Vec<u8>,
    lacks_beginning: bool,
}

impl Tail {
    fn append(&mut self, bytes: &[u8]) {
        if bytes.len() > TAIL_BYTES {
            self.bytes.clear();
            self.lacks_beginning = true;
        }
        self.bytes.extend_from_slice(&bytes[bytes.len().saturating_sub(TAIL_BYTES)..]);
        if self.bytes.len() > 2 * TAIL_BYTES {
            self.bytes.drain(..self.bytes.len() - TAIL_BYTES);
            self.lacks_beginning = true;
        }
    }

    fn lines(&self) -> Vec<String> {
        let all = String::from_utf8_lossy(&self.bytes);
        // A line that was cut is dropped. It may hold the second half of a secret, which masking would not recognise.
        let whole = if self.lacks_beginning { all.split_once(['\n', '\r']).unwrap_or_default().1 } else { &all };
        whole.split_terminator('\n').map(text::readable).collect()
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::MetadataExt;

    use gpujob_contract::log::{Entries, Entry, KEPT_BYTES};

    use super::*;

    fn record(bytes: &[u8]) -> Record<'_> {
        Record { stream: Stream::Stdout, unix_millis: 0, bytes }
    }

    #[test]
    fn a_tail_has_no_line_that_was_cut() {
        for pieces in [vec![TAIL_BYTES + 1], vec![TAIL_BYTES; 3]] {
            let mut tail = Tail::default();
            pieces.into_iter().for_each(|size| tail.append(&vec![b'x'; size]));
            tail.append(b"\n10%\r99%\nlast");
            assert_eq!(tail.lines(), ["99%", "last"]);
        }
    }

    #[test]
    fn a_log_frees_its_beginning_once_it_is_too_long() {
        let dir = testbed::Workdir::default();
        let mut log = Log { file: File::create(dir.path.join("log")).unwrap(), size: 0, encoded: Vec::new() };
        log.append(record(&vec![1; 8 << 20]));
        log.size = KEPT_BYTES + (64 << 20) - BLOCK_BYTES;
        log.append(record(&vec![1; 1 << 20]));
        assert!(log.file.metadata().unwrap().blocks() * 512 < 2 << 20);
    }

    #[test]
    fn a_full_disk_leaves_a_gap_and_the_log_goes_on() {
        if !testbed::has_root() {
            return;
        }
        let dir = testbed::Workdir::default();
        testbed::isolation::mount_small_disk(&dir.open_folder("disk"), "256K");
        let path = dir.path.join("disk/log");
        let mut log = Log { file: File::create(&path).unwrap(), size: 0, encoded: Vec::new() };
        for bytes in [&b"before"[..], &vec![1; 1 << 20], b"after"] {
            log.append(record(bytes));
        }
        let expected = [Entry::Record(record(b"before")), Entry::Gap, Entry::Record(record(b"after"))];
        assert_eq!(Vec::from_iter(Entries::new(&std::fs::read(path).unwrap(), 0)), expected);
    }
}
