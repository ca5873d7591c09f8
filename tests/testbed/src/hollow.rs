//! An agent that runs nothing. It speaks the master's own agent protocol, and ends each task as the test says.
//!
//! It is for more tasks than a real agent could start, and for endings such as the kernel's out-of-memory kill.

use std::collections::BTreeMap;
use std::io::{BufReader, Write};
use std::net::{TcpListener, TcpStream};

use crate::free_port;
use crate::proxy::read_request;

pub const FINISHED: u64 = 2;
pub const FAILED: u64 = 3;
pub const REASON_MEMORY: u64 = 8;

/// A Mesos task state, reason and message.
pub struct Ending(pub u64, pub Option<u64>, pub String);

impl Ending {
    pub fn exit(code: u8) -> Self {
        Self(if code == 0 { FINISHED } else { FAILED }, None, format!("Command exited with status {code}"))
    }
}

/// `ending` is given the task's name, and its memory in MiB. The agent ends when its master does.
pub fn start(master_port: u16, ending: impl Fn(&str, f64) -> Ending + Send + 'static) {
    let port = free_port();
    let listener = TcpListener::bind(("127.0.0.1", port)).unwrap();
    let pid = format!("slave(1)@127.0.0.1:{port}");
    let mut master = TcpStream::connect(("127.0.0.1", master_port)).unwrap();
    let own_pid = pid.clone();
    let mut send = move |to: &str, name: &str, body: &[u8]| {
        let head = format!(
            "POST /{to}/mesos.internal.{name} HTTP/1.1\r\nLibprocess-From: {own_pid}\r\nUser-Agent: libprocess/{own_pid}\r\n"
        );
        master.write_all(&[format!("{head}Content-Length: {}\r\n\r\n", body.len()).as_bytes(), body].concat()).ok();
    };
    let resource = |name: &str, amount| bytes(3, [bytes(1, name), number(2, 0), bytes(3, double(1, amount))].concat());
    let info = [
        bytes(1, "127.0.0.1"),
        number(8, port.into()),
        number(7, 1),
        resource("cpus", 1000.0),
        resource("mem", 4_096_000.0),
    ];
    let capabilities: Vec<u8> = (1..=8).flat_map(|kind| bytes(4, number(1, kind))).collect();
    let registration = [bytes(1, info.concat()), bytes(2, "1.11.0"), capabilities, bytes(5, bytes(1, uuid()))];
    send("master", "RegisterSlaveMessage", &registration.concat());

    std::thread::spawn(move || {
        let mut from_master = BufReader::new(listener.accept().unwrap().0);
        // Whoever asks for a sandbox from now on is refused.
        drop(listener);
        let mut unacknowledged = BTreeMap::<Vec<u8>, Vec<u8>>::new();
        while let Ok(request) = read_request(&mut from_master) {
            if request.head.contains("PingSlaveMessage") {
                let sender = request.head.split("Libprocess-From: ").nth(1).unwrap().split('@').next().unwrap();
                send(sender, "PongSlaveMessage", &[]);
            } else if request.head.contains("StatusUpdateAcknowledgementMessage") {
                unacknowledged.remove(bytes_field(&request.body, 3)[0]);
            } else if request.head.contains("UpdateFrameworkMessage") {
                unacknowledged.values().for_each(|update| send("master", "StatusUpdateMessage", update));
            } else if request.head.contains("RunTaskMessage") {
                let framework = bytes_field(bytes_field(&request.body, 2)[0], 3)[0];
                let task = bytes_field(&request.body, 4)[0];
                let (id, agent) = (bytes_field(task, 2)[0], bytes_field(task, 3)[0]);
                let memory =
                    bytes_field(task, 4).into_iter().find(|resource| bytes_field(resource, 1)[0] == b"mem").unwrap();
                let Ending(state, reason, message) = ending(
                    &String::from_utf8_lossy(bytes_field(task, 1)[0]),
                    f64::from_le_bytes(bytes_field(memory, 3)[0][1..].try_into().unwrap()),
                );
                let (uuid, reason) = (uuid(), reason.map(|reason| number(10, reason)).unwrap_or_default());
                let status = [
                    bytes(1, id),
                    number(2, state),
                    bytes(4, message),
                    bytes(5, agent),
                    number(9, 1),
                    reason,
                    bytes(11, uuid),
                ];
                let update =
                    [bytes(1, framework), bytes(3, agent), bytes(4, status.concat()), double(5, 0.0), bytes(6, uuid)];
                let message = [bytes(1, update.concat()), bytes(2, &pid)].concat();
                send("master", "StatusUpdateMessage", unacknowledged.entry(id.into()).or_insert(message));
            }
        }
    });
}

pub fn uuid() -> [u8; 16] {
    let mut uuid = fastrand::u128(..).to_le_bytes();
    (uuid[6], uuid[8]) = (uuid[6] & 0x0f | 0x40, uuid[8] & 0x3f | 0x80);
    uuid
}

fn varint(value: u64) -> Vec<u8> {
    if value < 128 { vec![value as u8] } else { [vec![value as u8 | 128], varint(value >> 7)].concat() }
}

fn number(field: u64, value: u64) -> Vec<u8> {
    [varint(field << 3), varint(value)].concat()
}

fn double(field: u64, value: f64) -> Vec<u8> {
    [varint(field << 3 | 1), value.to_le_bytes().into()].concat()
}

fn bytes(field: u64, value: impl AsRef<[u8]>) -> Vec<u8> {
    [&varint(field << 3 | 2), &varint(value.as_ref().len() as u64), value.as_ref()].concat()
}

/// Each field's number, with its value as a varint or as bytes.
fn fields(mut message: &[u8]) -> impl Iterator<Item = (u64, u64, &[u8])> {
    fn take_varint(message: &mut &[u8]) -> Option<u64> {
        let length = message.iter().position(|byte| *byte < 128)? + 1;
        Some(message.split_off(..length)?.iter().rev().fold(0, |value, byte| value << 7 | u64::from(byte & 127)))
    }
    std::iter::from_fn(move || {
        let key = take_varint(&mut message)?;
        let length = match key & 7 {
            0 => return Some((key >> 3, take_varint(&mut message)?, &[][..])),
            1 => 8,
            2 => take_varint(&mut message)? as usize,
            _ => 4,
        };
        Some((key >> 3, 0, message.split_off(..length)?))
    })
}

pub(crate) fn bytes_field(message: &[u8], field: u64) -> Vec<&[u8]> {
    fields(message).filter(|found| found.0 == field).map(|found| found.2).collect()
}

pub(crate) fn number_field(message: &[u8], field: u64) -> Option<u64> {
    fields(message).find(|found| found.0 == field).map(|found| found.1)
}
