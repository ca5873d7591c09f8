//! The usual cluster: an API server with the CRD, one master, and any number of agents.

use std::process::Command;

use crate::{Agent, Controller, Kube, Master, Workdir, built, run};

pub struct Testbed {
    pub agents: Vec<Agent>,
    pub master: Master,
    pub kube: Kube,
    /// Last, so that it is removed after the daemons have ended.
    pub dir: Workdir,
}

impl Testbed {
    /// One agent for each list of resources, such as `cpus:8;mem:16384;gpus:4`.
    pub fn start(agents: &[&str]) -> Self {
        Self::start_in(Workdir::default(), &[], agents)
    }

    pub fn start_in(dir: Workdir, master_flags: &[(&str, &str)], agents: &[&str]) -> Self {
        let (kube, master) = (Kube::start(&dir), Master::start(&dir, master_flags));
        let agents: Vec<_> =
            agents.iter().map(|resources| Agent::start(&dir, &master.address(), resources, &[])).collect();
        kube.await_ready();
        kube.install_crd(&Self::crd());
        if !agents.is_empty() {
            master.await_agents(agents.len());
        }
        Self { agents, master, kube, dir }
    }

    pub fn crd() -> String {
        run(Command::new(built("gpujob")).arg("crd"), "").unwrap()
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
