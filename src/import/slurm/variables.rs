//! The variables that are known when a script is imported. `runtime/batch.sh` adds those that are known only later.

use std::collections::BTreeMap;

use gpujob_core::api::EnvVar;

#[derive(Default)]
pub struct Variables(BTreeMap<String, String>);

impl Variables {
    pub fn set(&mut self, name: &str, value: impl ToString) {
        self.0.insert(name.into(), value.to_string());
    }

    pub fn set_if_given(&mut self, name: &str, value: Option<impl ToString>) {
        if let Some(value) = value {
            self.set(name, value);
        }
    }

    pub fn has(&self, name: &str) -> bool {
        self.0.contains_key(name)
    }

    pub fn into_env(self) -> Vec<EnvVar> {
        self.0.into_iter().map(|(name, value)| EnvVar::literal(name, value)).collect()
    }
}
