//! `gpujob ui`.

use std::process::Command;

use crate::kube::loopback_client;
use crate::{Daemon, Testbed, built, eventually, free_port};

pub struct Dashboard {
    pub daemon: Daemon,
    /// As it was printed, with the token.
    pub address: String,
}

impl Testbed {
    pub fn dashboard(&self, kubeconfig: &str, flags: &[&str]) -> Dashboard {
        let port = free_port();
        let mut command = Command::new(built("gpujob"));
        command.args(["ui", "--port", &port.to_string()]).args(flags).env("KUBECONFIG", kubeconfig);
        let daemon = self.dir.daemon(&format!("ui-{port}"), command);
        let address = eventually("the dashboard's address", || {
            let log = daemon.log();
            log.split_once('\n').map(|(line, _)| line.to_owned()).filter(|line| line.starts_with("http")).ok_or(log)
        });
        Dashboard { daemon, address }
    }
}

impl Dashboard {
    pub fn url(&self, path: &str) -> String {
        format!("{}{path}", self.address.split_once("/?").unwrap().0)
    }

    pub fn token(&self) -> &str {
        self.address.split(['=', '&']).nth(1).unwrap()
    }

    /// The body of a successful answer.
    pub fn get(&self, path: &str) -> Result<String, String> {
        let request = loopback_client().get(self.url(path)).header("Authorization", format!("Bearer {}", self.token()));
        let mut response = request.call().map_err(|error| error.to_string())?;
        let body = response.body_mut().read_to_string().unwrap();
        if response.status().is_success() { Ok(body) } else { Err(body) }
    }
}
