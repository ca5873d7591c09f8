//! The named ports of an Aurora job, which its commands use as `{{thermos.ports[NAME]}}`.

use std::collections::BTreeMap;

use serde_json::Value;

use super::bindings;
use crate::shared::fields::Fields;
use crate::shared::names::Names;
use crate::shared::settings;
use gpujob_core::api::{FieldError, MAX_PORTS};
use gpujob_core::plan::variables;

const PRIMARY_PORT: &str = "{{primary_port}}";

#[derive(Default)]
pub struct Ports {
    /// The names in the manifest, with the primary port first.
    pub names: Vec<String>,
    /// What each of Aurora's names stands for.
    targets: BTreeMap<String, Target>,
}

#[derive(Clone)]
enum Target {
    Named(String),
    Fixed(u16),
}

fn name_in(placeholder: &str) -> Option<&str> {
    placeholder.strip_prefix("{{thermos.ports[")?.strip_suffix("]}}")
}

impl Ports {
    pub fn read(job: &mut Fields, cmdlines: &[&str]) -> Result<Self, FieldError> {
        let mut used = Vec::new();
        let mut aliases = BTreeMap::new();
        if job.has("announce") {
            let mut announce = job.object("announce")?;
            let primary = announce.text("primary_port")?.unwrap_or("http".into());
            for (alias, target) in announce.take::<BTreeMap<String, Value>>("portmap")?.unwrap_or_default() {
                let target = target.as_str().map_or(target.to_string(), |name| name.replace(PRIMARY_PORT, &primary));
                aliases.insert(alias, target);
            }
            job.note("announce", "nothing is written to ZooKeeper; status has each task's addresses");
            used.push(primary);
        }
        for cmdline in cmdlines {
            used.extend(bindings::find(cmdline).into_iter().filter_map(name_in).map(String::from));
        }
        used.extend(aliases.keys().cloned());

        let mut ports = Self::default();
        let mut labels = Names::default();
        for name in used {
            let mut last = &name;
            for _ in 0..MAX_PORTS {
                last = aliases.get(last).unwrap_or(last);
            }
            let target = match last.parse() {
                Ok(number) => Target::Fixed(number),
                Err(_) => Target::Named(labels.share(last)),
            };
            match &target {
                Target::Named(label) if !ports.names.contains(label) => ports.names.push(label.clone()),
                Target::Fixed(number) if !ports.targets.contains_key(&name) => {
                    job.note(
                        "announce",
                        format!("{name:?} is fixed at {number}, which is neither reserved nor published"),
                    );
                }
                _ => {}
            }
            settings::check_port_count(job, "task", ports.names.len())?;
            ports.targets.insert(name, target);
        }
        Ok(ports)
    }

    /// The manifest's name for a port that Aurora calls `name`. A port with a fixed number has none.
    pub fn label_of(&self, name: &str) -> Option<&String> {
        match self.targets.get(name)? {
            Target::Named(label) => Some(label),
            Target::Fixed(_) => None,
        }
    }

    /// Bash text that expands to the number of the port in `placeholder`.
    pub fn bash_value(&self, placeholder: &str) -> Option<String> {
        match self.targets.get(name_in(placeholder)?)? {
            Target::Named(label) => Some(format!("${}", variables::of_port(label))),
            Target::Fixed(number) => Some(number.to_string()),
        }
    }

    /// The manifest's names for the ports that `cmdline` uses.
    pub fn used_by(&self, cmdline: &str) -> Vec<String> {
        let used: Vec<_> =
            bindings::find(cmdline).into_iter().filter_map(|found| self.label_of(name_in(found)?)).collect();
        self.names.iter().filter(|name| used.contains(name)).cloned().collect()
    }
}
