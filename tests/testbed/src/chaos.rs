//! Runs many jobs while killing and cutting off every part of the cluster, then checks what ran.

mod ledger;
mod outage;

use std::collections::BTreeMap;
use std::process::Command;
use std::thread::sleep;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use self::ledger::{Ledger, Run};
use crate::proxy::Proxy;
use crate::{Agent, Controller, Kube, Master, Testbed, Workdir, ZooKeeper, eventually, free_port, within};

/// Each step of a job, with the steps that it needs.
type Shape = &'static [(&'static str, &'static [&'static str])];
const LINE: Shape = &[("first", &[]), ("second", &["first"]), ("third", &["second"])];
const DIAMOND: Shape = &[("first", &[]), ("left", &["first"]), ("right", &["first"]), ("last", &["left", "right"])];
const REPLICAS: usize = 2;
const FAULTS_BETWEEN_EDITS: usize = 5;
const LOST_WITH_AGENT: [&str; 3] = ["AgentLost", "ExecutorLost", "OutcomeUnknown"];

/// Runs jobs and a service under random faults, and fails if any step's work is lost or repeated
#[derive(clap::Parser)]
pub struct Settings {
    #[arg(long, default_value_t = 200)]
    pub jobs: usize,
    #[arg(long, default_value_t = 56)]
    pub faults: usize,
    /// How often an agent stays down for two minutes, besides those faults
    #[arg(long, default_value_t = 2)]
    pub outages: usize,
    /// Decides the order of the faults and their victims
    #[arg(long, default_value_t = fastrand::u64(..1_000_000), hide_default_value = true)]
    pub seed: u64,
}

#[derive(Clone, Copy, Debug)]
enum Fault {
    KillLeader,
    KillMaster,
    KillAgent,
    PowerOffAgent,
    KillApiServer,
    CutApiServer,
    CutMesos,
}

struct Cluster {
    controllers: Vec<Controller>,
    kube_proxy: Proxy,
    mesos_proxies: Vec<Proxy>,
    agents: Vec<Agent>,
    /// The position of the agent that is to stay down.
    absent_agent: Option<usize>,
    masters: Vec<Master>,
    kube: Kube,
    _zookeeper: ZooKeeper,
    dir: Workdir,
}

impl Cluster {
    fn start() -> Self {
        let dir = Workdir::default();
        let (kube, zookeeper) = (Kube::start(&dir, &[]), ZooKeeper::start(&dir));
        let masters: Vec<_> = (0..2).map(|_| Master::start(&dir, &[("MESOS_ZK", &zookeeper.url)])).collect();
        // The agents share this machine's ports.
        let resources = || {
            let ports: Vec<_> = (0..=REPLICAS).map(|_| format!("{0}-{0}", free_port())).collect();
            format!("cpus:8;mem:16384;disk:1000;gpus:4;ports:[{}]", ports.join(","))
        };
        let agents = (0..3).map(|_| Agent::start(&dir, &zookeeper.url, &resources(), &[])).collect();
        kube.install_crd(Testbed::crd());
        let kube_proxy = Proxy::tcp(kube.port);
        // A redirect would lead past the proxies, so each refuses to subscribe while its master does not lead.
        let proxy = |master: &Master| {
            let port = master.port;
            Proxy::http(port, move |request| {
                (request.is(crate::proxy::SUBSCRIBE) && !Master::leads_at(port)).then(|| "503 Not Leading".into())
            })
        };
        let mesos_proxies: Vec<_> = masters.iter().map(proxy).collect();
        let addresses = mesos_proxies.iter().map(Proxy::address).collect::<Vec<_>>().join(",");
        let kubeconfig = kube.kubeconfig_for(kube_proxy.port, None);
        let controllers = (0..2).map(|_| Controller::start(&dir, &kubeconfig, &addresses, &[])).collect();
        Self {
            controllers,
            kube_proxy,
            mesos_proxies,
            agents,
            absent_agent: None,
            masters,
            kube,
            _zookeeper: zookeeper,
            dir,
        }
    }

    fn leading_master(&mut self) -> usize {
        eventually("a leading master", || {
            self.restart_the_dead();
            self.masters.iter().position(Master::leads).ok_or("none")
        })
    }

    /// As a service manager would. A master exits by itself when it loses its ZooKeeper session.
    fn restart_the_dead(&mut self) {
        self.masters.iter_mut().for_each(|master| master.daemon.start());
        for (position, agent) in self.agents.iter_mut().enumerate() {
            if self.absent_agent != Some(position) {
                agent.daemon.start();
            }
        }
        self.kube.apiserver().start();
    }

    fn submit(&self, jobs: &[Value]) {
        let manifests = Vec::from_iter(jobs.iter().map(Value::to_string)).join("\n");
        eventually("jobs to be accepted", || self.kube.try_kubectl(&["apply", "--server-side", "-f", "-"], &manifests));
    }

    /// The service's replicas answer with the number of their edition.
    fn apply_service(&mut self, replicas: usize, edition: usize) {
        let template = json!({
            "script": format!("echo {edition} >index.html; exec busybox httpd -f -p 127.0.0.1:$GPUJOB_PORT_HTTP"),
            "ports": ["http"],
            "readiness": {"tcp": {"port": "http"}, "periodSeconds": 1},
            "resources": {"gpu": 1},
        });
        let spec = json!({"replicas": replicas, "minReadySeconds": 1, "stopDelaySeconds": 1, "template": template});
        let service =
            json!({"apiVersion": "gpujob.dev/v1", "kind": "GpuService", "metadata": {"name": "web"}, "spec": spec});
        let jobs = eventually("the service to be accepted", || {
            self.restart_the_dead();
            self.kube.try_kubectl(&["apply", "--server-side", "-f", "-"], &service.to_string())?;
            self.kube.jobs()
        });
        let existing: Vec<_> = jobs.iter().filter(|job| is_replica(job)).collect();
        assert!(existing.len() <= REPLICAS, "the service has too many replicas: {existing:#?}");
    }

    fn await_service(&mut self, edition: usize) {
        within(Duration::from_secs(600), "the service to answer with its last edition", || {
            self.restart_the_dead();
            let status = self.kube.read("/apis/gpujob.dev/v1/namespaces/default/gpuservices/web")?["status"].clone();
            let answers = status["endpoints"].as_array().into_iter().flatten().map(|endpoint| {
                let url = format!("http://{}/", endpoint["addresses"]["http"].as_str().unwrap());
                crate::run(Command::new("curl").args(["-sf", "--noproxy", "*", "--max-time", "5", &url]), "")
            });
            let is_served = answers.eq(vec![Ok(format!("{edition}\n")); REPLICAS]);
            if is_served { Ok(()) } else { Err(status.to_string()) }
        });
    }

    fn suffer(&mut self, fault: Fault, random: &mut fastrand::Rng) {
        let (agent, outage) = (random.usize(..self.agents.len()), Duration::from_millis(random.u64(100..4000)));
        let mut killed = None;
        match fault {
            Fault::KillLeader => {
                let leader =
                    eventually("a leader", || self.controllers.iter_mut().position(Controller::leads).ok_or("none"));
                self.controllers[leader].daemon.kill();
                killed = Some(leader);
            }
            Fault::KillMaster => {
                let leader = self.leading_master();
                self.masters[leader].daemon.kill();
            }
            Fault::KillAgent => self.agents[agent].daemon.kill(),
            Fault::PowerOffAgent => self.agents[agent].power_off(),
            Fault::KillApiServer => self.kube.apiserver().kill(),
            Fault::CutApiServer => self.kube_proxy.cut(),
            Fault::CutMesos => self.mesos_proxies.iter().for_each(Proxy::cut),
        }
        sleep(outage);
        self.mesos_proxies.iter().chain([&self.kube_proxy]).for_each(Proxy::mend);
        self.restart_the_dead();
        killed.inspect(|leader| self.controllers[*leader].daemon.start());
        assert!(
            self.controllers.iter_mut().all(|controller| controller.daemon.is_running()),
            "a controller died by itself"
        );
    }
}

pub fn run(settings: &Settings) {
    use Fault::*;
    println!(
        "chaos: {} jobs, {} faults, {} outages, seed {}",
        settings.jobs, settings.faults, settings.outages, settings.seed
    );
    let (mut random, mut cluster, start) = (fastrand::Rng::with_seed(settings.seed), Cluster::start(), Instant::now());
    let ledger = Ledger::new(&cluster.dir);
    let (mut outages, mut finished_in_outages) = (0, 0);
    let (mut deck, mut submitted, mut edition) = (Vec::new(), 0, 0);
    for number in 1..=settings.faults.max(1) {
        // Jobs arrive throughout, and each fault waits for work to be under way, so that all of them hit some.
        let due = settings.jobs * number / settings.faults.max(1);
        let job = |index| manifest(&format!("job-{index}"), index, "true", &ledger, &mut random);
        let batch = Vec::from_iter((submitted..due).map(job));
        if !batch.is_empty() {
            let before = ledger.starts().len();
            cluster.submit(&batch);
            crate::until("a step to start", || {
                cluster.restart_the_dead();
                ledger.starts().len() > before
            });
        }
        submitted = due;
        edition = number / FAULTS_BETWEEN_EDITS;
        cluster.apply_service(REPLICAS, edition);
        while outages < settings.outages * number / settings.faults.max(1) {
            outages += 1;
            println!("{:4}s  outage {outages}: an agent stays down for two minutes", start.elapsed().as_secs());
            finished_in_outages += outage::suffer(&mut cluster, outages, &ledger, &mut random);
        }
        sleep(Duration::from_millis(random.u64(0..2000)));
        if deck.is_empty() {
            deck = vec![KillLeader, KillMaster, KillAgent, PowerOffAgent, KillApiServer, CutApiServer, CutMesos];
            random.shuffle(&mut deck);
        }
        if let Some(fault) = deck.pop().filter(|_| settings.faults > 0) {
            println!("{:4}s  fault {number}: {fault:?}", start.elapsed().as_secs());
            cluster.suffer(fault, &mut random);
        }
    }
    let jobs = within(Duration::from_secs(600), "every job to end", || {
        cluster.restart_the_dead();
        let mut jobs = cluster.kube.jobs()?;
        jobs.retain(|job| !is_replica(job));
        let open = jobs.iter().find(|job| !job["status"]["completionTime"].is_string());
        open.map(|job| job.to_string()).map_or(Ok(jobs), Err)
    });
    assert_eq!(jobs.len(), settings.jobs + settings.outages * outage::JOBS);
    let repeats = audit(&jobs, &ledger.starts());
    cluster.await_service(edition);
    cluster.apply_service(0, edition);
    let leader = cluster.leading_master();
    let master = &cluster.masters[leader];
    master.await_agents(cluster.agents.len());
    eventually("the master to hold nothing", || {
        Some(master.tasks()).filter(|left| !left.is_empty() || master.gpus_held() > 0.0).map_or(Ok(()), Err)
    });
    println!(
        "chaos: all {} jobs succeeded in {}s; {repeats} attempts ran again, each shown in status as lost with its agent; {finished_in_outages} steps finished in an outage, and none of them ran again; the service answers with its last of {edition} edits; no task or GPU is left",
        jobs.len(),
        start.elapsed().as_secs()
    );
}

fn is_replica(job: &Value) -> bool {
    job["metadata"]["labels"]["gpujob.dev/service"].is_string()
}

/// Every step runs the command `first`, and then sleeps. `index` decides the shape.
fn manifest(name: &str, index: usize, first: &str, ledger: &Ledger, random: &mut fastrand::Rng) -> Value {
    let mut steps = Vec::new();
    let is_branching = index.is_multiple_of(3);
    for (name, needs) in if is_branching { DIAMOND } else { LINE } {
        let seconds = random.f64() * 2.0;
        let script = ledger.script(&format!("{first}; sleep {seconds:.1}"));
        let mut step = json!({"name": name, "script": script, "resources": {"gpu": random.u8(0..=2)}});
        if is_branching {
            step["needs"] = json!(needs);
        }
        steps.push(step);
    }
    json!({"apiVersion": "gpujob.dev/v1", "kind": "GpuJob", "metadata": {"name": name}, "spec": {"steps": steps}})
}

/// Checks the steps' own record against status, and returns how many attempts were repeats.
fn audit(jobs: &[Value], starts: &[Run]) -> usize {
    let mut runs = BTreeMap::<&str, Vec<(&str, u64)>>::new();
    for run in starts {
        runs.entry(&run.job).or_default().push((&run.step, run.attempt));
    }
    let mut repeats = 0;
    for job in jobs {
        let (status, runs) = (&job["status"], &runs[job["metadata"]["name"].as_str().unwrap()]);
        assert_eq!(status["phase"], "Succeeded", "{job:#}");
        let shape = if job["spec"]["steps"][0]["needs"].is_array() { DIAMOND } else { LINE };
        for (position, (step, needs)) in shape.iter().enumerate() {
            let attempts: Vec<u64> = runs.iter().filter(|(own, _)| own == step).map(|(_, attempt)| *attempt).collect();
            let (last, earlier) = attempts.split_last().unwrap_or_else(|| panic!("{step} never ran: {job:#}"));
            assert_eq!(status["steps"][position]["attempts"], *last, "{runs:?} in {job:#}");
            assert!(attempts.is_sorted_by(|one, next| one < next), "{step} ran twice: {runs:?} in {job:#}");
            let mut since_its_start = runs.iter().skip_while(|(own, _)| own != step);
            assert!(since_its_start.all(|(own, _)| !needs.contains(own)), "out of order: {runs:?} in {job:#}");
            for attempt in earlier {
                let mut past = status["pastAttempts"].as_array().into_iter().flatten();
                let lost = past.any(|task| {
                    task["step"] == *step
                        && task["attempt"] == *attempt
                        && LOST_WITH_AGENT.iter().any(|reason| task["reason"] == *reason)
                });
                assert!(lost, "{step} ran again without having been lost: {job:#}");
                repeats += 1;
            }
        }
    }
    repeats
}
