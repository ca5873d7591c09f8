//! Two textbook schedulers with no overheads. Both put a job on the agents that it fits most tightly.

use std::collections::{BTreeMap, VecDeque};

use crate::job_logs::log::{Job, Machine};

#[derive(Clone, Copy, PartialEq)]
pub enum Baseline {
    FirstInFirstOut,
    /// A later job may start if, going by the time limits, it does not delay the first in the queue.
    Easy,
}

struct Running {
    agents: Vec<usize>,
    gpus_per_node: u64,
    /// `None` without a time limit.
    latest_end: Option<u64>,
}

struct Simulation<'a> {
    jobs: &'a [Job],
    machine: Machine,
    now: u64,
    free_gpus: Vec<u64>,
    /// By the time at which they end, and then by their numbers.
    running: BTreeMap<(u64, usize), Running>,
    queue: VecDeque<usize>,
    waits: Vec<u64>,
}

/// Returns how long each job waited. Every job must fit the machine.
pub fn waits(baseline: Baseline, jobs: &[Job], machine: Machine) -> Vec<u64> {
    let mut simulation = Simulation {
        jobs,
        machine,
        now: 0,
        free_gpus: vec![machine.gpus_per_agent; machine.agents],
        running: BTreeMap::new(),
        queue: VecDeque::new(),
        waits: vec![0; jobs.len()],
    };
    let mut arrivals = (0..jobs.len()).peekable();
    loop {
        let next_arrival = arrivals.peek().map(|number| jobs[*number].submitted);
        let next_end = simulation.running.keys().next().map(|(end, _)| *end);
        let Some(now) = next_arrival.into_iter().chain(next_end).min() else { return simulation.waits };
        simulation.now = now;
        while let Some(number) = arrivals.next_if(|number| jobs[*number].submitted <= now) {
            simulation.queue.push_back(number);
        }
        simulation.end_jobs();
        simulation.start_in_order();
        if baseline == Baseline::Easy {
            simulation.backfill();
        }
    }
}

impl Simulation<'_> {
    fn end_jobs(&mut self) {
        for (_, ended) in self.running.extract_if(..=(self.now, usize::MAX), |_, _| true) {
            for agent in ended.agents {
                self.free_gpus[agent] += ended.gpus_per_node;
            }
        }
    }

    fn start_in_order(&mut self) {
        while let Some(&first) = self.queue.front()
            && let Some(agents) = self.tightest_fit(first, &self.free_gpus)
        {
            self.queue.pop_front();
            self.start(first, agents);
        }
    }

    fn backfill(&mut self) {
        let Some(&first) = self.queue.front() else { return };
        let Some((shadow_time, mut free_then)) = self.latest_start(first) else { return };
        let mut place = 1;
        while let Some(&number) = self.queue.get(place) {
            place += 1;
            let Some(agents) = self.tightest_fit(number, &self.free_gpus) else { continue };
            let job = &self.jobs[number];
            if job.time_limit.is_none_or(|limit| self.now + limit > shadow_time) {
                let mut left_then = free_then.clone();
                for &agent in &agents {
                    left_then[agent] -= self.machine.gpus_per_node(job);
                }
                if self.tightest_fit(first, &left_then).is_none() {
                    continue;
                }
                free_then = left_then;
            }
            place -= 1;
            self.queue.remove(place);
            self.start(number, agents);
        }
    }

    /// When the job can start if all that runs uses its whole time limit, and what is free then.
    fn latest_start(&self, number: usize) -> Option<(u64, Vec<u64>)> {
        let mut by_end = BTreeMap::<u64, Vec<&Running>>::new();
        for running in self.running.values() {
            if let Some(end) = running.latest_end {
                by_end.entry(end).or_default().push(running);
            }
        }
        let mut free = self.free_gpus.clone();
        for (end, ended) in by_end {
            for running in ended {
                for &agent in &running.agents {
                    free[agent] += running.gpus_per_node;
                }
            }
            if self.tightest_fit(number, &free).is_some() {
                return Some((end, free));
            }
        }
        None
    }

    fn tightest_fit(&self, number: usize, free: &[u64]) -> Option<Vec<usize>> {
        let job = &self.jobs[number];
        let nodes = self.machine.nodes_for(job);
        let mut agents: Vec<usize> =
            (0..free.len()).filter(|agent| free[*agent] >= self.machine.gpus_per_node(job)).collect();
        if agents.len() < nodes {
            return None;
        }
        agents.sort_by_key(|agent| free[*agent]);
        agents.truncate(nodes);
        Some(agents)
    }

    fn start(&mut self, number: usize, agents: Vec<usize>) {
        let job = &self.jobs[number];
        let gpus_per_node = self.machine.gpus_per_node(job);
        for &agent in &agents {
            self.free_gpus[agent] -= gpus_per_node;
        }
        self.waits[number] = self.now - job.submitted;
        let latest_end = job.time_limit.map(|limit| self.now + limit);
        self.running.insert((self.now + job.run_time, number), Running { agents, gpus_per_node, latest_end });
    }
}
