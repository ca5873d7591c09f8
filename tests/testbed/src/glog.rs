//! The format in which Mesos's executor and fetcher write to a task's stderr.

use std::io::Write;

/// glog cuts an entry off at this length.
const LONGEST_ENTRY: usize = 30_000;

/// `source` is a place in Mesos's code, such as `executor.cpp:190`.
pub fn info(source: &str, message: impl AsRef<str>) {
    write('I', source, message.as_ref());
}

pub fn write(severity: char, source: &str, message: &str) {
    let time = jiff::Timestamp::now().strftime("%m%d %H:%M:%S%.6f");
    let mut entry = format!("{severity}{time} {:5} {source}] {message}", std::process::id()).into_bytes();
    entry.truncate(LONGEST_ENTRY);
    entry.push(b'\n');
    std::io::stderr().write_all(&entry).ok();
}
