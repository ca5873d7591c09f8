//! GpuServices, in a network of their own, since Kubernetes publishes no loopback address.

use std::process::Command;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use serde_json::Value;
use testbed::isolation::{OWN_ADDRESS, with_own_network};
use testbed::run;

use crate::chart::helm;
use crate::gitops::health_of;
use crate::harness::*;
use crate::tls_front::tls_front;

const EXAMPLE: &str = include_str!("../../examples/service/embeddings.yaml");

/// `environment` is what every task finds set.
pub fn testbed_with_own_address(environment: &Value) -> Testbed {
    let mut bed = Testbed::start(&[]);
    let environment = environment.to_string();
    let flags = [
        ("LIBPROCESS_IP", OWN_ADDRESS),
        ("MESOS_HOSTNAME", OWN_ADDRESS),
        ("MESOS_ATTRIBUTES", "gpu_isolation:none"),
        ("MESOS_EXECUTOR_ENVIRONMENT_VARIABLES", &environment),
    ];
    bed.add_agent_with(GPU_AGENT, &flags);
    bed
}

pub fn service(bed: &Testbed, name: &str) -> Value {
    bed.kube.read(&format!("/apis/gpujob.dev/v1/namespaces/default/gpuservices/{name}")).unwrap()
}

/// Waits for the reason of its conditions under its present spec, and returns its status.
#[track_caller]
pub fn service_shows(bed: &Testbed, name: &str, reason: &str) -> Value {
    eventually(reason, || {
        let Value::Object(mut object) = service(bed, name) else { unreachable!() };
        let status = object.remove("status").unwrap();
        let is_current = status["observedGeneration"] == object["metadata"]["generation"];
        if is_current && status["conditions"][0]["reason"] == reason { Ok(status) } else { Err(status) }
    })
}

/// The addresses to which kube-proxy would send the Service's requests.
fn published(bed: &Testbed, name: &str) -> Vec<String> {
    let path = "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices?labelSelector=kubernetes.io/service-name";
    let slices = bed.kube.read(&format!("{path}%3D{name}")).unwrap();
    let address = |slice: &Value| {
        format!("{}:{}", slice["endpoints"][0]["addresses"][0].as_str().unwrap(), slice["ports"][0]["port"])
    };
    slices["items"].as_array().unwrap().iter().map(address).collect()
}

fn tasks_of(status: &Value) -> Vec<Value> {
    status["endpoints"].as_array().unwrap().iter().map(|endpoint| endpoint["task"].clone()).collect()
}

/// Returns the answers that a client gets while `work` goes on. Like a proxy, it learns of the endpoints a little late.
fn under_requests(bed: &Testbed, name: &str, path: &str, work: impl FnOnce()) -> Vec<Result<String, String>> {
    struct StopOnDrop<'a>(&'a AtomicBool);
    impl Drop for StopOnDrop<'_> {
        fn drop(&mut self) {
            self.0.store(true, Ordering::Relaxed);
        }
    }
    let answers = Mutex::new(Vec::new());
    let is_done = AtomicBool::new(false);
    thread::scope(|scope| {
        scope.spawn(|| {
            while !is_done.load(Ordering::Relaxed) {
                let addresses = published(bed, name);
                thread::sleep(Duration::from_millis(200));
                if addresses.len() < 2 {
                    answers.lock().unwrap().push(Err(format!("only {addresses:?} are published")));
                }
                answers.lock().unwrap().extend(addresses.iter().map(|address| http_get(address, path)));
            }
        });
        let _stop = StopOnDrop(&is_done);
        work();
    });
    answers.into_inner().unwrap()
}

/// `manifest` has three replicas of one GPU, a port, and both checks. `is_right` judges an answer to `path`.
fn serve_through_edits_and_faults(bed: &Testbed, manifest: &str, path: &str, is_right: impl Fn(&str) -> bool) {
    let mut manifest: Value = serde_yaml::from_str(manifest).unwrap();
    let name = &manifest["metadata"]["name"].as_str().unwrap().to_owned();
    let mut controller = bed.controller(&[]);
    bed.dir.write("chart/Chart.yaml", "{apiVersion: v2, name: service, version: 1.0.0}");
    let deploy = |manifest: &Value| {
        bed.dir.write("chart/templates/service.yaml", manifest.to_string());
        let chart = bed.dir.path.join("chart");
        helm(bed, &format!("upgrade --install {name} {} --wait --timeout 300s --force-conflicts", chart.display()))
    };
    deploy(&manifest).unwrap();
    assert_eq!(health_of(&service(bed, name)), "Healthy Ready");
    assert_eq!(published(bed, name).len(), 3);
    let ports = &bed.kube.read(&format!("/api/v1/namespaces/default/services/{name}")).unwrap()["spec"]["ports"];
    assert_eq!((&ports[0]["name"], &ports[0]["port"]), (&json!("http"), &json!(80)));
    let first = tasks_of(&service(bed, name)["status"]);

    let answers = under_requests(bed, name, path, || {
        restart(&mut controller);
        assert_eq!(tasks_of(&service_shows(bed, name, "Available")), first);
        manifest["spec"]["template"]["env"].as_array_mut().unwrap().push(json!({"name": "EDITION", "value": "2"}));
        deploy(&manifest).unwrap();
    });
    let status = service(bed, name)["status"].clone();
    assert!(tasks_of(&status).iter().all(|task| !first.contains(task)) && status["readyReplicas"] == 3, "{status:#}");
    let wrong: Vec<_> = answers.iter().filter(|answer| !answer.as_deref().is_ok_and(&is_right)).collect();
    assert!(wrong.is_empty() && answers.len() > 30, "of {} requests: {wrong:#?}", answers.len());
    println!("{} requests were answered during the rollout", answers.len());

    // A replica that freezes is taken out of the endpoints, killed, and replaced under the same name.
    let frozen = &status["endpoints"][0];
    let task = frozen["task"].as_str().unwrap();
    // Only the step's own processes have GPUJOB_STEP, so the executor is not frozen.
    let of_task = format!("grep -lszxF MESOS_EXECUTOR_ID={task} /proc/[0-9]*/environ | xargs grep -lsz ^GPUJOB_STEP=");
    let freeze = format!("for p in $({of_task} | cut -d/ -f3); do kill -STOP $p; done");
    run(Command::new("sh").args(["-c", &freeze]), "").ok();
    let replaced = eventually("its replacement", || {
        let status = service(bed, name)["status"].clone();
        if status["readyReplicas"] == 3 && !tasks_of(&status).contains(&frozen["task"]) {
            Ok(status)
        } else {
            Err(status)
        }
    });
    assert_eq!(replaced["restarts"][0]["job"], frozen["job"]);
    assert_says(&replaced["restarts"][0]["message"], &["kept failing its liveness check"]);

    let mut broken = manifest.clone();
    broken["spec"]["template"]["script"] = json!("exit 3");
    let failure = deploy(&broken).unwrap_err();
    assert!(failure.contains("Failed") && !failure.contains("deadline"), "{failure}");
    assert_eq!(health_of(&service(bed, name)), "Degraded Stalled");
    assert_says(
        &service(bed, name)["status"]["message"],
        &["2 of 3 replicas ready", "times in a row", "exited with code 3"],
    );
    bed.kube.apply(&manifest.to_string());

    for replicas in [4, 0] {
        bed.kube.kubectl(&format!("scale gs {name} --replicas={replicas}"));
        assert_eq!(service_shows(bed, name, "Available")["readyReplicas"], replicas);
        assert_eq!(published(bed, name).len(), replicas);
    }
    assert_nothing_left(&bed.master);
}

#[test]
fn a_service_answers_through_a_rollout_and_is_scaled_mended_and_judged() {
    if !testbed::has_root() {
        return;
    }
    let manifest = |name: &str, replicas: u32| {
        format!(
            "{{apiVersion: gpujob.dev/v1, kind: GpuService, metadata: {{name: {name}}}, spec: {{
               replicas: {replicas}, minReadySeconds: 1, stopDelaySeconds: 3, template: {{
                 script: 'echo hello >index.html; exec busybox httpd -f -p $GPUJOB_PORT_HTTP', env: [], ports: [http],
                 resources: {{gpu: 1}}, terminationGracePeriodSeconds: 1,
                 readiness: {{http: {{port: http}}, periodSeconds: 1, timeoutSeconds: 3}},
                 liveness: {{http: {{port: http}}, periodSeconds: 1, timeoutSeconds: 3}}}}}}}}"
        )
    };
    with_own_network(|| {
        let bed = testbed_with_own_address(&json!({"PATH": "/usr/bin:/bin"}));
        serve_through_edits_and_faults(&bed, &manifest("web", 3), "/", |answer| answer == "hello\n");

        let _controller = bed.controller(&[]);
        bed.kube.kubectl("create service clusterip theirs --tcp=80");
        bed.kube.apply(&manifest("theirs", 1));
        assert_says(&service_shows(&bed, "theirs", "PublishFailed")["message"], &["belongs to something else"]);
        assert_eq!(published(&bed, "theirs"), Vec::<String>::new());
        bed.kube.kubectl("delete service theirs");
        service_shows(&bed, "theirs", "Available");
        assert_eq!(published(&bed, "theirs").len(), 1);
        bed.kube.kubectl(r#"patch service theirs --type=merge -p {"metadata":{"ownerReferences":null}}"#);
        bed.kube.kubectl("scale gs theirs --replicas=2");
        service_shows(&bed, "theirs", "PublishFailed");
        assert_eq!(published(&bed, "theirs"), Vec::<String>::new());
        for line in ["status theirs", "logs theirs", "exec theirs -- true", "port-forward theirs http"] {
            assert_says(command(&bed, line).exits(3).stderr, &["is a GpuService", "-l gpujob.dev/service=theirs"]);
        }

        let _garbage_collector = bed.kube.start_garbage_collector(&bed.dir);
        bed.kube.kubectl("delete gs web theirs");
        until("the replicas to go", || bed.kube.kubectl("get gj -o name").is_empty());
        until("the Service to go", || bed.kube.read("/api/v1/namespaces/default/services/web").is_err());
        assert_nothing_left(&bed.master);
        let refusal = bed.kube.try_kubectl(&["create", "-f", "-"], &manifest("3d", 1)).unwrap_err();
        assert_says(refusal, &["metadata.name", "start with a letter"]);
    });
}

#[test]
#[ignore = "needs GPUJOB_TEST_PYTHON: a folder whose bin/python3 has onnxruntime, tokenizers and huggingface_hub"]
fn the_example_serves_a_real_model() {
    let prefix = std::env::var("GPUJOB_TEST_PYTHON").unwrap();
    let cache = format!("{prefix}/models");
    let download = "from huggingface_hub import hf_hub_download as get\n\
                    for file in 'tokenizer.json', 'onnx/model.onnx': get('Xenova/all-MiniLM-L6-v2', file)";
    run(Command::new(format!("{prefix}/bin/python3")).args(["-c", download]).env("HF_HOME", &cache), "").unwrap();
    with_own_network(|| {
        let environment =
            json!({"PATH": format!("{prefix}/bin:/usr/bin:/bin"), "HF_HOME": cache, "HF_HUB_OFFLINE": "1"});
        let is_close = |answer: &str| {
            let similarity = serde_json::from_str::<Value>(answer).unwrap()["similarity"].as_f64().unwrap();
            (0.6..0.95).contains(&similarity)
        };
        serve_through_edits_and_faults(
            &testbed_with_own_address(&environment),
            EXAMPLE,
            "/similarity?a=a+dog&b=a+puppy",
            is_close,
        );
    });
}

#[test]
fn the_documented_autoscaler_scales_a_service() {
    let bed = Testbed::start(&[CPU_AGENT]);
    let _controller = bed.controller(&[]);
    let _metrics = serve_external_metric(&bed, "30");
    bed.kube.apply(
        "---\n{apiVersion: gpujob.dev/v1, kind: GpuService, metadata: {name: embeddings},
         spec: {minReadySeconds: 0, template: {script: 'sleep 999'}}}",
    );
    service_shows(&bed, "embeddings", "Available");
    let (_, section) = include_str!("../../docs/services.md").split_once("## Autoscaling").unwrap();
    bed.kube.apply(section.split("```").nth(1).unwrap().trim_start_matches("yaml"));
    let _autoscaler = bed.kube.start_autoscaler(&bed.dir);
    eventually("a replica for every ten requests", || {
        let conditions = bed.kube.kubectl("get hpa embeddings -o jsonpath={.status.conditions[*].message}");
        if service(&bed, "embeddings")["status"]["readyReplicas"] == 3 { Ok(()) } else { Err(conditions) }
    });
    let selector = bed.kube.kubectl("get gs embeddings --subresource=scale -o jsonpath={.status.selector}");
    assert_eq!(bed.kube.kubectl(&format!("get gj -l {selector} -o name")).lines().count(), 3);
}

/// Stands in for a metrics adapter, whose every metric has this value.
fn serve_external_metric(bed: &Testbed, value: &'static str) -> Proxy {
    const API: &str = "external.metrics.k8s.io/v1beta1";
    let adapter = Proxy::http(bed.master.port, move |request| {
        let body = if request.head.contains("/namespaces/") {
            let item = json!({"metricName": "any", "timestamp": "2020-01-01T00:00:00Z", "value": value});
            json!({"apiVersion": API, "kind": "ExternalMetricValueList", "items": [item]})
        } else if request.head.contains(API) {
            json!({"apiVersion": "v1", "kind": "APIResourceList", "groupVersion": API, "resources": []})
        } else {
            return Some("404 Not Found".into());
        };
        Some(format!("200 OK\r\nContent-Type: application/json\r\n\r\n{body}"))
    });
    let port = tls_front(&certificate(&bed.dir, "adapter"), adapter.port);
    bed.kube.kubectl("create service externalname adapter --external-name=localhost");
    let (group, version) = API.split_once('/').unwrap();
    let registration = json!({
        "apiVersion": "apiregistration.k8s.io/v1", "kind": "APIService", "metadata": {"name": format!("{version}.{group}")},
        "spec": {
            "group": group, "version": version, "groupPriorityMinimum": 100, "versionPriority": 100,
            "service": {"namespace": "default", "name": "adapter", "port": port}, "insecureSkipTLSVerify": true,
        },
    });
    bed.kube.apply(&registration.to_string());
    eventually("the adapter", || bed.kube.read(&format!("/apis/{API}")));
    adapter
}
