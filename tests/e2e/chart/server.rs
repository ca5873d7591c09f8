//! The chart's server: its certificate, and the values for a store.

use serde_json::Value;
use testbed::{S3, SERVER_API, free_port};

use super::{helm, start_pod};
use crate::harness::*;
use crate::tls_front::tls_front;

const API_SERVICE: &str = "/apis/apiregistration.k8s.io/v1/apiservices/v1.subresources.gpujob.dev";

fn cluster() -> Testbed {
    let bed = Testbed::start(&[CPU_AGENT]);
    bed.kube.kubectl("create namespace ops");
    bed.kube.kubectl("label namespace ops pod-security.kubernetes.io/enforce=restricted");
    bed
}

fn values(bed: &Testbed) -> String {
    format!(
        "-n ops --set mesos.master={},installCrds=false,metrics.host=127.0.0.1,metrics.port={},\
         server.enabled=true,server.host=127.0.0.1,server.port={}",
        bed.master.address(),
        free_port(),
        free_port()
    )
}

/// A Service of the usual kind leads nowhere without a kubelet.
fn await_server(bed: &Testbed) {
    bed.kube.kubectl("-n ops delete service gpujob-server");
    bed.kube.kubectl("-n ops create service externalname gpujob-server --external-name=localhost");
    eventually("the server", || bed.kube.read(SERVER_API));
}

fn authority(bed: &Testbed) -> Value {
    bed.kube.read(API_SERVICE).unwrap()["spec"]["caBundle"].clone()
}

#[test]
fn a_rendered_chart_is_always_the_same_and_the_api_server_trusts_its_server() {
    let bed = cluster();
    let render = format!("template gpujob CHART {},server.apiServiceAnnotations.team=ml", values(&bed));
    let rendered = helm(&bed, &render).unwrap();
    assert_eq!(helm(&bed, &render).unwrap(), rendered);
    bed.kube.apply(&rendered);
    let mut pod = start_pod(&bed, "gpujob-server");
    await_server(&bed);
    assert_eq!(bed.kube.read(API_SERVICE).unwrap()["metadata"]["annotations"]["team"], "ml");
    let first = authority(&bed);

    bed.kube.kubectl("-n ops delete service gpujob-server");
    bed.kube.apply(&rendered);
    assert_eq!(authority(&bed), first);
    assert!(pod.terminate().success());
    let _pod = start_pod(&bed, "gpujob-server");
    await_server(&bed);
    assert_eq!(authority(&bed), first);

    bed.kube.kubectl("delete apiservice v1.subresources.gpujob.dev");
    bed.kube.kubectl("-n ops delete service gpujob-server");
    bed.kube.apply(&rendered);
    await_server(&bed);
    assert_eq!(authority(&bed), first);
}

#[test]
fn the_certificate_survives_an_upgrade_or_comes_from_a_secret() {
    let bed = cluster();
    let upgrade = format!("upgrade --install gpujob CHART {}", values(&bed));
    let install = |more: &str| helm(&bed, &format!("{upgrade}{more}"));
    install(",server.enabled=false").unwrap();
    assert!(bed.kube.read(API_SERVICE).is_err());
    install("").unwrap();
    let mut pod = start_pod(&bed, "gpujob-server");
    until("the certificate", || authority(&bed).is_string());
    pod.terminate();
    let issued = || bed.kube.read("/api/v1/namespaces/ops/secrets/gpujob-server-certificate").unwrap()["data"].clone();
    let first = issued();
    install(",logTail=false").unwrap();
    assert_eq!((&authority(&bed), &issued()), (&first["tls.crt"], &first));

    let own = ",server.tlsSecret=own,server.apiServiceAnnotations.team=ml --force-conflicts";
    assert_says(install(own).unwrap_err(), &["server.caBundle"]);
    let [certificate, key] = certificate(&bed.dir, "gpujob-server.ops.svc");
    bed.kube.kubectl(&format!(
        "-n ops create secret generic own --from-file=tls.crt={certificate},tls.key={key},ca.crt={certificate}"
    ));
    install(own).unwrap();
    assert_eq!(authority(&bed), bed.kube.read("/api/v1/namespaces/ops/secrets/own").unwrap()["data"]["ca.crt"]);
    let _pod = start_pod(&bed, "gpujob-server");
    await_server(&bed);

    let injected = r"template CHART --set mesos.master=x,server.enabled=true,server.apiServiceAnnotations.cert-manager\.io/inject-ca-from=ops/own";
    assert!(!helm(&bed, &format!("{injected},server.tlsSecret=own")).unwrap().contains("caBundle"));
    assert_says(helm(&bed, injected).unwrap_err(), &["set server.tlsSecret"]);
    assert_says(install(",store.url=s3://bucket").unwrap_err(), &["store.credentialsSecret"]);
    assert_says(install(",store.url=file:///store").unwrap_err(), &["store.volume"]);
}

#[test]
fn the_pods_get_their_account_their_group_and_a_private_authority_for_the_store() {
    let bed = cluster();
    let s3 = S3::start(&bed.dir);
    let own = certificate(&bed.dir, "s3");
    let port = tls_front(&own, s3.port);
    bed.kube.kubectl(&format!("-n ops create secret generic authority --from-file=ca.crt={}", own[0]));
    bed.kube.kubectl(
        "-n ops create secret generic keys --from-literal=AWS_ACCESS_KEY_ID=testbed --from-literal=AWS_SECRET_ACCESS_KEY=testbed-secret-key",
    );
    let store =
        format!("store.url=s3://bucket/site,store.endpoint=https://127.0.0.1:{port},store.credentialsSecret=keys");
    let more = "store.caSecret=authority,serviceAccount.annotations.role=archiver,podSecurityContext.fsGroup=65532";
    helm(&bed, &format!("install gpujob CHART {},{store},{more}", values(&bed))).unwrap();
    let _pods = ["gpujob", "gpujob-server"].map(|name| {
        let account = bed.kube.read(&format!("/api/v1/namespaces/ops/serviceaccounts/{name}")).unwrap();
        assert_eq!(account["metadata"]["annotations"]["role"], "archiver");
        let deployment = bed.kube.read(&format!("/apis/apps/v1/namespaces/ops/deployments/{name}")).unwrap();
        assert_eq!(deployment["spec"]["template"]["spec"]["securityContext"]["fsGroup"], 65532);
        start_pod(&bed, name)
    });
    await_server(&bed);

    bed.submit("job", "steps: [{name: a, script: 'echo over tls'}]");
    bed.ends("job", "Succeeded");
    assert_nothing_left(&bed.master);
    bed.kube.kubectl("delete gj job");
    assert_eq!(command(&bed, "logs job").exits(0).text(), "over tls\n");
}
