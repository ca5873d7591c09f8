//! Holds the stand-in executor and fetcher to what Mesos's own reported for the same tasks.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;

use serde_json::{Value, json};
use testbed::recordio::{events, post};
use testbed::{Agent, Master, Workdir, eventually, free_port, until};

struct Probe {
    url: String,
    stream_id: String,
    framework_id: Value,
    events: Box<dyn Iterator<Item = Value>>,
    offer: Option<Value>,
}

impl Probe {
    fn subscribe(master: &Master, user: &str) -> Self {
        let capabilities =
            ["GPU_RESOURCES", "MULTI_ROLE", "PARTITION_AWARE", "TASK_KILLING_STATE"].map(|kind| json!({"type": kind}));
        let info = json!({"user": user, "name": "probe", "roles": ["probe"], "checkpoint": true, "capabilities": capabilities});
        let url = format!("http://{}/api/v1/scheduler", master.address());
        let response = post(&url, None, &json!({"type": "SUBSCRIBE", "subscribe": {"framework_info": info}})).unwrap();
        let stream_id = response.headers()["Mesos-Stream-Id"].to_str().unwrap().into();
        let mut events = Box::new(events(response.into_body()));
        Self {
            url,
            stream_id,
            framework_id: events.next().unwrap()["subscribed"]["framework_id"].clone(),
            events,
            offer: None,
        }
    }

    fn call(&self, kind: &str, body: Value) {
        post(
            &self.url,
            Some(&self.stream_id),
            &json!({"type": kind, "framework_id": self.framework_id, kind.to_lowercase(): body}),
        )
        .unwrap();
    }

    /// Waits for an offer of the whole agent, since one message quotes it.
    fn whole_offer(&mut self) -> Value {
        loop {
            let Some(offer) =
                self.offer.take().or_else(|| self.events.next().unwrap().pointer("/offers/offers/0").cloned())
            else {
                continue;
            };
            if offer["resources"]
                .as_array()
                .unwrap()
                .iter()
                .any(|resource| resource["name"] == "cpus" && resource["scalar"]["value"] == 16.0)
            {
                return offer;
            }
            self.call("DECLINE", json!({"offer_ids": [offer["id"]], "filters": {"refuse_seconds": 0}}));
        }
    }

    fn run(&mut self, name: &str, case: &Value) -> Vec<Value> {
        let offer = self.whole_offer();
        let scalar = |name, value| json!({"name": name, "type": "SCALAR", "scalar": {"value": value}});
        let mut task = json!({"name": name, "task_id": {"value": name}, "agent_id": offer["agent_id"], "resources": [scalar("cpus", 1), scalar("mem", 64)]});
        task.as_object_mut().unwrap().extend(case["task"].as_object().unwrap().clone());
        let launch = json!({"type": "LAUNCH", "launch": {"task_infos": [task]}});
        self.call(
            "ACCEPT",
            json!({"offer_ids": [offer["id"]], "operations": [launch], "filters": {"refuse_seconds": 0}}),
        );
        let mut updates = Vec::new();
        loop {
            let event = self.events.next().unwrap();
            if let Some(offer) = event.pointer("/offers/offers/0") {
                self.call("DECLINE", json!({"offer_ids": [offer["id"]], "filters": {"refuse_seconds": 0}}));
            }
            let Some(status) = event.pointer("/update/status") else { continue };
            if status["uuid"].is_string() {
                self.call(
                    "ACKNOWLEDGE",
                    json!({"agent_id": status["agent_id"], "task_id": status["task_id"], "uuid": status["uuid"]}),
                );
            }
            updates.push(status.clone());
            match status["state"].as_str().unwrap() {
                "TASK_RUNNING" if case["kill_after_running"] == true => {
                    await_readiness_for_signal(name);
                    self.call("KILL", json!({"task_id": status["task_id"]}));
                }
                "TASK_RUNNING" if case["kill_after_updates"] == updates.len() => {
                    self.call("KILL", json!({"task_id": status["task_id"]}));
                }
                "TASK_STARTING" | "TASK_RUNNING" | "TASK_KILLING" => {}
                _ => return updates,
            }
        }
    }
}

/// RUNNING comes before the command has set up its handlers. Each command to be killed then sleeps, or ignores SIGTERM.
fn await_readiness_for_signal(task: &str) {
    let is_ready = |process: std::path::PathBuf| {
        let read = |name| std::fs::read_to_string(process.join(name)).unwrap_or_default();
        let ignored =
            read("status").lines().find_map(|line| u64::from_str_radix(line.strip_prefix("SigIgn:\t")?, 16).ok());
        read("environ").contains(&format!("MESOS_EXECUTOR_ID={task}\0"))
            && (read("comm") == "sleep\n" || ignored.unwrap_or(0) & 1 << 14 != 0)
    };
    until("the command to be under way", || {
        std::fs::read_dir("/proc").unwrap().flatten().any(|entry| is_ready(entry.path()))
    });
}

/// `<sandbox>` and `<container>` stand for any text, and Mesos lists resources in no fixed order.
fn same_message(stock: &str, seen: &str) -> bool {
    let words = |text: &str| {
        let mut words: Vec<String> = text.replace(" (core dumped)", "").split([' ', ';']).map(Into::into).collect();
        words.sort();
        words
    };
    match stock.split_once('<').zip(stock.split_once('>')) {
        Some(((before, _), (_, after))) => seen.starts_with(before) && seen.ends_with(after),
        None => words(stock) == words(seen),
    }
}

#[test]
fn the_stand_ins_report_what_the_stock_programs_did() {
    let dir = Workdir::default();
    let master = Master::start(&dir, &[("MESOS_ALLOCATION_INTERVAL", "100ms")]);
    let agent =
        Agent::start(&dir, &master.address(), "cpus:16;mem:65536;disk:10000;gpus:4", &[("MESOS_SWITCH_USER", "true")]);
    master.await_agents(1);
    let user = nix::unistd::User::from_uid(nix::unistd::geteuid()).unwrap().unwrap();
    let mut probe = Probe::subscribe(&master, &user.name);
    let cases: BTreeMap<String, Value> = serde_json::from_str(include_str!("stock-updates.json")).unwrap();
    assert_eq!(cases.len(), 17);
    for (name, case) in &cases {
        let (seen, stock) = (probe.run(name, case), case["updates"].as_array().unwrap());
        assert_eq!(seen.len(), stock.len(), "{name}: {seen:#?}");
        for (seen, stock) in seen.iter().zip(stock) {
            let fields = |update: &Value| ["state", "source", "reason"].map(|field| update[field].clone());
            assert_eq!(
                (fields(seen), json!(seen["uuid"].is_string())),
                (fields(stock), stock["uuid"].clone()),
                "{name}"
            );
            let message = |update: &Value| update["message"].as_str().unwrap_or_default().to_owned();
            assert!(same_message(&message(stock), &message(seen)), "{name}: {seen:#}");
        }
    }

    let stock: BTreeMap<String, BTreeSet<String>> = serde_json::from_str(include_str!("stock-stderr.json")).unwrap();
    for (task, stock) in &stock {
        eventually("the executor's last words", || {
            let seen = stderr_lines(&agent, task);
            if seen == *stock { Ok(()) } else { Err(format!("{task}: {:#}", json!(seen))) }
        });
    }
}

/// Answers `/N` with the status N. A redirect leads to `/204`.
fn serve_statuses() -> u16 {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let head: Vec<String> =
                BufReader::new(&stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
            let status = head.first().and_then(|line| line.split([' ', '/']).nth(2)).unwrap_or_default();
            write!(stream, "HTTP/1.1 {status} X\r\nLocation: /204\r\nContent-Length: 0\r\nConnection: close\r\n\r\n")
                .ok();
        }
    });
    port
}

#[test]
fn the_stand_in_reports_checks_as_the_stock_executor_did() {
    let dir = Workdir::default();
    let master = Master::start(&dir, &[("MESOS_ALLOCATION_INTERVAL", "100ms")]);
    let _agent = Agent::start(&dir, &master.address(), "cpus:16;mem:65536", &[]);
    master.await_agents(1);
    let mut probe = Probe::subscribe(&master, "nobody");
    let text = include_str!("stock-checks.json")
        .replace("\"OPEN_PORT\"", &serve_statuses().to_string())
        .replace("\"CLOSED_PORT\"", &free_port().to_string());
    let cases: BTreeMap<String, Value> = serde_json::from_str(&text).unwrap();
    assert_eq!(cases.len(), 11);
    let mut differences = BTreeMap::new();
    for (name, case) in &cases {
        let mut seen = probe.run(name, case);
        for update in &mut seen {
            let is_compared = |field: &String| ["state", "reason", "healthy", "check_status"].contains(&field.as_str());
            update.as_object_mut().unwrap().retain(|field, _| is_compared(field));
        }
        if json!(seen) != case["updates"] {
            differences.insert(name, seen);
        }
    }
    assert!(differences.is_empty(), "other updates were seen: {}", json!(differences));
}

/// The lines of a task's stderr, with what differs from run to run replaced.
fn stderr_lines(agent: &Agent, task: &str) -> BTreeSet<String> {
    let script = format!(
        "sed -E -e '/no version information available|Failed to synchronize/d' -e 's/^([IWE])[0-9]{{4}} [0-9:.]{{15}} +[0-9]+ /\\1 /' \
         -e 's/Fetcher Info: .*/Fetcher Info/' -e 's,/[^ ]*/runs/[-0-9a-f]*,SANDBOX,g' -e 's/[0-9]{{2,}}/N/g' \
         -e 's/^[ \\\\|]*-[-+]+ [N0-9] /PROCESS /' -e 's/ +$//' \
         work/slaves/*/frameworks/*/executors/{task}/runs/latest/stderr"
    );
    let text = testbed::run(std::process::Command::new("sh").args(["-c", &script]).current_dir(&agent.folder), "");
    text.unwrap().lines().map(String::from).collect()
}
