//! What the API server and the master can do with no controller in the way.

use std::time::{Duration, Instant};

use futures::StreamExt;
use futures::stream::{iter, poll_fn};
use serde_json::json;
use testbed::Testbed;
use testbed::protobuf::{amount, bytes, bytes_field, double, number, number_field, scalar};
use testbed::proxy::{ACCEPT, ACKNOWLEDGE, SUBSCRIBE};
use tokio::time::sleep;

use crate::api::{Api, GPU_JOBS, IN_FLIGHT};
use crate::{AGENTS, ARRAY_RUNS, INDEXES, JOBS, median, ours};

const GPU_RESOURCES: u64 = 3;
const LAUNCH: u64 = 1;

pub struct Limits {
    pub creates_per_second: f64,
    pub status_writes_per_second: f64,
    pub bare_tasks_per_second: f64,
}

async fn rate(count: usize, work: impl Future<Output = ()>) -> f64 {
    let start = Instant::now();
    work.await;
    count as f64 / start.elapsed().as_secs_f64()
}

pub async fn measure() -> Limits {
    let bed = Testbed::start_with_own_api_server(&[], &[]);
    let (api, _fleet, jobs) = (Api::new(&bed.kube).await, ours::fleet(&bed.master, AGENTS), ours::many(JOBS));
    // The first creation after a CRD's installation is held up for seconds.
    api.create(GPU_JOBS, &ours::job("first", [ours::step("main")])).await;
    let steps = json!([{"name": "main", "phase": "Running", "tasks": [{"id": "task", "host": "agent"}]}]);
    let status = json!({"status": {"phase": "Running", "message": "main is running", "steps": steps}});
    let write_status = async |index| api.patch(GPU_JOBS, &format!("job-{index}"), &status).await;
    api.settle().await;
    let mut bare_runs = Vec::new();
    for _ in 0..ARRAY_RUNS {
        bare_runs.push(bare_scheduler(&bed.master.address()).await);
        // The connection closes only while this thread is free, and only then does the master remove the framework.
        while !bed.master.frameworks().is_empty() {
            sleep(Duration::from_millis(100)).await;
        }
    }
    Limits {
        bare_tasks_per_second: INDEXES as f64 / median(bare_runs).as_secs_f64(),
        creates_per_second: rate(JOBS, iter(&jobs).for_each_concurrent(IN_FLIGHT, |job| api.create(GPU_JOBS, job)))
            .await,
        status_writes_per_second: rate(JOBS, iter(0..JOBS).for_each_concurrent(IN_FLIGHT, &write_status)).await,
    }
}

/// Fills every offer and acknowledges every update, on several connections, and stores nothing. Returns the time until the
/// last result arrived.
async fn bare_scheduler(master: &str) -> Duration {
    let start = Instant::now();
    let client = reqwest::Client::builder().no_proxy().build().unwrap();
    let post = |call: Vec<u8>| {
        let request = client.post(format!("http://{master}/api/v1/scheduler")).body(call);
        request.header("Content-Type", "application/x-protobuf").header("Accept", "application/x-protobuf")
    };
    let framework = [bytes(1, "nobody"), bytes(2, "bare"), number(5, 1), bytes(10, number(1, GPU_RESOURCES))].concat();
    let mut stream = post([number(2, SUBSCRIBE), bytes(3, bytes(1, framework))].concat()).send().await.unwrap();
    let stream_id = stream.headers()["Mesos-Stream-Id"].clone();
    let (calls, mut queued) = tokio::sync::mpsc::unbounded_channel();
    let sending = poll_fn(|context| queued.poll_recv(context)).for_each_concurrent(IN_FLIGHT, async |call| {
        post(call).header("Mesos-Stream-Id", &stream_id).send().await.unwrap().error_for_status().unwrap();
    });
    let deciding = async {
        let (mut scheduler, mut buffer) = (Bare::default(), Vec::new());
        while scheduler.finished < INDEXES {
            buffer.extend(stream.chunk().await.unwrap().unwrap());
            while let Some(event) = take_record(&mut buffer) {
                scheduler.answer(&event).into_iter().for_each(|call| calls.send(call).unwrap());
            }
        }
        drop(calls);
        start.elapsed()
    };
    // An update that is left unacknowledged would hold up the next run's task of the same id.
    tokio::join!(sending, deciding).1
}

fn take_record(buffer: &mut Vec<u8>) -> Option<Vec<u8>> {
    let start = buffer.iter().position(|byte| *byte == b'\n')? + 1;
    let end = start + str::from_utf8(&buffer[..start - 1]).unwrap().parse::<usize>().unwrap();
    (buffer.len() >= end).then(|| buffer.drain(..end).skip(start).collect())
}

#[derive(Default)]
struct Bare {
    framework_id: Vec<u8>,
    launched: usize,
    finished: usize,
}

impl Bare {
    fn answer(&mut self, event: &[u8]) -> Vec<Vec<u8>> {
        let within = |field| bytes_field(event, field).into_iter().flat_map(|inner| bytes_field(inner, 1));
        within(2).for_each(|id| self.framework_id = id.into());
        let mut calls = Vec::new();
        for offer in within(3) {
            let count = (amount(offer, 5, "gpus") as usize).min(INDEXES - self.launched);
            let task = |index: usize| {
                let resources =
                    [("cpus", 1.0), ("mem", 1024.0), ("gpus", 1.0)].map(|(name, size)| bytes(4, scalar(name, size)));
                let (id, agent) = (bytes(2, bytes(1, index.to_string())), bytes(3, bytes_field(offer, 3)[0]));
                bytes(1, [bytes(1, "bare"), id, agent, resources.concat(), bytes(7, bytes(3, "true"))].concat())
            };
            let tasks: Vec<u8> = (self.launched..self.launched + count).flat_map(task).collect();
            let operation = bytes(2, [number(1, LAUNCH), bytes(2, tasks)].concat());
            let accept = [bytes(1, bytes_field(offer, 1)[0]), operation, bytes(3, double(1, 0.0))];
            calls.push([number(2, ACCEPT), bytes(4, accept.concat())]);
            self.launched += count;
        }
        for status in within(5) {
            self.finished += usize::from(number_field(status, 2) == Some(testbed::hollow::FINISHED));
            let acknowledgement = [(1, 5), (2, 1), (3, 11)].map(|(to, from)| bytes(to, bytes_field(status, from)[0]));
            calls.push([number(2, ACKNOWLEDGE), bytes(8, acknowledgement.concat())]);
        }
        calls.into_iter().map(|call| [bytes(1, &self.framework_id), call.concat()].concat()).collect()
    }
}
