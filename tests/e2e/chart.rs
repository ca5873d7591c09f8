//! The Helm chart, installed for real. There is no kubelet, so the test starts what the Deployment describes.

mod executor;
mod server;

use std::process::Command;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::Value;
use testbed::{Daemon, built, free_port, run, tool};

use crate::harness::*;

const CHART: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/charts/gpujob");

/// Arguments are split at spaces.
pub fn helm(bed: &Testbed, arguments: &str) -> Result<String, String> {
    let mut helm = Command::new(tool("helm"));
    helm.args(arguments.split(' ').map(|word| word.replace("CHART", CHART))).envs(bed.kube.client_variables());
    run(helm.env("HOME", bed.dir.open_folder("home")), "")
}

/// `deployment` is in the namespace ops. The pod and its node share a loopback address that no other pod has.
pub fn start_pod(bed: &Testbed, deployment: &str) -> Daemon {
    let path = format!("/apis/apps/v1/namespaces/ops/deployments/{deployment}");
    let template = bed.kube.read(&path).unwrap()["spec"]["template"].clone();
    let pod = &template["spec"];
    let admitted =
        json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "pod", "namespace": "ops"}, "spec": pod});
    bed.kube.try_kubectl(&["create", "--dry-run=server", "-f", "-"], &admitted.to_string()).unwrap();
    let list = |value: &Value| value.as_array().cloned().unwrap_or_default();
    let (container, root) = (&pod["containers"][0], bed.dir.open_folder("pod"));
    for mount in list(&container["volumeMounts"]) {
        let volume = list(&pod["volumes"]).into_iter().find(|volume| volume["name"] == mount["name"]).unwrap();
        bed.dir.open_folder(&format!("pod{}", mount["mountPath"].as_str().unwrap()));
        // The store's folder is where its volume would be mounted.
        let Some(name) = volume["secret"]["secretName"].as_str() else { continue };
        for (key, value) in secret_values(bed, name) {
            bed.dir.write(&format!("pod{}/{key}", mount["mountPath"].as_str().unwrap()), value);
        }
    }
    let token = bed.kube.kubectl(&format!("-n ops create token {}", pod["serviceAccountName"].as_str().unwrap()));
    let mut command = Command::new(built("gpujob"));
    let ip = format!("127.{}.{}.{}", fastrand::u8(1..255), fastrand::u8(..), fastrand::u8(1..255));
    for argument in list(&container["args"]) {
        let mut argument = argument.as_str().unwrap().replace("=/etc/gpujob", &format!("={root}/etc/gpujob"));
        // There is no kube-proxy to forward the node port, so the pod listens on that port itself.
        if let Some(port) = argument.strip_prefix("--executor-address=0.0.0.0:") {
            argument = format!("--executor-address={ip}:{}", node_port_for(bed, &template, port.parse().unwrap()));
        }
        command.arg(argument.replace("=0.0.0.0:", &format!("={ip}:")));
    }
    for variable in list(&container["env"]) {
        assert_eq!(variable["valueFrom"]["fieldRef"]["fieldPath"], "status.hostIP");
        command.env(variable["name"].as_str().unwrap(), &ip);
    }
    for source in list(&container["envFrom"]) {
        command.envs(secret_values(bed, source["secretRef"]["name"].as_str().unwrap()));
    }
    command.env("KUBECONFIG", bed.kube.kubeconfig_for(bed.kube.port, Some(token.trim())));
    bed.dir.daemon(deployment, command)
}

/// Insists that the executor's Service leads to this port of a pod from `template`.
fn node_port_for(bed: &Testbed, template: &Value, port: u16) -> u64 {
    let service = bed.kube.read("/api/v1/namespaces/ops/services/gpujob-executor").unwrap()["spec"].clone();
    for (label, value) in service["selector"].as_object().unwrap() {
        assert_eq!(template["metadata"]["labels"][label], *value);
    }
    let ports = template["spec"]["containers"][0]["ports"].as_array().unwrap();
    let target = ports.iter().find(|named| named["name"] == service["ports"][0]["targetPort"]).unwrap();
    assert_eq!(target["containerPort"], port);
    service["ports"][0]["nodePort"].as_u64().unwrap()
}

fn secret_values(bed: &Testbed, name: &str) -> Vec<(String, String)> {
    let secret = bed.kube.read(&format!("/api/v1/namespaces/ops/secrets/{name}")).unwrap();
    let decode = |value: &Value| String::from_utf8(BASE64_STANDARD.decode(value.as_str().unwrap()).unwrap()).unwrap();
    secret["data"].as_object().unwrap().iter().map(|(key, value)| (key.clone(), decode(value))).collect()
}

/// Touches everything that needs a permission.
fn use_every_feature(bed: &Testbed, namespace: &str) {
    let head = |kind: &str| {
        format!("---\n{{apiVersion: gpujob.dev/v1, kind: {kind}, metadata: {{name: all, namespace: {namespace}}}")
    };
    bed.kube.apply(&format!("{}, spec: {{gpu: 8}}}}", head("GpuQuota")));
    bed.kube.kubectl(&format!("-n {namespace} create secret generic all --from-literal=A=secret"));
    bed.kube.kubectl(&format!("-n {namespace} create configmap all --from-literal=file=x"));
    let name = format!("{namespace}/{namespace}-all");
    bed.submit(
        &name,
        "ttlSecondsAfterFinished: 0, priority: 1, workspace: {size: 10Mi}, defaults: {envFrom: [{secretRef: {name: all}}], files: [{configMap: all}]},
         steps: [{name: a, script: 'test $GPUJOB_ATTEMPT = 2', retries: {limit: 1, backoffSeconds: 0}, resources: {gpu: 1}}, {name: b, script: MARK, array: {count: 2}}]",
    );
    bed.submit(&format!("{namespace}/ranks"), "steps: [{name: a, nodes: 1, script: 'true'}]");
    bed.kube.apply(&format!("{}, spec: {{schedule: '@yearly', successfulJobsHistoryLimit: 0, jobTemplate: {{spec: {{steps: [{{name: a, script: 'true'}}]}}}}}}}}", head("GpuCronJob")));
    bed.kube.kubectl(&format!(r#"-n {namespace} patch gcj all --subresource=status --type=merge -p {{"status":{{"lastScheduleTime":"2020-01-01T00:00:00Z"}}}}"#));
    bed.kube.apply(&format!(
        "{}, spec: {{minReadySeconds: 0, template: {{script: 'sleep 999', ports: [a]}}}}}}",
        head("GpuService")
    ));
    let service = format!("/api/v1/namespaces/{namespace}/services/all");
    eventually("the Service", || bed.kube.read(&service));
    bed.kube.kubectl(&format!(r#"-n {namespace} patch gs all --type=merge -p {{"spec":{{"replicas":0,"stopDelaySeconds":0,"servicePorts":{{"a":81}}}}}}"#));
    until("its new port", || bed.kube.read(&service).unwrap()["spec"]["ports"][0]["port"] == 81);
    bed.kube.kubectl(&format!("-n {namespace} wait gs all --for=condition=Ready --timeout=120s"));
    bed.vanishes(&name);
    assert_eq!(bed.marks(&name).len(), 2);
    bed.ends(&format!("{namespace}/ranks"), "Succeeded");
    until("the quota's status", || {
        bed.kube.kubectl(&format!("-n {namespace} get gpuquota all -o jsonpath={{.status.used.gpu}}")) == "0"
    });
    until("the cron job's run", || {
        !bed.kube.kubectl(&format!("-n {namespace} get gcj all -o jsonpath={{.status.lastSuccessfulTime}}")).is_empty()
    });
    until("the Events", || bed.kube.kubectl(&format!("-n {namespace} get events")).contains("every step succeeded"));
}

#[test]
pub fn the_chart_installs_upgrades_and_uninstalls_and_its_permissions_suffice() {
    let dir = Workdir::default();
    let accounts = format!(
        "file://{}",
        dir.write("accounts", json!({"credentials": [{"principal": "robot", "secret": "pass"}]}).to_string())
    );
    let basic = [
        ("MESOS_AUTHENTICATE_HTTP_FRAMEWORKS", "true"),
        ("MESOS_HTTP_FRAMEWORK_AUTHENTICATORS", "basic"),
        ("MESOS_CREDENTIALS", &accounts),
    ];
    let bed = Testbed::start_in(dir, &basic, &[GPU_AGENT]);
    bed.kube.kubectl("delete crd --all");
    ["ops", "team", "other"].iter().for_each(|name| drop(bed.kube.kubectl(&format!("create namespace {name}"))));
    bed.kube.kubectl("label namespace ops pod-security.kubernetes.io/enforce=restricted");
    bed.kube.kubectl("-n ops create secret generic mesos --from-literal=username=robot --from-literal=password=pass");
    assert_says(helm(&bed, "install gpujob CHART -n ops").unwrap_err(), &["mesos.master is required"]);
    assert_says(helm(&bed, "template CHART --set mesos.mastr=x").unwrap_err(), &["mastr"]);
    // `--reuse-values` leaves a newer value unset. Read as 0, this one would destroy volumes at once.
    let unset = helm(&bed, "template CHART --set mesos.master=x,keepLeakedVolumesHours=null");
    assert_says(unset.unwrap_err(), &["keepLeakedVolumesHours"]);
    let proxy = "template CHART --set mesos.master=x,server.enabled=true,imageProxy.address=images.example:30443";
    assert_says(helm(&bed, proxy).unwrap_err(), &["imageProxy.tlsSecret"]);
    let rest = "imageProxy.tlsSecret=tls,imageProxy.caSecret=ca,imageProxy.allowRegistries={a.example,b.example}";
    let rendered = helm(&bed, &format!("{proxy},{rest}")).unwrap();
    assert_says(
        &rendered,
        &["--image-proxy=images.example:30443", "--allow-registry=a.example,b.example", "targetPort: images"],
    );
    bed.kube.try_kubectl(&["apply", "--dry-run=server", "-f", "-"], &rendered).unwrap();
    let values = format!(
        "--set mesos.master={},mesos.basicAuthSecret=mesos,metrics.host=127.0.0.1,metrics.port={},metrics.dashboard=true,log.level=debug,log.format=json,trustedNamespaces={{default,team}}",
        bed.master.address(),
        free_port()
    );
    helm(&bed, &format!("lint --strict CHART {values}")).unwrap();
    run(Command::new("cp").args(["-r", CHART]).arg(&bed.dir.path), "").unwrap();
    let older = bed.dir.write("gpujob/files/crds.yaml", Testbed::crd().replace("name: Progress", "name: Older"));
    helm(&bed, &format!("install gpujob {} -n ops {values}", older.trim_end_matches("/files/crds.yaml"))).unwrap();
    eventually("the CRDs", || bed.kube.try_kubectl(&["get", "gj,gcj,gs,gpuquota"], ""));
    let mut pod = start_pod(&bed, "gpujob");
    use_every_feature(&bed, "default");
    bed.submit("team/long", "steps: [{name: a, script: 'MARK; HOLD'}]");
    bed.shows("team/long", "Running");
    assert!(pod.terminate().success());

    assert_says(bed.kube.kubectl("get gj -A"), &["OLDER"]);
    helm(&bed, &format!("upgrade gpujob CHART -n ops {values} --set watchNamespaces={{team,other}}")).unwrap();
    until("the newer CRD", || bed.kube.kubectl("get gj -A").contains("PROGRESS"));
    let may = |what: &str| {
        bed.kube
            .try_kubectl(
                &format!("auth can-i --as=system:serviceaccount:ops:gpujob {what}").split(' ').collect::<Vec<_>>(),
                "",
            )
            .is_ok()
    };
    until("the permissions to narrow", || !may("get secrets -n default") && may("get secrets -n team"));
    // The agent is on loopback, so the controller makes no EndpointSlice here.
    assert!(
        may("create endpointslices -n team") && may("delete endpointslices -n team") && may("delete services -n team")
    );
    let mut pod = start_pod(&bed, "gpujob");
    use_every_feature(&bed, "team");
    bed.release("long");
    assert_eq!(bed.ends("team/long", "Succeeded")["steps"][0]["attempts"], 1);
    let log = pod.log();
    assert!(!log.contains("orbidden") && log.lines().all(|line| serde_json::from_str::<Value>(line).is_ok()), "{log}");
    pod.terminate();

    let edit = bed.kube.kubectl(
        "get clusterrole -l rbac.authorization.k8s.io/aggregate-to-edit=true,app.kubernetes.io/name=gpujob -o json",
    );
    assert!(edit.contains("gpucronjobs") && !edit.contains("gpuquotas"));
    let _namespaces = bed.kube.start_controller_manager(&bed.dir);
    bed.kube.kubectl("delete namespace other --timeout=120s");
    let _pod = start_pod(&bed, "gpujob");
    run_another_job(&bed, "team/alone");
    helm(&bed, "uninstall gpujob -n ops").unwrap();
    assert_eq!(bed.status("team/long")["phase"], "Succeeded");
}

#[test]
fn every_flag_has_a_value_and_promtool_accepts_the_rules_and_the_metrics() {
    if !testbed::has(Command::new("promtool").output().is_ok(), "promtool") {
        return;
    }
    let bed = Testbed::start(&[GPU_AGENT]);
    for (program, file) in [("controller", "deployment.yaml"), ("server", "server.yaml")] {
        let read = |file| std::fs::read_to_string(format!("{CHART}/templates/{file}")).unwrap();
        let template = read(file) + &read("_helpers.tpl");
        let help = run(Command::new(built("gpujob")).args([program, "--help"]), "").unwrap();
        let flags = help
            .lines()
            .filter_map(|line| line.trim().trim_start_matches("-n, ").strip_prefix("--")?.split(' ').next());
        // A pod needs no kubeconfig.
        let flags: Vec<&str> = flags.filter(|flag| !["context", "kubeconfig"].contains(flag)).collect();
        assert!(flags.len() > 15 && flags.iter().all(|flag| template.contains(&format!("\"{flag}\""))), "{flags:?}");
    }

    let controller = bed.controller(&[]);
    bed.submit("failed", "steps: [{name: a, script: 'exit 1'}]");
    bed.submit("holding", "steps: [{name: a, script: HOLD, resources: {gpu: 3}}]");
    bed.submit("large", "steps: [{name: a, script: HOLD, resources: {gpu: 9}}]");
    let expected = [
        "gpujob_leader 1",
        "gpujob_mesos_connected 1",
        r#"gpujob_jobs{phase="Failed"} 1"#,
        r#"gpujob_waiting_jobs{reason="NoAgentFits"} 1"#,
        r#"gpujob_gpus_held{job_namespace="default"} 3"#,
        r#"gpujob_attempt_failures_total{reason="ExitCode"} 1"#,
        r#"gpujob_offers_total{answer="used"}"#,
        "gpujob_queue_wait_seconds_count 2",
        "gpujob_launch_latency_seconds_count 2",
    ];
    let metrics = eventually("the metrics", || {
        let text = controller.get("/metrics");
        let used = text.lines().find_map(|line| {
            line.strip_prefix(r#"gpujob_gpu_seconds_total{job_namespace="default"} "#)?.parse::<f64>().ok()
        });
        if expected.iter().all(|line| text.contains(line)) && used > Some(3.0) { Ok(text) } else { Err(text) }
    });
    run(Command::new("promtool").args(["check", "metrics"]), &metrics).unwrap();

    let rendered = helm(&bed, "template CHART -s templates/monitoring.yaml --set mesos.master=x,metrics.prometheusRule=true,metrics.serviceMonitor=true").unwrap();
    let mut rules: Value = rendered
        .split("\n---")
        .map(|text| serde_yaml::from_str::<Value>(text).unwrap())
        .find(|object| object["kind"] == "PrometheusRule")
        .unwrap()["spec"]
        .clone();
    let dashboard: Value =
        serde_json::from_str(&std::fs::read_to_string(format!("{CHART}/files/dashboard.json")).unwrap()).unwrap();
    let queries = dashboard["panels"]
        .as_array()
        .unwrap()
        .iter()
        .map(|panel| json!({"record": format!("panel{}", panel["id"]), "expr": panel["targets"][0]["expr"]}));
    rules["groups"][0]["rules"].as_array_mut().unwrap().extend(queries);
    run(Command::new("promtool").args(["check", "rules", &bed.dir.write("rules.json", rules.to_string())]), "")
        .unwrap();
    check_alert_on_idle_gpus(&bed, &rules);
    let text = rules.to_string();
    text.split(|c: char| !c.is_ascii_lowercase() && c != '_')
        .filter(|word| word.starts_with("gpujob_"))
        .for_each(|name| assert_says(&metrics, &[name]));
}

/// The alert is for a namespace that leaves most of its GPUs idle, and at least one. `rules.json` must hold `rules`.
fn check_alert_on_idle_gpus(bed: &Testbed, rules: &Value) {
    let all = rules["groups"][0]["rules"].as_array().unwrap();
    let rule = all.iter().find(|rule| rule["alert"] == "GpuJobIdleGpus").unwrap();
    let own_labels = rule["expr"].as_str().unwrap().split(['{', '}']).nth(1).unwrap();
    let mut series = Vec::new();
    for (namespace, measured_gpus, idle_gpus) in [("wasteful", 1.0, 1.0), ("large", 64.0, 8.0), ("small", 1.0, 0.7)] {
        for (kind, gpus) in [("measured", measured_gpus), ("idle", idle_gpus)] {
            let name = format!("gpujob_gpu_{kind}_seconds_total{{{own_labels},job_namespace={namespace:?}}}");
            series.push(json!({"series": name, "values": format!("0+{}x180", gpus * 60.0)}));
        }
    }
    let labels = json!({"job_namespace": "wasteful", "severity": "warning"});
    let alert = json!({"exp_labels": labels, "exp_annotations": rule["annotations"]});
    let expect = |time, alerts| json!({"eval_time": time, "alertname": rule["alert"], "exp_alerts": alerts});
    let expected = [expect("1h", json!([])), expect("3h", json!([alert]))];
    let test = json!({"interval": "1m", "input_series": series, "alert_rule_test": expected});
    let file = bed.dir.write("rules-test.json", json!({"rule_files": ["rules.json"], "tests": [test]}).to_string());
    run(Command::new("promtool").args(["test", "rules", &file]), "").unwrap();
}

#[test]
fn the_image_is_built_on_the_debian_release_that_it_runs_on() {
    let dockerfile = include_str!("../../Dockerfile");
    let builder = format!("BUILDER=rust:{}-trixie\n", env!("CARGO_PKG_RUST_VERSION"));
    assert_says(dockerfile, &[&builder, "BASE=gcr.io/distroless/cc-debian13:"]);
}
