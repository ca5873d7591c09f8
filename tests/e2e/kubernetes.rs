//! Deletion, outdated CRDs and watches that die.

use crate::harness::*;

const HELD: &str = "steps: [{name: a, script: 'MARK; HOLD'}]";
const QUEUED: &str = "steps: [{name: a, script: 'true', resources: {gpu: 9}}]";

fn await_finalizer(bed: &Testbed, name: &str) {
    until("the finalizer", || bed.kube.job(name).unwrap()["metadata"]["finalizers"] == json!(["gpujob.dev/mesos"]));
}

#[test]
fn a_namespace_with_jobs_in_every_state_can_be_deleted() {
    let bed = Testbed::start(&[CPU_AGENT]);
    let (_controller, _namespaces) = (bed.controller(&[]), bed.kube.start_controller_manager(&bed.dir));
    bed.kube.kubectl("create namespace team");
    bed.submit("team/queued", QUEUED);
    bed.submit("team/running", HELD);
    bed.submit("team/invalid", "steps: [{name: a}]");
    bed.submit("team/finished", "workspace: {size: 10Mi}, steps: [{name: a, script: 'true'}]");
    bed.ends("team/finished", "Succeeded");
    bed.ends("team/invalid", "Failed");
    await_finalizer(&bed, "team/running");
    bed.kube.kubectl("delete namespace team --timeout=120s");
    assert_nothing_left(&bed.master);
}

#[test]
fn with_the_master_away_only_jobs_that_hold_something_wait_and_orphans_are_killed_later() {
    let bed = Testbed::start(&[CPU_AGENT]);
    let link = Proxy::tcp(bed.master.port);
    let mut controller = bed.controller_for(&link.address(), &[]);
    bed.submit("queued", QUEUED);
    for name in ["running", "forced"] {
        bed.submit(name, HELD);
        bed.await_marks(name, 1);
        await_finalizer(&bed, name);
    }
    link.cut();
    bed.kube.kubectl("delete gj queued running forced --wait=false");
    bed.vanishes("queued");
    let status = bed.await_status("running", |status| status["message"].to_string().contains("no Mesos master"));
    assert_says(&status["message"], &["deletion waits for a on 127.0.0.1 to end"]);

    controller.daemon.kill();
    bed.kube.kubectl(r#"patch gj forced --type=merge -p {"metadata":{"finalizers":null}}"#);
    assert_eq!(bed.master.tasks().len(), 2);
    link.mend();
    controller.daemon.start();
    bed.vanishes("running");
    assert_nothing_left(&bed.master);
}

#[test]
fn a_refused_finalizer_is_told_once_and_leaves_the_status_alone() {
    // ValidatingAdmissionPolicy is not in 1.29.
    testbed::use_newest_kubernetes();
    let bed = Testbed::start(&[CPU_AGENT]);
    bed.kube.apply(
        "---\n{apiVersion: admissionregistration.k8s.io/v1, kind: ValidatingAdmissionPolicy, metadata: {name: frozen}, spec: {
           matchConstraints: {resourceRules: [{apiGroups: [gpujob.dev], apiVersions: [v1], operations: [UPDATE], resources: [gpujobs]}]},
           validations: [{expression: 'false'}]}}\n---\n\
         {apiVersion: admissionregistration.k8s.io/v1, kind: ValidatingAdmissionPolicyBinding, metadata: {name: frozen},
           spec: {policyName: frozen, validationActions: [Deny]}}",
    );
    bed.submit("job", HELD);
    until("the policy to apply", || {
        bed.kube.try_kubectl(&["label", "gj", "job", "a=b", "--dry-run=server"], "").is_err()
    });
    let _controller = bed.controller(&[]);
    let told = || bed.kube.kubectl("get events").matches("the finalizer cannot be changed").count();
    until("the Event", || told() > 0);
    bed.release("job");
    assert!(bed.ends("job", "Succeeded")["revision"].as_u64().unwrap() < 8 && told() == 1);
}

fn outdate_crd(bed: &Testbed) {
    let field = "/spec/versions/0/schema/openAPIV3Schema/properties/status/properties/steps/items/properties/tasks";
    bed.kube.kubectl(&format!(r#"patch crd gpujobs.gpujob.dev --type=json -p [{{"op":"remove","path":"{field}"}}]"#));
    until("the older schema", || bed.kube.try_kubectl(&["explain", "gj.status.steps.tasks"], "").is_err());
}

#[test]
fn under_an_outdated_crd_nothing_is_launched_and_the_job_says_why() {
    let bed = Testbed::start(&[CPU_AGENT]);
    outdate_crd(&bed);
    let _controller = bed.controller(&[]);
    bed.submit("job", "steps: [{name: a, script: MARK}]");
    assert_says(&bed.shows("job", "CrdOutdated")["message"], &["status.steps.tasks", "gpujob crd"]);
    until("an offer to be declined", || bed.master.metric("master/messages_decline_offers") > 0.0);
    assert_eq!(bed.marks("job").len(), 0);
    bed.kube.install_crd(Testbed::crd());
    bed.ends("job", "Succeeded");
}

#[test]
pub fn a_task_that_an_outdated_crd_hides_is_neither_killed_nor_repeated() {
    let bed = Testbed::start(&[CPU_AGENT]);
    let mut controller = bed.controller(&[]);
    bed.submit("job", HELD);
    bed.shows("job", "Running");
    await_finalizer(&bed, "job");
    controller.daemon.terminate();
    outdate_crd(&bed);
    until("the task to be hidden", || bed.status("job")["steps"][0]["tasks"].is_null());
    controller.daemon.start();
    until("the warning", || bed.kube.kubectl("get events").contains("outdated CRD may be hiding"));
    until("the census", || bed.master.metric("master/messages_reconcile_tasks") >= 2.0);
    bed.kube.install_crd(Testbed::crd());
    bed.release("job");
    bed.ends("job", "Succeeded");
    assert_eq!(bed.marks("job"), ["a:1"]);
}

#[test]
fn an_outdated_crd_drops_nothing_even_without_leave_to_read_it() {
    let bed = Testbed::start(&[CPU_AGENT]);
    bed.kube.kubectl("create namespace gpujob");
    crate::chart::helm(&bed, "install gpujob CHART -n gpujob --set mesos.master=x,installCrds=false").unwrap();
    bed.kube.kubectl("delete clusterrolebinding gpujob:gpujob:cluster");
    let token = bed.kube.kubectl("-n gpujob create token gpujob");
    outdate_crd(&bed);
    let kubeconfig = bed.kube.kubeconfig_for(bed.kube.port, Some(token.trim()));
    let controller = Controller::start(&bed.dir, &kubeconfig, &bed.master.address(), &["--namespace=gpujob"]);
    bed.submit(
        "job",
        "workspace: {size: 10Mi}, steps: [{name: a, script: MARK, envFrom: [{secretRef: {name: a, optional: true}}]}]",
    );
    until("the refusal to be told", || bed.kube.kubectl("get events").contains("status cannot be stored"));
    assert_eq!(bed.marks("job").len(), 0);
    bed.kube.install_crd(Testbed::crd());
    bed.ends("job", "Succeeded");
    bed.kube.kubectl("delete gj job --timeout=120s");
    assert_eq!(bed.marks("job"), ["a:1"]);
    let log = controller.daemon.log();
    assert!(log.lines().all(|line| !line.contains("forbidden") || line.contains("cannot read the CRD")), "{log}");
}

#[test]
fn a_watch_that_falls_silent_or_expires_is_replaced() {
    let mut bed = Testbed::start(&[CPU_AGENT]);
    let api = Proxy::tcp(bed.kube.port);
    let kubeconfig = bed.kube.kubeconfig_for(api.port, None);
    let controller =
        Controller::start(&bed.dir, &kubeconfig, &bed.master.address(), &["--lease-duration-seconds=3600"]);
    for name in ["cancelled", "removed"] {
        bed.submit(name, HELD);
        bed.shows(name, "Running");
        await_finalizer(&bed, name);
    }
    api.silence();
    bed.patch("cancelled", json!({"suspend": true}));
    run_another_job(&bed, "created");
    bed.await_status("cancelled", |status| status["phase"] == "Suspended");

    // A restarted API server has forgotten the changes that the watch would resume from, and answers 410.
    api.cut();
    bed.kube.kubectl(r#"patch gj removed --type=merge -p {"metadata":{"finalizers":null}}"#);
    bed.kube.kubectl("delete gj removed");
    bed.kube.apiserver().kill();
    bed.kube.apiserver().start();
    eventually("the API server", || bed.kube.jobs());
    api.mend();
    run_another_job(&bed, "later");
    assert_nothing_left(&bed.master);
    assert_says(controller.daemon.log(), &["too old resource version"]);
}

#[test]
fn throttled_writes_wait_as_they_are_told_and_never_cost_the_lease() {
    // 1.29 refuses a priority level without shares.
    testbed::use_newest_kubernetes();
    let bed = Testbed::start(&[CPU_AGENT]);
    bed.kube.kubectl("create namespace gpujob");
    crate::chart::helm(&bed, "install gpujob CHART -n gpujob --set mesos.master=x,installCrds=false").unwrap();
    let token = bed.kube.kubectl("-n gpujob create token gpujob");
    let kubeconfig = bed.kube.kubeconfig_for(bed.kube.port, Some(token.trim()));
    let flags = ["--namespace=gpujob", "--lease-duration-seconds=15"];
    let mut controller = Controller::start(&bed.dir, &kubeconfig, &bed.master.address(), &flags);
    run_another_job(&bed, "before");

    // All that the account asks goes to a priority level without a seat, but for what the chart has put first.
    bed.kube.apply(
        "---\n{apiVersion: flowcontrol.apiserver.k8s.io/v1, kind: PriorityLevelConfiguration, metadata: {name: closed},
           spec: {type: Limited, limited: {nominalConcurrencyShares: 0, borrowingLimitPercent: 0, limitResponse: {type: Reject}}}}\n---\n\
         {apiVersion: flowcontrol.apiserver.k8s.io/v1, kind: FlowSchema, metadata: {name: closed}, spec: {
           priorityLevelConfiguration: {name: closed}, matchingPrecedence: 500,
           rules: [{subjects: [{kind: ServiceAccount, serviceAccount: {namespace: gpujob, name: gpujob}}],
             resourceRules: [{apiGroups: ['*'], resources: ['*'], verbs: [get, create, update, patch], namespaces: ['*']}]}]}}",
    );
    let refusals = || {
        let metrics = bed.kube.kubectl("get --raw /metrics");
        let closed = metrics
            .lines()
            .filter(|line| line.starts_with("apiserver_flowcontrol_rejected_requests_total{flow_schema=\"closed\""));
        closed.map(|line| line.rsplit(' ').next().unwrap().parse::<u64>().unwrap()).sum::<u64>()
    };
    // Such a level still admits one request at a time, so one whose body never arrives takes that place.
    let hold =
        "mkfifo body; while :; do \"$0\" create --raw /apis/gpujob.dev/v1/namespaces/default/gpujobs -f - <>body; done";
    let mut holder = std::process::Command::new("sh");
    holder.args(["-c", hold]).arg(testbed::tool("kubectl")).env("KUBECONFIG", &kubeconfig).current_dir(&bed.dir.path);
    until("the level to be in use", || {
        drop(bed.kube.try_kubectl(&["--kubeconfig", &kubeconfig, "get", "gj", "before"], ""));
        bed.kube.kubectl("get --raw /metrics").contains("dispatched_requests_total{flow_schema=\"closed\"")
    });
    let _holder = bed.dir.daemon("holder", holder);
    until("the level to close", || {
        drop(bed.kube.try_kubectl(&["--kubeconfig", &kubeconfig, "--request-timeout=1s", "get", "gj", "before"], ""));
        refusals() > 0
    });
    let (before, start) = (refusals(), std::time::Instant::now());
    let jobs: Vec<String> = (0..40).map(|index| format!("job-{index}")).collect();
    bed.kube.apply(
        &jobs
            .iter()
            .map(|name| bed.manifest(name, "steps: [{name: a, script: MARK, resources: {cpu: 0.1}}]"))
            .collect::<String>(),
    );
    let mut renewals = std::collections::BTreeSet::new();
    eventually("more renewals than one Lease lasts for", || {
        renewals.insert(bed.kube.kubectl("-n gpujob get lease gpujob -o jsonpath={.spec.renewTime}"));
        if renewals.len() > 10 { Ok(()) } else { Err(renewals.len()) }
    });
    // Sixteen writes and an Event are under way at once, and each Retry-After is a second at least.
    let refused = refusals() - before;
    assert!(refused > 0 && refused <= 18 * (start.elapsed().as_secs() + 1), "{refused} in {:?}", start.elapsed());

    bed.kube.kubectl("delete flowschema closed");
    for name in &jobs {
        bed.ends(name, "Succeeded");
        assert_eq!(bed.marks(name), ["a:1"]);
    }
    assert!(controller.leads() && !controller.daemon.log().contains("could not be renewed"));
}
