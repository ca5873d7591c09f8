//! Amounts of resources, in integers.

use std::collections::BTreeMap;
use std::fmt;
use std::iter::Sum;
use std::ops::{Index, IndexMut};

use crate::api::TaskRecord;
use crate::api::quantity::{format_mebibytes, format_millis};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ResourceKind {
    Gpu,
    Memory,
    Cpu,
    Disk,
}

impl ResourceKind {
    /// Scarcest first, which is the order in which a shortfall is looked for.
    pub const ALL: [Self; 4] = [Self::Gpu, Self::Memory, Self::Cpu, Self::Disk];

    /// The name in a manifest.
    pub fn name(self) -> &'static str {
        match self {
            Self::Gpu => "gpu",
            Self::Memory => "memory",
            Self::Cpu => "cpu",
            Self::Disk => "disk",
        }
    }

    pub fn format(self, thousandths: u64) -> String {
        match self {
            Self::Gpu | Self::Cpu => format_millis(thousandths),
            Self::Memory | Self::Disk => format_mebibytes(thousandths / 1000),
        }
    }
}

/// An amount of GPUs in thousandths, as in `Amounts`. Counts of whole devices are plain integers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Gpus(u64);

impl Gpus {
    pub const NONE: Self = Self(0);
    pub const MAX: Self = Self(u64::MAX);

    pub fn from_whole(count: impl Into<u64>) -> Self {
        Self(count.into().saturating_mul(1000))
    }

    /// Rounds down.
    pub fn whole(self) -> u64 {
        self.0 / 1000
    }

    pub fn millionths(self) -> u64 {
        self.0.saturating_mul(1000)
    }

    pub fn plus(self, other: Self) -> Self {
        Self(self.0.saturating_add(other.0))
    }

    pub fn minus(self, other: Self) -> Self {
        Self(self.0.saturating_sub(other.0))
    }

    /// How many tasks of size `need` would use up these GPUs. `need` must not be `NONE`.
    pub fn div_ceil(self, need: Self) -> u64 {
        self.0.div_ceil(need.0)
    }

    pub fn half(self) -> Self {
        Self(self.0 / 2)
    }
}

impl fmt::Display for Gpus {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&format_millis(self.0))
    }
}

/// Thousandths of a GPU, a CPU or a MiB, which is Mesos's own precision. `Ord` compares the scarcest kind first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Amounts([u64; 4]);

impl Amounts {
    /// What a task was given. Status does not record its disk.
    pub fn held_by(task: &TaskRecord) -> Self {
        Self::default()
            .with_gpus(Gpus::from_whole(task.gpus))
            .with(ResourceKind::Cpu, task.cpu_millis)
            .with(ResourceKind::Memory, task.memory_mib.saturating_mul(1000))
    }

    pub fn with(mut self, kind: ResourceKind, thousandths: u64) -> Self {
        self[kind] = thousandths;
        self
    }

    pub fn with_gpus(self, gpus: Gpus) -> Self {
        self.with(ResourceKind::Gpu, gpus.0)
    }

    pub fn gpus(self) -> Gpus {
        Gpus(self[ResourceKind::Gpu])
    }

    pub fn has_gpus(self) -> bool {
        self.gpus() > Gpus::NONE
    }

    pub fn covers(self, need: Self) -> bool {
        ResourceKind::ALL.iter().all(|&kind| self[kind] >= need[kind])
    }

    /// How many tasks of size `need` fit.
    pub fn room_for(self, need: Self) -> u64 {
        ResourceKind::ALL.into_iter().filter_map(|kind| self[kind].checked_div(need[kind])).min().unwrap_or(u64::MAX)
    }

    pub fn minus(self, other: Self) -> Self {
        Self(ResourceKind::ALL.map(|kind| self[kind].saturating_sub(other[kind])))
    }

    pub fn plus(self, other: Self) -> Self {
        Self(ResourceKind::ALL.map(|kind| self[kind].saturating_add(other[kind])))
    }

    pub fn times(self, count: u64) -> Self {
        Self(self.0.map(|amount| amount.saturating_mul(count)))
    }

    pub fn least_of(self, other: Self) -> Self {
        Self(ResourceKind::ALL.map(|kind| self[kind].min(other[kind])))
    }

    pub fn most_of(self, other: Self) -> Self {
        Self(ResourceKind::ALL.map(|kind| self[kind].max(other[kind])))
    }
}

impl Sum for Amounts {
    fn sum<All: Iterator<Item = Self>>(all: All) -> Self {
        all.fold(Self::default(), Self::plus)
    }
}

impl Index<ResourceKind> for Amounts {
    type Output = u64;

    fn index(&self, kind: ResourceKind) -> &u64 {
        &self.0[kind as usize]
    }
}

impl IndexMut<ResourceKind> for Amounts {
    fn index_mut(&mut self, kind: ResourceKind) -> &mut u64 {
        &mut self.0[kind as usize]
    }
}

/// Thousandths of each resource that is not a `ResourceKind`, by name. An item of a set counts as 1000.
pub type CustomAmounts = BTreeMap<String, u64>;

/// Ports are counted as a custom resource of this name.
pub const PORTS: &str = "ports";
pub const ONE_PORT: u64 = 1000;

/// Rounds thousandths up to whole items, since an item of a set cannot be divided.
pub fn in_whole_items(amount: u64) -> u64 {
    amount.div_ceil(1000).saturating_mul(1000)
}

#[derive(Clone, Debug, Default)]
pub struct Capacity {
    pub amounts: Amounts,
    pub custom: CustomAmounts,
}

impl Capacity {
    pub fn custom(&self, name: &str) -> u64 {
        self.custom.get(name).copied().unwrap_or(0)
    }
}
