//! An offer from Mesos, and how a task's resources are taken out of it.

use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;

use super::amounts::{Amounts, Capacity, CustomAmounts, ResourceKind, in_whole_items};
use super::ids::{AgentId, JobUid, OfferId, VolumeId};
use super::matching::Attributes;
use super::time::{Moment, Uptime};

/// One resource entry of an offer. Entries of one kind are not added up, since they can have different Mesos
/// reservations, and a launch must name each entry as it was offered.
#[derive(Clone, Debug, PartialEq)]
pub struct Piece {
    pub kind: ResourceKind,
    pub amount: u64,
    pub reserved: bool,
    /// The entry as Mesos sent it, which only the `mesos` module reads.
    pub origin: Bytes,
}

pub fn sum_pieces<'a>(pieces: impl IntoIterator<Item = &'a Piece>) -> Amounts {
    let mut sum = Amounts::default();
    for piece in pieces {
        sum[piece.kind] = sum[piece.kind].saturating_add(piece.amount);
    }
    sum
}

/// An offer's entry for a resource that is not a `ResourceKind`.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct CustomPiece {
    pub name: String,
    pub amount: u64,
    /// The members of a set, or the ports that a task has taken. A scalar has none.
    pub items: Vec<String>,
    /// The ports on offer. They stay ranges until a task takes some, since an agent has a thousand by default.
    pub port_ranges: Vec<RangeInclusive<u16>>,
    pub origin: Bytes,
}

impl CustomPiece {
    fn take_items(&mut self, count: usize) -> Vec<String> {
        let mut taken: Vec<String> = self.items.drain(..count.min(self.items.len())).collect();
        let ports = self.port_ranges.iter_mut().flatten().take(count - taken.len());
        taken.extend(ports.map(|port| port.to_string()));
        taken
    }
}

pub fn sum_custom<'a>(pieces: impl IntoIterator<Item = &'a CustomPiece>) -> CustomAmounts {
    let mut sums = CustomAmounts::new();
    for piece in pieces {
        let sum = sums.entry(piece.name.clone()).or_default();
        *sum = sum.saturating_add(piece.amount);
    }
    sums
}

/// A time for which an agent is announced to be down.
#[derive(Clone, Copy, Debug)]
pub struct Maintenance {
    pub start: Moment,
    pub end: Option<Moment>,
}

impl Maintenance {
    /// Whether a task that starts now could still be running during the maintenance.
    pub fn overlaps(self, now: Moment, time_limit: Option<Duration>) -> bool {
        self.end.is_none_or(|end| now < end) && time_limit.is_none_or(|limit| now + limit > self.start)
    }
}

/// A workspace's persistent volume in an offer.
#[derive(Clone, Debug, PartialEq)]
pub struct OfferedVolume {
    pub id: VolumeId,
    /// False when the offer has only the Mesos reservation that was made for the volume.
    pub is_volume: bool,
    pub origin: Bytes,
}

/// One offer, or several of the same agent and role that were merged.
#[derive(Clone, Debug, Default)]
pub struct Offer {
    pub ids: Vec<OfferId>,
    pub agent_id: AgentId,
    pub role: String,
    pub host: String,
    pub address: String,
    pub ip: Option<IpAddr>,
    pub pieces: Vec<Piece>,
    pub custom_pieces: Vec<CustomPiece>,
    pub volumes: Vec<OfferedVolume>,
    pub attributes: Arc<Attributes>,
    pub maintenance: Option<Maintenance>,
    /// The engine sets this when the offer arrives.
    pub received: Uptime,
}

impl Offer {
    pub fn amounts(&self) -> Amounts {
        sum_pieces(&self.pieces)
    }

    pub fn capacity(&self) -> Capacity {
        Capacity { amounts: self.amounts(), custom: sum_custom(&self.custom_pieces) }
    }

    pub fn custom(&self, name: &str) -> u64 {
        let pieces = self.custom_pieces.iter().filter(|piece| piece.name == name);
        pieces.fold(0, |sum, piece| sum.saturating_add(piece.amount))
    }

    pub fn has_volume_of(&self, job: &JobUid) -> bool {
        self.volumes.iter().any(|volume| volume.id.uid == *job)
    }

    pub fn merge(&mut self, other: Self) {
        self.ids.extend(other.ids);
        self.custom_pieces.extend(other.custom_pieces);
        for piece in other.pieces {
            match self.pieces.iter_mut().find(|own| own.origin == piece.origin) {
                Some(own) => own.amount = own.amount.saturating_add(piece.amount),
                None => self.pieces.push(piece),
            }
        }
        // Duplicates are left out, since Mesos lists a shared volume in every offer of its agent.
        for volume in other.volumes {
            if !self.volumes.contains(&volume) {
                self.volumes.push(volume);
            }
        }
    }

    /// Takes `need`, which the offer must cover. Reserved pieces go first, since no other role can use them.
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

    pub fn take_custom(&mut self, name: &str, mut need: u64) -> Vec<CustomPiece> {
        let mut taken = Vec::new();
        for piece in self.custom_pieces.iter_mut().filter(|piece| piece.name == name) {
            let is_scalar = piece.items.is_empty() && piece.port_ranges.is_empty();
            let wanted = if is_scalar { need } else { in_whole_items(need) };
            let amount = piece.amount.min(wanted);
            if amount > 0 {
                piece.amount -= amount;
                need = need.saturating_sub(amount);
                let items = piece.take_items((amount / 1000) as usize);
                let origin = piece.origin.clone();
                taken.push(CustomPiece { name: name.into(), amount, items, port_ranges: Vec::new(), origin });
            }
        }
        taken
    }

    /// The position of a piece of disk that is large enough by itself for a volume. The role `*` cannot create volumes.
    pub fn disk_for_volume(&self, size: u64) -> Option<usize> {
        if self.role == "*" {
            return None;
        }
        self.pieces.iter().position(|piece| piece.kind == ResourceKind::Disk && piece.amount >= size)
    }

    pub fn take_disk(&mut self, size: u64) -> Option<Piece> {
        let position = self.disk_for_volume(size)?;
        let disk = &mut self.pieces[position];
        disk.amount -= size;
        Some(Piece { amount: size, ..disk.clone() })
    }
}
