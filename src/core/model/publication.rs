//! What Kubernetes is told of a GpuService: one Service, and one EndpointSlice for each ready replica.

use std::collections::BTreeMap;
use std::net::IpAddr;

use super::ids::JobUid;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Publication {
    /// The Service's ports. An empty map means no Service, and `None` leaves the Service as it is.
    pub ports: Option<BTreeMap<String, u16>>,
    /// One EndpointSlice for each replica, by the replica's job name. Replicas cannot share an EndpointSlice, since it
    /// has one set of ports and theirs differ.
    pub slices: BTreeMap<String, Slice>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Slice {
    pub job_uid: JobUid,
    pub ip: IpAddr,
    pub ports: BTreeMap<String, u16>,
}

/// Whether the API server accepts this address in an EndpointSlice.
pub fn can_be_published(ip: IpAddr) -> bool {
    let is_link_local = match ip {
        IpAddr::V4(ip) => ip.is_link_local(),
        IpAddr::V6(ip) => ip.is_unicast_link_local(),
    };
    !ip.is_loopback() && !ip.is_unspecified() && !is_link_local
}
