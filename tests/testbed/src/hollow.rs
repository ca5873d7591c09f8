//! Agents that run nothing. They speak the master's own agent protocol, and end each task as they are told.
//!
//! They are for more tasks than a real agent could start, and for endings such as the kernel's out-of-memory kill.

use std::collections::{BTreeMap, VecDeque};
use std::io::{BufReader, BufWriter, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use crate::free_port;
use crate::protobuf::{amount, bytes, bytes_field, double, number, scalar};
use crate::proxy::{Request, read_request};

const RUNNING: u64 = 1;
pub const FINISHED: u64 = 2;
const KILLED: u64 = 4;
pub const FAILED: u64 = 3;
pub const REASON_MEMORY: u64 = 8;

/// A Mesos task state, reason and message.
pub struct Ending(pub u64, pub Option<u64>, pub String);

impl Ending {
    pub fn exit(code: u8) -> Self {
        Self(if code == 0 { FINISHED } else { FAILED }, None, format!("Command exited with status {code}"))
    }
}

/// One large agent without GPUs, on which every task ends at once. `ending` is given its name, and its memory in MiB.
pub fn start(master_port: u16, ending: impl Fn(&str, f64) -> Ending + Send + 'static) {
    let behaviour = move |name: &str, memory| Some(ending(name, memory));
    Fleet::start(master_port, 1, &[("cpus", 1000.0), ("mem", 4_096_000.0)], behaviour);
}

/// Any number of agents behind one port. They end when their master does.
pub struct Fleet(Arc<Mutex<State>>);

struct State {
    port: u16,
    master: BufWriter<TcpStream>,
    registered: usize,
    /// By task id. As on a real agent, an update waits until the one before it has been acknowledged.
    unacknowledged: BTreeMap<Vec<u8>, (usize, VecDeque<Vec<u8>>)>,
    held: Vec<Task>,
    launches: Vec<Instant>,
}

struct Task {
    agent: usize,
    id: Vec<u8>,
    agent_id: Vec<u8>,
    framework_id: Vec<u8>,
}

impl Fleet {
    /// A task reports that it runs, and then the ending that `behaviour` gives it. Without one, it runs until `release` or
    /// until it is killed.
    pub fn start(
        master_port: u16,
        count: usize,
        resources: &[(&str, f64)],
        behaviour: impl Fn(&str, f64) -> Option<Ending> + Send + 'static,
    ) -> Self {
        // A master drops a registration that comes before it has recovered its registry, and a hollow agent sends only one.
        crate::until("the master to lead", || crate::Master::leads_at(master_port));
        let port = free_port();
        let listener = TcpListener::bind(("127.0.0.1", port)).unwrap();
        let master = TcpStream::connect(("127.0.0.1", master_port)).unwrap();
        master.set_nodelay(true).unwrap();
        let (master, unacknowledged) = (BufWriter::new(master), BTreeMap::new());
        let mut state = State { port, master, registered: 0, unacknowledged, held: Vec::new(), launches: Vec::new() };
        let resources = resources.iter().flat_map(|(name, amount)| bytes(3, scalar(name, *amount))).collect();
        let info = [bytes(1, "127.0.0.1"), number(8, port.into()), number(7, 1), resources].concat();
        let capabilities: Vec<u8> = (1..=8).flat_map(|kind| bytes(4, number(1, kind))).collect();
        for agent in 1..=count {
            let registration = [bytes(1, &info), bytes(2, "1.11.0"), capabilities.clone(), bytes(5, bytes(1, uuid()))];
            state.send(agent, "master", "RegisterSlaveMessage", &registration.concat());
        }
        state.master.flush().unwrap();

        let state = Arc::new(Mutex::new(state));
        let shared = state.clone();
        std::thread::spawn(move || {
            let mut from_master = BufReader::new(listener.accept().unwrap().0);
            // Whoever asks for a sandbox from now on is refused.
            drop(listener);
            while let Ok(request) = read_request(&mut from_master) {
                let mut state = shared.lock().unwrap();
                state.receive(&request, &behaviour);
                state.master.flush().ok();
            }
        });
        Self(state)
    }

    pub fn registered(&self) -> usize {
        self.0.lock().unwrap().registered
    }

    /// When each task arrived, since the last call.
    pub fn take_launches(&self) -> Vec<Instant> {
        std::mem::take(&mut self.0.lock().unwrap().launches)
    }

    pub fn held(&self) -> usize {
        self.0.lock().unwrap().held.len()
    }

    /// Lets every task that runs succeed.
    pub fn release(&self) {
        let mut state = self.0.lock().unwrap();
        std::mem::take(&mut state.held).iter().for_each(|task| state.report(task, Ending::exit(0)));
        state.master.flush().unwrap();
    }
}

impl State {
    fn pid(&self, agent: usize) -> String {
        format!("slave({agent})@127.0.0.1:{}", self.port)
    }

    fn send(&mut self, agent: usize, to: &str, name: &str, body: &[u8]) {
        let from = format!("Libprocess-From: {0}\r\nUser-Agent: libprocess/{0}", self.pid(agent));
        let head =
            format!("POST /{to}/mesos.internal.{name} HTTP/1.1\r\n{from}\r\nContent-Length: {}\r\n\r\n", body.len());
        self.master.write_all(&[head.as_bytes(), body].concat()).ok();
    }

    fn receive(&mut self, Request { head, body }: &Request, behaviour: &impl Fn(&str, f64) -> Option<Ending>) {
        let between = |before: &str, after: char| head.split(before).nth(1).unwrap().split(after).next().unwrap();
        let agent = between("POST /slave(", ')').parse().unwrap();
        match between("/mesos.internal.", ' ') {
            "SlaveRegisteredMessage" => self.registered += 1,
            "PingSlaveMessage" => self.send(agent, between("Libprocess-From: ", '@'), "PongSlaveMessage", &[]),
            "StatusUpdateAcknowledgementMessage" => {
                let (id, uuid) = (bytes_field(body, 3)[0], bytes_field(body, 4)[0]);
                let is_meant = |update: &mut Vec<u8>| bytes_field(bytes_field(update, 1)[0], 6)[0] == uuid;
                if self.unacknowledged.get_mut(id).and_then(|(_, updates)| updates.pop_front_if(is_meant)).is_some() {
                    self.send_oldest(id);
                }
            }
            "UpdateFrameworkMessage" => {
                let own = self.unacknowledged.iter().filter(|(_, (owner, _))| *owner == agent);
                own.map(|(id, _)| id.clone()).collect::<Vec<_>>().iter().for_each(|id| self.send_oldest(id));
            }
            "RunTaskMessage" => {
                self.launches.push(Instant::now());
                let (framework_id, info) = (bytes_field(bytes_field(body, 2)[0], 3)[0].into(), bytes_field(body, 4)[0]);
                let [name, id, agent_id] = [1, 2, 3].map(|field| bytes_field(info, field)[0].to_vec());
                let task = Task { agent, id, agent_id, framework_id };
                self.report(&task, Ending(RUNNING, None, String::new()));
                match behaviour(&String::from_utf8_lossy(&name), amount(info, 4, "mem")) {
                    Some(ending) => self.report(&task, ending),
                    None => self.held.push(task),
                }
            }
            "KillTaskMessage" => {
                let id = bytes_field(body, 2)[0];
                if let Some(position) = self.held.iter().position(|task| task.id == id) {
                    let task = self.held.swap_remove(position);
                    self.report(&task, Ending(KILLED, None, String::new()));
                }
            }
            _ => {}
        }
    }

    fn report(&mut self, task: &Task, Ending(state, reason, message): Ending) {
        let (uuid, reason) = (uuid(), reason.map(|reason| number(10, reason)).unwrap_or_default());
        let (id, agent_id) = (bytes(1, &task.id), &task.agent_id);
        let status =
            [id, number(2, state), bytes(4, message), bytes(5, agent_id), number(9, 1), reason, bytes(11, uuid)];
        let update = [
            bytes(1, &task.framework_id),
            bytes(3, agent_id),
            bytes(4, status.concat()),
            double(5, 0.0),
            bytes(6, uuid),
        ];
        let message = [bytes(1, update.concat()), bytes(2, self.pid(task.agent))].concat();
        let (_, updates) = self.unacknowledged.entry(task.id.clone()).or_insert((task.agent, VecDeque::new()));
        updates.push_back(message);
        if updates.len() == 1 {
            self.send_oldest(&task.id);
        }
        // The master remembers a task's executor until the agent says that it has exited.
        if state != RUNNING {
            let exit = [bytes(1, agent_id), bytes(2, &task.framework_id), bytes(3, &task.id), number(4, 0)];
            self.send(task.agent, "master", "ExitedExecutorMessage", &exit.concat());
        }
    }

    fn send_oldest(&mut self, task_id: &[u8]) {
        let (agent, updates) = &self.unacknowledged[task_id];
        match updates.front().cloned() {
            Some(update) => self.send(*agent, "master", "StatusUpdateMessage", &update),
            None => drop(self.unacknowledged.remove(task_id)),
        }
    }
}

pub fn uuid() -> [u8; 16] {
    let mut uuid = fastrand::u128(..).to_le_bytes();
    (uuid[6], uuid[8]) = (uuid[6] & 0x0f | 0x40, uuid[8] & 0x3f | 0x80);
    uuid
}
