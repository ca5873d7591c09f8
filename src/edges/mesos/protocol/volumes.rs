//! A workspace on Mesos: a shared persistent volume, on disk that is reserved to the role.

use prost::Message;

use super::resources::{VOLUME_LABEL, decode_origin, encode_piece, volume_label};
use super::wire::operation::{Kind, Resources};
use super::wire::{self, Operation, Resource};
use gpujob_core::model::ids::VolumeId;
use gpujob_core::model::offer::{OfferedVolume, Piece};
use gpujob_core::model::sandbox::WORKSPACE_MOUNT;

/// Returns `None` unless the resource is a workspace's volume, or the reservation made for one.
pub fn decode_volume(resource: &Resource) -> Option<OfferedVolume> {
    let persistence = persistence(resource);
    let id = match persistence {
        Some(persistence) => persistence.id.as_str(),
        None => volume_label(resource.reservations.last()?)?,
    };
    Some(OfferedVolume {
        id: VolumeId::parse(id)?,
        is_volume: persistence.is_some(),
        origin: resource.encode_to_vec().into(),
    })
}

pub fn persistence(resource: &Resource) -> Option<&wire::Persistence> {
    resource.disk.as_ref()?.persistence.as_ref()
}

/// Adds the operations that make a new volume, and returns that volume. The disk is first reserved to the role, if it
/// is not yet.
pub fn create(id: &VolumeId, disk: &Piece, principal: Option<&str>, operations: &mut Vec<Operation>) -> Resource {
    let mut resource = encode_piece(disk);
    let role = resource.allocation.as_ref().and_then(|allocation| allocation.role.clone());
    if resource.reservations.last().is_none_or(|reservation| reservation.role != role) {
        resource.reservations.push(labelled_reservation(id, role, principal));
        operations.push(Operation { reserve: list_of(resource.clone()), ..Kind::Reserve.operation() });
    }
    let volume = Resource { disk: Some(persistent_disk(id, principal)), shared: Some(wire::Present {}), ..resource };
    operations.push(Operation { create: list_of(volume.clone()), ..Kind::Create.operation() });
    volume
}

fn labelled_reservation(id: &VolumeId, role: Option<String>, principal: Option<&str>) -> wire::Reservation {
    let label = |key: &str, value| wire::Label { key: key.into(), value: Some(value) };
    let labels = vec![
        label(VOLUME_LABEL, id.to_string()),
        label("gpujob.dev/installation", id.installation.clone()),
        label("gpujob.dev/namespace", id.namespace.clone()),
        label("gpujob.dev/uid", id.uid.to_string()),
    ];
    wire::Reservation {
        kind: Some(wire::reservation::Kind::Dynamic.into()),
        role,
        principal: principal.map(Into::into),
        labels: Some(wire::Labels { labels }),
    }
}

fn persistent_disk(id: &VolumeId, principal: Option<&str>) -> wire::Disk {
    wire::Disk {
        persistence: Some(wire::Persistence { id: id.to_string(), principal: principal.map(Into::into) }),
        mount: Some(wire::Mount {
            container_path: WORKSPACE_MOUNT.into(),
            mode: wire::mount::Mode::ReadWrite.into(),
            source: None,
        }),
        source: None,
    }
}

/// Adds the operations that destroy a volume, and that unreserve its disk if the reservation was made for this volume.
pub fn destroy(offered: &OfferedVolume, operations: &mut Vec<Operation>) {
    let resource = decode_origin(&offered.origin);
    if offered.is_volume {
        operations.push(Operation { destroy: list_of(resource.clone()), ..Kind::Destroy.operation() });
    }
    let reserved_for = resource.reservations.last().and_then(volume_label).and_then(VolumeId::parse);
    if reserved_for.as_ref() == Some(&offered.id) {
        let reservation = Resource { disk: None, shared: None, ..resource };
        operations.push(Operation { unreserve: list_of(reservation), ..Kind::Unreserve.operation() });
    }
}

fn list_of(resource: Resource) -> Option<Resources> {
    Some(Resources { resources: vec![resource] })
}
