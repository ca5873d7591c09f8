//! Amounts of resources, and the pieces that offers hold them in.

use std::collections::BTreeMap;
use std::ops::{Index, IndexMut};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;

use super::fleet::Stock;
use super::ids::VolumeId;
use super::matching::Attributes;
use super::time::Moment;
use crate::api::quantity::{format_mebibytes, format_millis};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Gpu,
    Memory,
    Cpu,
    Disk,
}

impl Kind {
    /// Scarcest first, which is the order in which a shortfall is looked for.
    pub const ALL: [Self; 4] = [Self::Gpu, Self::Memory, Self::Cpu, Self::Disk];

    /// The name in a manifest.
    pub fn name(self) -> &'static str {
        ["gpu", "memory", "cpu", "disk"][self as usize]
    }

    pub fn format(self, thousandths: u64) -> String {
        match self {
            Self::Gpu | Self::Cpu => format_millis(thousandths),
            Self::Memory | Self::Disk => format_mebibytes(thousandths / 1000),
        }
    }
}

/// Thousandths of a GPU, a CPU or a MiB, which is the precision that Mesos sums in.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Amounts([u64; 4]);

impl Amounts {
    pub fn with(mut self, kind: Kind, thousandths: u64) -> Self {
        self[kind] = thousandths;
        self
    }

    pub fn of<'a>(pieces: impl IntoIterator<Item = &'a Piece>) -> Self {
        let add = |sum: Self, piece: &Piece| sum.with(piece.kind, sum[piece.kind].saturating_add(piece.amount));
        pieces.into_iter().fold(Self::default(), add)
    }

    pub fn covers(self, need: Self) -> bool {
        Kind::ALL.iter().all(|&kind| self[kind] >= need[kind])
    }

    /// How many times over it covers `need`.
    pub fn holds(self, need: Self) -> u64 {
        Kind::ALL.into_iter().filter_map(|kind| self[kind].checked_div(need[kind])).min().unwrap_or(u64::MAX)
    }

    pub fn minus(self, other: Self) -> Self {
        Self(Kind::ALL.map(|kind| self[kind].saturating_sub(other[kind])))
    }

    pub fn plus(self, other: Self) -> Self {
        Self(Kind::ALL.map(|kind| self[kind].saturating_add(other[kind])))
    }

    pub fn times(self, count: u64) -> Self {
        Self(self.0.map(|amount| amount.saturating_mul(count)))
    }

    pub fn least_of(self, other: Self) -> Self {
        Self(Kind::ALL.map(|kind| self[kind].min(other[kind])))
    }

    pub fn most_of(self, other: Self) -> Self {
        Self(Kind::ALL.map(|kind| self[kind].max(other[kind])))
    }
}

impl Index<Kind> for Amounts {
    type Output = u64;

    fn index(&self, kind: Kind) -> &u64 {
        &self.0[kind as usize]
    }
}

impl IndexMut<Kind> for Amounts {
    fn index_mut(&mut self, kind: Kind) -> &mut u64 {
        &mut self.0[kind as usize]
    }
}

/// Part of an offer. Pieces of one kind differ in their reservations, so each goes back to Mesos as it came.
#[derive(Clone, Debug, PartialEq)]
pub struct Piece {
    pub kind: Kind,
    pub amount: u64,
    pub reserved: bool,
    /// The offered entry, opaque to the engine.
    pub origin: Bytes,
}

/// Thousandths of custom resources, by name. An item of a set counts as 1000.
pub type Custom = BTreeMap<String, u64>;
pub const PORTS: &str = "ports";

/// A piece of any other resource. A set, and ports, have `items`.
#[derive(Clone, Debug, PartialEq)]
pub struct Extra {
    pub name: String,
    pub amount: u64,
    pub items: Vec<String>,
    pub origin: Bytes,
}

pub fn sum_extras<'a>(extras: impl IntoIterator<Item = &'a Extra>) -> Custom {
    let mut sums = Custom::new();
    for extra in extras {
        let sum = sums.entry(extra.name.clone()).or_default();
        *sum = sum.saturating_add(extra.amount);
    }
    sums
}

/// When an agent is announced to be down.
#[derive(Clone, Copy, Debug)]
pub struct Maintenance {
    pub start: Moment,
    pub end: Option<Moment>,
}

impl Maintenance {
    /// A task without a time limit runs into any window that has not ended.
    pub fn is_hit(self, now: Moment, lasts: Option<Duration>) -> bool {
        self.end.is_none_or(|end| now < end) && lasts.is_none_or(|lasts| now + lasts > self.start)
    }
}

/// A workspace's volume, or the reservation made for one.
#[derive(Clone, Debug, PartialEq)]
pub struct Holding {
    pub id: VolumeId,
    pub is_volume: bool,
    pub origin: Bytes,
}

/// The host, role and contents of one offer, or of several merged.
#[derive(Clone, Debug, Default)]
pub struct Offer {
    pub ids: Vec<String>,
    pub agent_id: String,
    pub role: String,
    pub host: String,
    pub address: String,
    pub pieces: Vec<Piece>,
    pub extras: Vec<Extra>,
    pub holdings: Vec<Holding>,
    pub attributes: Arc<Attributes>,
    pub maintenance: Option<Maintenance>,
    /// Set by the engine.
    pub received: Moment,
}

/// An agent's id and a role: what offers must share to be merged.
pub type Pool = (String, String);

impl Offer {
    pub fn pool(&self) -> Pool {
        (self.agent_id.clone(), self.role.clone())
    }

    pub fn amounts(&self) -> Amounts {
        Amounts::of(&self.pieces)
    }

    pub fn stock(&self) -> Stock {
        Stock { amounts: self.amounts(), custom: sum_extras(&self.extras) }
    }

    pub fn extra(&self, name: &str) -> u64 {
        self.extras.iter().filter(|extra| extra.name == name).fold(0, |sum, extra| sum.saturating_add(extra.amount))
    }

    /// An item cannot be divided, so part of one takes all of it.
    pub fn take_extra(&mut self, name: &str, mut need: u64) -> Vec<Extra> {
        let take = |extra: &mut Extra| {
            let amount =
                extra.amount.min(if extra.items.is_empty() { need } else { need.div_ceil(1000).saturating_mul(1000) });
            (extra.amount, need) = (extra.amount - amount, need.saturating_sub(amount));
            let items = extra.items.drain(..extra.items.len().min((amount / 1000) as usize)).collect();
            (amount > 0).then(|| Extra { name: name.into(), amount, items, origin: extra.origin.clone() })
        };
        self.extras.iter_mut().filter(|extra| extra.name == name).filter_map(take).collect()
    }

    pub fn take_disk(&mut self, size: u64) -> Option<Piece> {
        let disk = self.disk_for_volume(size).and_then(|index| self.pieces.get_mut(index))?;
        disk.amount -= size;
        Some(Piece { amount: size, ..disk.clone() })
    }

    pub fn merge(&mut self, other: Self) {
        self.extras.extend(other.extras);
        self.ids.extend(other.ids);
        for piece in other.pieces {
            match self.pieces.iter_mut().find(|own| own.origin == piece.origin) {
                Some(own) => own.amount = own.amount.saturating_add(piece.amount),
                None => self.pieces.push(piece),
            }
        }
        // A shared volume is in every offer of its agent.
        for holding in other.holdings {
            if !self.holdings.contains(&holding) {
                self.holdings.push(holding);
            }
        }
    }

    /// Spends reserved pieces first, since no other role can use them. The offer must cover `need`.
    pub fn take(&mut self, mut need: Amounts) -> Vec<Piece> {
        self.pieces.sort_by_key(|piece| !piece.reserved);
        let mut taken = Vec::new();
        for piece in &mut self.pieces {
            let amount = piece.amount.min(need[piece.kind]);
            if amount > 0 {
                piece.amount -= amount;
                need[piece.kind] -= amount;
                taken.push(Piece { amount, ..piece.clone() });
            }
        }
        taken
    }

    /// A volume is made from a single piece.
    pub fn disk_for_volume(&self, size: u64) -> Option<usize> {
        let fits = |piece: &Piece| piece.kind == Kind::Disk && piece.amount >= size;
        self.pieces.iter().position(fits).filter(|_| self.role != "*")
    }
}
