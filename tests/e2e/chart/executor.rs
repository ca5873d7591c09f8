//! How the chart gets the executor to the agents.

use serde_json::Value;

use super::{helm, start_pod};
use crate::harness::*;

const SERVICE: &str = "/api/v1/namespaces/ops/services/gpujob-executor";

fn published_url(bed: &Testbed) -> String {
    bed.kube.kubectl("-n ops get configmap gpujob-framework -o jsonpath={.data.executor}")
}

#[test]
fn with_only_the_masters_address_a_job_runs_and_a_new_node_port_is_followed() {
    let bed = Testbed::start(&[CPU_AGENT]);
    bed.kube.kubectl("delete crd --all");
    let release = format!("gpujob CHART -n ops --set mesos.master={}", bed.master.address());
    helm(&bed, &format!("install {release} --create-namespace")).unwrap();
    eventually("the CRDs", || bed.kube.try_kubectl(&["get", "gj,gcj,gs,gpuquota"], ""));
    let _pod = start_pod(&bed, "gpujob");
    run_another_job(&bed, "job");
    let node_port = bed.kube.read(SERVICE).unwrap()["spec"]["ports"][0]["nodePort"].as_u64().unwrap();
    assert_says(published_url(&bed), &[&format!(":{node_port}/sha256/")]);

    let fixed = if node_port == 30_057 { 30_058 } else { 30_057 };
    helm(&bed, &format!("upgrade {release},executorService.nodePort={fixed}")).unwrap();
    until("the new port to be advertised", || published_url(&bed).contains(&format!(":{fixed}/sha256/")));
}

#[test]
fn an_own_address_needs_no_look_up_and_an_installed_executor_no_service() {
    let bed = Testbed::start(&[]);
    let render =
        |values: &str| helm(&bed, &format!("template gpujob CHART --set mesos.master=x,installCrds=false{values}"));
    let services = |rendered: &str| -> Vec<Value> {
        let objects = rendered.split("\n---").map(|text| serde_yaml::from_str::<Value>(text).unwrap());
        objects.filter(|object| object["metadata"]["name"] == "gpujob-executor").collect()
    };
    let look_up = ["--executor-service=gpujob-executor", "status.hostIP", r#"resourceNames: ["gpujob-executor"]"#];

    let plain = render("").unwrap();
    assert_says(&plain, &look_up);
    // A rendered port would differ from the one that Kubernetes chooses, and a GitOps tool would keep resetting it.
    assert_eq!(services(&plain)[0]["spec"]["ports"][0]["nodePort"], json!(null));
    assert_eq!(services(&plain)[0]["spec"]["externalTrafficPolicy"], "Local");

    let own = render(",advertiseAddress=nodes.example.org:30057,executorService.nodePort=30057").unwrap();
    assert_says(&own, &["--advertise-address=nodes.example.org:30057"]);
    assert_eq!(services(&own)[0]["spec"]["ports"][0]["nodePort"], 30057);
    assert_eq!(services(&own)[0]["spec"]["externalTrafficPolicy"], json!(null));

    let installed = render(",executorPath=/opt/gpujob-executor").unwrap();
    assert_says(&installed, &["--executor-path=/opt/gpujob-executor"]);
    assert!(services(&installed).is_empty() && !installed.contains("--executor-address"));
    for rendered in [own, installed] {
        assert!(look_up.iter().all(|part| !rendered.contains(part)), "{rendered}");
    }
    assert_says(render(",executorPath=/x,advertiseAddress=a:1").unwrap_err(), &["not both"]);
    assert_says(render(",executorPath=relative").unwrap_err(), &["executorPath"]);
}
