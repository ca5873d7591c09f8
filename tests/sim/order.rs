//! Which steps wait for which, for the audit. This shares no code with the plan, so it can catch the plan's errors.

use std::collections::{BTreeMap, BTreeSet};

use gpujob_core::api::GpuJobSpec;

pub type Names = BTreeSet<String>;

/// The place of each step in one generation of a spec.
#[derive(Debug, Default)]
pub struct Order(BTreeMap<String, Place>);

#[derive(Clone, Debug, Default)]
pub struct Place {
    pub ancestors: Names,
    /// The ancestors that must have ended.
    pub awaited: Names,
    /// The arrays whose same index must have succeeded.
    pub index_sources: Names,
    /// The step's `if` is false.
    pub is_off: bool,
}

/// The parameter that a step's `if` reads.
pub fn switch_of(step: &str) -> String {
    format!("run_{step}")
}

impl Order {
    pub fn of(spec: &GpuJobSpec) -> Self {
        let mut places = BTreeMap::<String, Place>::new();
        let mut previous: Option<&str> = None;
        for step in &spec.steps {
            let needs: Vec<(&str, bool)> = match &step.needs {
                Some(needs) => needs.iter().map(|need| (need.step(), need.is_per_index())).collect(),
                None => previous.map(|name| (name, false)).into_iter().collect(),
            };
            let switch = spec.parameters.as_ref().and_then(|all| all.get(&switch_of(&step.name)));
            let mut place = Place { is_off: switch.is_some_and(|value| value == "no"), ..Place::default() };
            for (name, is_per_index) in needs {
                let needed = places[name].clone();
                let with_it = |names: &Names| names | &Names::from([name.to_owned()]);
                place.ancestors.extend(with_it(&needed.ancestors));
                if is_per_index {
                    place.index_sources.extend(with_it(&needed.index_sources));
                    place.awaited.extend(needed.awaited);
                } else {
                    place.awaited.extend(with_it(&needed.ancestors));
                }
            }
            places.insert(step.name.clone(), place);
            previous = Some(&step.name);
        }
        Self(places)
    }

    pub fn place(&self, step: &str) -> Option<&Place> {
        self.0.get(step)
    }

    pub fn with_descendants(&self, step: &str) -> Names {
        let follows = |(name, place): &(&String, &Place)| *name == step || place.ancestors.contains(step);
        self.0.iter().filter(follows).map(|(name, _)| name.clone()).collect()
    }
}
