//! Converts between Mesos's resource entries and the engine's `Piece`s.
//!
//! A piece's `origin` is its Mesos entry as opaque bytes, so that a launch can repeat the entry's reservations.

use std::ops::RangeInclusive;

use bytes::Bytes;
use prost::Message;

use super::wire::{self, Resource};
use gpujob_core::model::amounts::{PORTS, ResourceKind};
use gpujob_core::model::offer::{CustomPiece, Piece};

/// Labels a reservation that was made for a volume. The label's value is the volume's id.
pub const VOLUME_LABEL: &str = "gpujob.dev/volume";

/// Returns `None` unless the resource is GPUs, memory, CPUs or disk that any task may take.
pub fn decode_piece(resource: &Resource) -> Option<Piece> {
    let kind = standard_kind(resource)?;
    if !is_for_any_task(resource) {
        return None;
    }
    Some(Piece {
        kind,
        amount: to_thousandths(resource.scalar?),
        reserved: !resource.reservations.is_empty(),
        origin: Resource { scalar: None, ..resource.clone() }.encode_to_vec().into(),
    })
}

pub fn encode_piece(piece: &Piece) -> Resource {
    Resource { scalar: Some(from_thousandths(piece.amount)), ..decode_origin(&piece.origin) }
}

/// Returns `None` for GPUs, memory, CPUs and disk, and for a resource that not every task may take.
pub fn decode_custom_piece(resource: &Resource) -> Option<CustomPiece> {
    if standard_kind(resource).is_some() || !is_for_any_task(resource) {
        return None;
    }
    let items = resource.set.as_ref().map(|set| set.items.clone()).unwrap_or_default();
    let port_ranges = port_ranges_of(resource);
    let amount = match resource.scalar {
        Some(scalar) => to_thousandths(scalar),
        None => (items.len() + port_ranges.iter().map(RangeInclusive::len).sum::<usize>()) as u64 * 1000,
    };
    let origin = Resource { scalar: None, set: None, ranges: None, ..resource.clone() }.encode_to_vec().into();
    Some(CustomPiece { name: resource.name.clone(), amount, items, port_ranges, origin })
}

/// Leaves out numbers that are not valid ports, since Mesos accepts any number.
fn port_ranges_of(resource: &Resource) -> Vec<RangeInclusive<u16>> {
    let Some(ranges) = resource.ranges.as_ref().filter(|_| resource.name == PORTS) else { return Vec::new() };
    let usable = |range: &wire::ranges::Range| {
        Some(u16::try_from(range.first.max(1)).ok()?..=u16::try_from(range.last).unwrap_or(u16::MAX))
    };
    ranges.ranges.iter().filter_map(usable).collect()
}

pub fn encode_custom_piece(piece: &CustomPiece) -> Resource {
    let mut resource = decode_origin(&piece.origin);
    if piece.name == PORTS {
        let ports = piece.items.iter().filter_map(|port| port.parse().ok());
        let ranges = ports.map(|port| wire::ranges::Range { first: port, last: port }).collect();
        resource.ranges = Some(wire::Ranges { ranges });
    } else if piece.items.is_empty() {
        resource.scalar = Some(from_thousandths(piece.amount));
    } else {
        resource.set = Some(wire::Set { items: piece.items.clone() });
    }
    resource
}

pub fn decode_origin(origin: &Bytes) -> Resource {
    // Decoding cannot fail, because every origin was encoded from a `Resource`.
    Resource::decode(origin.clone()).unwrap_or_default()
}

/// Whether a framework in `role` can be offered the resource: it is unreserved, or reserved to the role or an ancestor.
pub fn is_open_to(resource: &Resource, role: &str) -> bool {
    let owner = resource.reservations.last().and_then(|reservation| reservation.role.as_deref());
    let Some(owner) = owner else { return true };
    role.strip_prefix(owner).is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
}

pub fn volume_label(reservation: &wire::Reservation) -> Option<&str> {
    let labels = &reservation.labels.as_ref()?.labels;
    labels.iter().find(|label| label.key == VOLUME_LABEL)?.value.as_deref()
}

fn standard_kind(resource: &Resource) -> Option<ResourceKind> {
    match resource.name.as_str() {
        "gpus" => Some(ResourceKind::Gpu),
        "mem" => Some(ResourceKind::Memory),
        "cpus" => Some(ResourceKind::Cpu),
        "disk" => Some(ResourceKind::Disk),
        _ => None,
    }
}

/// False for volumes and their reservations, special disks, revocable resources and those of a resource provider.
fn is_for_any_task(resource: &Resource) -> bool {
    let is_special = resource.disk.is_some() || resource.revocable.is_some() || resource.provider.is_some();
    !is_special && resource.reservations.iter().all(|reservation| volume_label(reservation).is_none())
}

/// Mesos rounds to the nearest thousandth. The cast saturates, and turns NaN into 0.
fn to_thousandths(scalar: wire::Scalar) -> u64 {
    (scalar.value * 1000.0).round() as u64
}

fn from_thousandths(amount: u64) -> wire::Scalar {
    wire::Scalar { value: amount as f64 / 1000.0 }
}

#[cfg(test)]
mod tests {
    use super::*;
    use gpujob_core::model::offer::Offer;

    #[test]
    fn every_port_of_an_offer_counts_and_each_is_taken_once() {
        let ranges = [(0, 2), (31_000, 32_000), (65_535, 70_000), (80_000, 90_000)];
        let ranges = ranges.map(|(first, last)| wire::ranges::Range { first, last }).into();
        let ports = Resource { name: PORTS.into(), ranges: Some(wire::Ranges { ranges }), ..Resource::default() };
        let mut offer = Offer { custom_pieces: vec![decode_custom_piece(&ports).unwrap()], ..Offer::default() };
        assert_eq!(offer.custom(PORTS), 1_004_000);
        assert_eq!(offer.take_custom(PORTS, 3000)[0].items, ["1", "2", "31000"]);
        assert_eq!(offer.take_custom(PORTS, 1000)[0].items, ["31001"]);
        assert_eq!(offer.take_custom(PORTS, 2_000_000)[0].items.last().unwrap(), "65535");
        assert_eq!(offer.custom(PORTS), 0);
    }
}
