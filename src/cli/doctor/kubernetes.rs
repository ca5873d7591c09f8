//! The checks on the Kubernetes side.

use kube::CustomResourceExt;

use super::Finding;
use crate::api::{GpuCronJob, GpuJob, GpuQuota};
use crate::cli::shared::kubernetes::Kubernetes;
use crate::cli::shared::mesos::Installation;
use crate::cluster::lease::{self, Leader};
use crate::cluster::{ClusterError, reads};

const INSTALL: &str = "install or upgrade the chart, or run `gpujob crd | kubectl apply --server-side -f -`";
const ASK: &str = "run this as an administrator";

/// An error means that there is no API server to check.
pub async fn crds(cluster: &Kubernetes) -> Result<Finding, ClusterError> {
    for name in [GpuJob::crd_name(), GpuCronJob::crd_name(), GpuQuota::crd_name()] {
        return Ok(match reads::missing_crd_fields(&cluster.client, name).await {
            Ok(missing) if missing.is_empty() => continue,
            Ok(missing) => {
                Finding::error("crds", format!("{name} is older than this program, and lacks {}", missing[0]), INSTALL)
            }
            Err(ClusterError::Refused { code: 404, .. }) => {
                Finding::error("crds", format!("{name} is not installed"), INSTALL)
            }
            Err(ClusterError::Refused { code: 403, .. }) => Finding::warning("crds", "you may not read them", ASK),
            Err(error) => return Err(error),
        });
    }
    Ok(Finding::ok("crds", "all three are installed and up to date"))
}

pub async fn leader(cluster: &Kubernetes, installation: &Installation) -> Finding {
    let (name, namespaces) = (&installation.flags.framework_name, installation.namespaces(cluster));
    let mut unreadable = None;
    for namespace in &namespaces {
        let look = format!("see whether the controller's pods run, and what they log: kubectl get pods -n {namespace}");
        match lease::observe(cluster.client.clone(), namespace, name).await {
            Ok(None) => {}
            Ok(Some(Leader::Alive(holder))) => {
                return Finding::ok("leader", format!("{holder} renews the Lease {namespace}/{name}"));
            }
            Ok(Some(Leader::Absent)) => {
                return Finding::error("leader", format!("no controller renews the Lease {namespace}/{name}"), look);
            }
            Err(error) => unreadable = Some(Finding::warning("leader", error, ASK)),
        }
    }
    let message = format!("there is no Lease {name} in namespace {}", namespaces.join(" or "));
    let fix = "start the controller, or say where it is with --controller-namespace and --framework-name";
    unreadable.unwrap_or(Finding::error("leader", message, fix))
}
