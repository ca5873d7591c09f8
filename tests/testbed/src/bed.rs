//! The usual cluster: an API server with the CRD, one master, and any number of agents.

use std::process::Command;
use std::sync::LazyLock;

use crate::{Agent, Controller, Kube, Master, Workdir, built, run};

pub struct Testbed {
    pub agents: Vec<Agent>,
    pub master: Master,
    /// After the daemons, so that the folder is removed once they have ended.
    pub dir: Workdir,
    /// After the folder, which ends every program of the test, so that none writes to the next test's API server.
    pub kube: Kube,
}

impl Testbed {
    /// One agent for each list of resources, such as `cpus:8;mem:16384;gpus:4`.
    pub fn start(agents: &[&str]) -> Self {
        Self::start_in(Workdir::default(), &[], agents)
    }

    pub fn start_in(dir: Workdir, master_flags: &[(&str, &str)], agents: &[&str]) -> Self {
        let kube = Kube::lease(&dir);
        Self::start_mesos(dir, kube, master_flags, agents)
    }

    /// For a test that needs other flags of kube-apiserver, and for a benchmark, which needs a server that is new.
    pub fn start_with_own_api_server(api_server_flags: &[&str], agents: &[&str]) -> Self {
        let dir = Workdir::default();
        let kube = Kube::start(&dir, api_server_flags);
        kube.install_crd(Self::crd());
        Self::start_mesos(dir, kube, &[], agents)
    }

    fn start_mesos(dir: Workdir, kube: Kube, master_flags: &[(&str, &str)], agents: &[&str]) -> Self {
        let master = Master::start(&dir, master_flags);
        let agents: Vec<_> =
            agents.iter().map(|resources| Agent::start(&dir, &master.address(), resources, &[])).collect();
        if !agents.is_empty() {
            master.await_agents(agents.len());
        }
        Self { agents, master, dir, kube }
    }

    /// The CRDs that the program under test prints.
    pub fn crd() -> &'static str {
        static CRD: LazyLock<String> = LazyLock::new(|| run(Command::new(built("gpujob")).arg("crd"), "").unwrap());
        &CRD
    }

    pub fn add_agent(&mut self, resources: &str) {
        self.add_agent_with(resources, &[]);
    }

    pub fn add_agent_with(&mut self, resources: &str, flags: &[(&str, &str)]) {
        self.agents.push(Agent::start(&self.dir, &self.master.address(), resources, flags));
        self.master.await_agents(self.agents.len());
    }

    pub fn add_isolating_agent(&mut self, resources: &str, flags: &[(&str, &str)]) {
        self.agents.push(Agent::start_isolating(&self.dir, &self.master.address(), resources, flags));
        self.master.await_agents(self.agents.len());
    }

    pub fn controller(&self, flags: &[&str]) -> Controller {
        self.controller_for(&self.master.address(), flags)
    }

    pub fn controller_for(&self, master: &str, flags: &[&str]) -> Controller {
        Controller::start(&self.dir, &self.kube.kubeconfig, master, flags)
    }
}
