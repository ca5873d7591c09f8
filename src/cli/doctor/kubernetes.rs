//! The checks on the Kubernetes side.

use kube::CustomResourceExt;

use super::finding::Finding;
use gpujob_client::access::protocol::GROUP;
use gpujob_client::connect::{Installation, Kubernetes, ServerClient};
use gpujob_core::api::{GpuCronJob, GpuJob, GpuQuota, GpuService};
use gpujob_edges::kubernetes::lease::{self, Leader};
use gpujob_edges::kubernetes::{ClusterError, reads};

const INSTALL_FIX: &str = "install or upgrade the chart, or run `gpujob crd | kubectl apply --server-side -f -`";
const PERMISSION_FIX: &str = "run this as an administrator";

/// Reports the first CRD that has a problem. An `Err` means that there is no API server to check.
pub async fn check_crds(cluster: &Kubernetes) -> Result<Finding, ClusterError> {
    for name in [GpuJob::crd_name(), GpuCronJob::crd_name(), GpuQuota::crd_name(), GpuService::crd_name()] {
        let missing_fields = match reads::missing_crd_fields(&cluster.client, name).await {
            Ok(fields) => fields,
            Err(ClusterError::Refused { code: 404, .. }) => {
                return Ok(Finding::error("crds", format!("{name} is not installed"), INSTALL_FIX));
            }
            Err(ClusterError::Refused { code: 403, .. }) => {
                return Ok(Finding::warning("crds", "you may not read them", PERMISSION_FIX));
            }
            Err(error) => return Err(error),
        };
        if let Some(field) = missing_fields.first() {
            let message = format!("{name} is older than this program, and lacks {field}");
            return Ok(Finding::error("crds", message, INSTALL_FIX));
        }
    }
    Ok(Finding::ok("crds", "all are installed and up to date"))
}

pub async fn check_leader(installation: &Installation) -> Finding {
    let name = &installation.mesos.framework_name;
    let namespaces = installation.candidate_namespaces();
    let mut read_error = None;
    for namespace in &namespaces {
        match lease::observe(installation.kubernetes.client.clone(), namespace, name).await {
            Ok(None) => {}
            Ok(Some(Leader::Alive(holder))) => {
                return Finding::ok("leader", format!("{holder} renews the Lease {namespace}/{name}"));
            }
            Ok(Some(Leader::Absent)) => {
                let fix = format!(
                    "see whether the controller's pods run, and what they log: kubectl get pods -n {namespace}"
                );
                return Finding::error("leader", format!("no controller renews the Lease {namespace}/{name}"), fix);
            }
            Err(error) => read_error = Some(error),
        }
    }
    if let Some(error) = read_error {
        return Finding::warning("leader", error, PERMISSION_FIX);
    }
    let message = format!("there is no Lease {name} in namespace {}", namespaces.join(" or "));
    let fix = "start the controller, or say where it is with --controller-namespace and --framework-name";
    Finding::error("leader", message, fix)
}

pub async fn check_server(cluster: &Kubernetes) -> Finding {
    let Some(server) = ServerClient::find(cluster).await else {
        return Finding::ok(
            "server",
            "none is installed, so there are no uploads, and logs and files need a route to the agents",
        );
    };
    match server.probe().await {
        Ok(()) => Finding::ok("server", format!("the APIService v1.{GROUP} answers")),
        Err(error) => Finding::error(
            "server",
            format!("{error}; meanwhile no namespace in the cluster finishes deleting"),
            format!(
                "see why with `kubectl describe apiservice v1.{GROUP}`, and delete that if the server is gone for good"
            ),
        ),
    }
}
