//! `gpujob server` as the chart installs it, and its guards.

use std::fs;
use std::process::Command;

use serde_json::Value;
use sha2::{Digest, Sha256};
use testbed::isolation::with_only_port;
use testbed::{SERVER_API, free_port, run, tool};

use crate::chart::{helm, start_pod};
use crate::harness::*;
use crate::sessions::forward_port;

mod bounds;
mod namespaces;
mod plain_files;

const PROJECT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/tutorial");
const API_SERVICE: &str = "/apis/apiregistration.k8s.io/v1/apiservices/v1.subresources.gpujob.dev";

/// Returns the kubeconfig of an account that has this role in the namespace `team`.
fn user_with_role(bed: &Testbed, role: &str) -> String {
    bed.kube.kubectl(&format!("-n team create serviceaccount {role}"));
    bed.kube.kubectl(&format!("-n team create rolebinding {role} --clusterrole={role} --serviceaccount=team:{role}"));
    let can_read = format!("auth can-i get gpujobs.gpujob.dev -n team --as=system:serviceaccount:team:{role}");
    eventually("the role", || bed.kube.try_kubectl(&can_read.split(' ').collect::<Vec<_>>(), ""));
    bed.kube.kubeconfig_for(bed.kube.port, Some(bed.kube.kubectl(&format!("-n team create token {role}")).trim()))
}

/// A Service of the usual kind leads nowhere without a kubelet.
fn point_service_at_this_machine(bed: &Testbed) {
    bed.kube.kubectl("-n ops delete service gpujob-server");
    bed.kube.kubectl("-n ops create service externalname gpujob-server --external-name=localhost");
    eventually("the server", || bed.kube.read(SERVER_API));
}

fn open_a_shell_and_a_page(bed: &Testbed, editor: &str, viewer: &str) {
    let script = "echo a page >index.html; exec busybox httpd -f -p 127.0.0.1:$GPUJOB_PORT_WEB";
    bed.submit("team/site", &format!("steps: [{{name: a, ports: [web], readiness: {{tcp: {{port: web}}, periodSeconds: 1}}, script: '{script}'}}]"));
    let status = bed.await_status("team/site", |status| status["steps"][0]["tasks"][0]["readiness"]["ready"] == true);
    http_get(status["steps"][0]["tasks"][0]["addresses"]["web"].as_str().unwrap(), "/").unwrap_err();

    let shell = ["-n", "team", "exec", "-i", "site", "--", "sh"];
    assert_eq!(gpujob_as(editor, bed, &shell, "cat index.html; exit 4").exits(4).text(), "a page\n");
    let (_forwarder, address) =
        forward_port(bed, &["--kubeconfig", editor, "-n", "team", "port-forward", "site", "web"]);
    assert_eq!(http_get(&address, "/").unwrap(), "a page\n");

    let assert_refused = |words: &str| {
        let others = ["port-forward site web", "ls site", "cp site:index.html ."];
        let others = others.map(|line| ["-n", "team"].into_iter().chain(line.split(' ')).collect::<Vec<_>>());
        for arguments in others.iter().map(Vec::as_slice).chain([&shell[..]]) {
            assert_says(gpujob_as(viewer, bed, arguments, "").exits(3).stderr, &["Forbidden", words]);
        }
    };
    assert_refused("cannot get resource");
    // The right to read everything is not enough either.
    bed.kube.kubectl("-n team create role reader --verb=get --resource=*.subresources.gpujob.dev");
    bed.kube.kubectl("-n team create rolebinding reader --role=reader --serviceaccount=team:view");
    until("the role", || !gpujob_as(viewer, bed, &shell, "").stderr.contains("cannot get resource"));
    assert_refused("may not create");
}

#[test]
fn a_user_who_reaches_only_the_api_server_gets_code_in_and_results_out_within_their_role() {
    if !testbed::has_root() {
        return;
    }
    let bed = Testbed::start(&[&with_free_ports(GPU_AGENT, 1)]);
    bed.kube.kubectl("delete crd --all");
    let _controller_manager = bed.kube.start_controller_manager(&bed.dir);
    for namespace in ["ops", "team", "other"] {
        bed.kube.kubectl(&format!("create namespace {namespace}"));
    }
    bed.kube.kubectl("label namespace ops pod-security.kubernetes.io/enforce=restricted");
    let values = format!(
        "mesos.master={},metrics.host=127.0.0.1,metrics.port={},server.enabled=true,server.host=127.0.0.1,server.port={},\
         store.url=file://{},store.volume.persistentVolumeClaim.claimName=store,trustedNamespaces={{team,other}}",
        bed.master.address(),
        free_port(),
        free_port(),
        bed.dir.open_folder("store")
    );
    helm(&bed, &format!("install gpujob CHART -n ops --set {values}")).unwrap();
    eventually("the CRDs", || bed.kube.try_kubectl(&["get", "gj,gcj,gpuquota"], ""));
    let pods = ["gpujob", "gpujob-server"].map(|deployment| start_pod(&bed, deployment));
    point_service_at_this_machine(&bed);
    let [editor, viewer] = ["edit", "view"].map(|role| user_with_role(&bed, role));
    bed.submit("other/secret", "steps: [{name: a, script: 'echo secret | tee file'}]");
    bed.ends("other/secret", "Succeeded");
    run(Command::new("cp").args(["-r", PROJECT]).arg(bed.dir.path.join("fit")), "").unwrap();
    let held = format!(
        "import os, time\ndata = b'x' * (100 << 20)\nwhile not os.path.exists('{}/go'): time.sleep(0.1)\n",
        bed.dir.path.display()
    );
    bed.dir.write("fit/train.py", fs::read_to_string(format!("{PROJECT}/train.py")).unwrap() + &held);

    let bed = &bed;
    with_only_port(bed.kube.port, || {
        let run_as = |user: &str, line: &str| gpujob_as(user, bed, &line.split(' ').collect::<Vec<_>>(), "");
        let submit = "-n team run -f fit/job.yaml --upload fit --logs";
        let line = format!("--kubeconfig {editor} {submit}");
        let mut first = gpujob_daemon(bed, "first", &line.split(' ').collect::<Vec<_>>());
        until("the output of the step that runs", || first.log().contains("[train] epoch 20"));
        eventually("its memory", || {
            let usage = run_as(&editor, "-n team top fit -o json").exits(0).json();
            if usage[0]["usedMemoryMiB"].as_u64() > Some(100) { Ok(()) } else { Err(usage) }
        });
        assert_says(run_as(&editor, "-n team logs fit train --direct").exits(3).stderr, &["is unreachable from here"]);
        bed.dir.write("go", "");
        assert_eq!(first.wait().code(), Some(1));
        assert_says(first.log(), &["[report] KeyError: 'intersept'"]);

        bed.dir.write(
            "fit/report.py",
            fs::read_to_string(format!("{PROJECT}/report.py")).unwrap().replace("intersept", "intercept"),
        );
        assert_says(run_as(&editor, submit).exits(0).text(), &["[report] wrote results/"]);
        assert_eq!(column(&bed.status("team/fit"), "attempts"), json!([1, 1, 2]));
        run_as(&editor, "-n team cp fit:results mine").exits(0);
        assert_eq!(files_under(bed, "mine"), ["summary.txt", "tables/line.csv"]);
        assert_eq!(fs::read_to_string(bed.dir.path.join("mine/summary.txt")).unwrap(), "y = 3.0x + 1.0\n");

        assert_eq!(run_as(&viewer, "-n team logs fit prepare").exits(0).text(), "wrote 20000 points\n");
        let results = format!("{SERVER_API}/namespaces/team/gpujobs/fit/results");
        let mut ask = Command::new(testbed::tool("kubectl"));
        assert_says(
            testbed::run(ask.args(["--kubeconfig", &viewer, "get", "--raw", &results]), "").unwrap(),
            &["\"run\":1"],
        );
        assert_says(run_as(&viewer, submit).exits(3).stderr, &["Forbidden", "cannot create resource \"uploads\""]);
        for line in ["logs secret", "ls secret", "cp secret:file .", "top secret", "run -f fit/job.yaml --upload fit"] {
            assert_says(run_as(&editor, &format!("-n other {line}")).exits(3).stderr, &["is forbidden"]);
        }
        open_a_shell_and_a_page(bed, &editor, &viewer);
        let raw = format!("{SERVER_API}/namespaces/other/gpujobs/secret/log?step=a&launch=1");
        assert_says(bed.kube.kubectl(&format!("get --raw {raw}")), &["`gpujob logs`"]);
        assert_says(
            bed.kube.try_kubectl(&["--kubeconfig", &editor, "get", "--raw", &raw], "").unwrap_err(),
            &["Forbidden"],
        );
    });
    for pod in &pods {
        assert!(!pod.log().contains("orbidden"), "{}", pod.log());
    }

    bed.kube.kubectl("delete namespace other --timeout=120s");
    drop(pods);
    assert_says(
        command(bed, "doctor --controller-namespace ops").exits(1).text(),
        &["error    server:", "no namespace"],
    );
    helm(bed, "uninstall gpujob -n ops").unwrap();
    assert_says(bed.kube.read(API_SERVICE).unwrap_err(), &["NotFound"]);
}

/// Returns the status code and the body of a request that does not go through the API server.
fn call_directly(
    bed: &Testbed,
    server: &Server,
    identity: Option<&str>,
    arguments: &[&str],
    path: &str,
) -> (u16, String) {
    let mut curl = Command::new("curl");
    curl.current_dir(&bed.kube.folder).args(["-sk", "--noproxy", "*", "--path-as-is", "-w", "\n%{http_code}"]);
    if let Some(name) = identity {
        curl.args(["--cert", &format!("{name}.crt"), "--key", &format!("{name}.key")]);
    }
    let answer =
        run(curl.args(arguments).arg(format!("https://127.0.0.1:{}{SERVER_API}/namespaces/{path}", server.port)), "")
            .unwrap();
    let (body, code) = answer.rsplit_once('\n').unwrap();
    (code.parse().unwrap(), body.into())
}

const AS_ADMINISTRATOR: [&str; 4] = ["-H", "X-Remote-User: admin", "-H", "X-Remote-Group: system:masters"];

#[test]
fn identity_headers_count_only_from_the_api_server_and_the_caller_is_still_authorized() {
    let (bed, _controller, server) = with_server(&[]);
    command(&bed, "run --name job -- echo secret").exits(0);
    let new_certificate = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 1";
    let signed = "-CA proxy-ca.crt -CAkey proxy-ca.key";
    for (name, arguments) in [
        ("self-signed", "-subj /CN=aggregator".into()),
        ("other-name", format!("-subj /CN=somebody {signed}")),
        ("for-servers", format!("-subj /CN=aggregator {signed} -addext extendedKeyUsage=serverAuth")),
    ] {
        let line = format!("{new_certificate} {arguments} -keyout {name}.key -out {name}.crt");
        run(Command::new(tool("openssl")).args(line.split(' ')).current_dir(&bed.kube.folder), "").unwrap();
    }
    let log = "default/gpujobs/job/log?step=main&launch=1";
    let record = format!("{log}&file=.gpujob.task/log&offset=9");
    assert_eq!(call_directly(&bed, &server, Some("proxy"), &AS_ADMINISTRATOR, &record), (200, "secret\n".into()));
    let upload = format!("default/uploads/sha256:{:064}", 0);
    for (method, path) in [
        ("GET", log),
        ("GET", "default/gpujobs/job/files"),
        ("GET", "default/gpujobs/job/usage"),
        ("POST", "default/uploads"),
        ("GET", &upload),
        ("PUT", &format!("{upload}?part=0&size=1")),
    ] {
        let code = |identity, headers: &[&str]| {
            call_directly(&bed, &server, identity, &[&["-X", method], headers].concat(), path).0
        };
        for identity in [None, Some("self-signed"), Some("other-name"), Some("for-servers")] {
            assert_eq!(code(identity, &AS_ADMINISTRATOR), 401, "{identity:?} {path}");
        }
        assert_eq!(
            [code(Some("proxy"), &[]), code(Some("proxy"), &["-H", "X-Remote-User: nobody"])],
            [401, 403],
            "{path}"
        );
    }
}

#[test]
fn a_request_reaches_only_its_own_jobs_tasks_files_and_uploads() {
    let bed = Testbed::start(&[GPU_AGENT]);
    let store = bed.folder_store();
    let mut controller = bed.controller(&[&store]);
    let server = bed.server(&[&store, "--max-upload=8Mi"]);
    let call = |arguments: &[&str], path: &str| {
        call_directly(&bed, &server, Some("proxy"), &[&AS_ADMINISTRATOR, arguments].concat(), path)
    };
    bed.kube.kubectl("create namespace other");
    bed.dir.write("project/file", "secret");
    command(&bed, "-n other run --name job --upload project -- cat file").exits(0);
    gpujob(&bed, &["run", "--name", "job", "--", "sh", "-c", "ln -s /etc/passwd link; mkfifo pipe"], "").exits(0);
    let theirs = bed.kube.job("other/job").unwrap();
    let (uid, upload) = (theirs["metadata"]["uid"].as_str().unwrap(), theirs["spec"]["upload"].as_str().unwrap());

    assert_nothing_left(&bed.master);
    let read = "files?action=read&step=main&launch=1&size=9";
    for (query, code) in [
        (format!("{read}&path=../../../../{uid}.main.1/runs/latest/file"), 400),
        (format!("{read}&entry=..%2F..%2Fstdout"), 400),
        (format!("{read}&path=/etc/passwd"), 400),
        (format!("{read}&path=/gpujob-workspace/../stderr"), 400),
        (format!("{read}&path=link"), 422),
        (format!("{read}&path=pipe"), 400),
        ("files?action=read&reader=../job".into(), 400),
        ("log?step=main&launch=1&file=../file".into(), 400),
        ("log?step=../../../other&launch=1".into(), 400),
        (format!("log?step=main&launch=1&uid={uid}"), 404),
        ("log?step=main&launch=18446744073709551615&offset=18446744073709551615".into(), 404),
        ("log?step=main&launch=1&offset=18446744073709551615".into(), 200),
        ("log?step=main&launch=1&file=.gpujob.task/log&offset=18446744073709551615".into(), 200),
    ] {
        let answer = call(&[], &format!("default/gpujobs/job/{query}"));
        assert!(answer.0 == code && !answer.1.contains("secret"), "{query}: {answer:?}");
    }
    assert_eq!(call(&[], "default/gpujobs/..%2F..%2Fother%2Fgpujobs%2Fjob/log").0, 400);

    assert_eq!(
        [call(&[], &format!("other/uploads/{upload}")).0, call(&[], &format!("default/uploads/{upload}")).0],
        [200, 404]
    );
    bed.submit("thief", &format!("upload: '{upload}', steps: [{{name: a, script: 'cat file'}}]"));
    assert_says(&bed.shows("thief", "MissingReference")["message"], &["this namespace's store does not have"]);

    let digest = format!("sha256:{:x}", Sha256::digest("right"));
    let create = |size: u64| call(&["-d", &json!({"digest": digest, "size": size}).to_string()], "default/uploads");
    let put = |query: &str, data: &str| {
        call(&["-X", "PUT", "--data-binary", data], &format!("default/uploads/{digest}?{query}")).0
    };
    let only_part = "part=0&size=5";
    assert_eq!((put(only_part, "wrong"), create(5).0), (200, 422));
    assert_eq!(call(&[], &format!("default/uploads/{digest}")).0, 404);
    assert_eq!([create((8 << 20) + 1).0, put("part=0&size=8388609", "right")], [413, 413]);
    assert_eq!(
        [put(only_part, "too long"), put(only_part, "r"), put("part=18446744073709551615&size=5", "")],
        [400; 3]
    );
    assert_eq!(put(only_part, "right"), 200);
    assert_eq!(serde_json::from_str::<Value>(&create(5).1).unwrap()["stored"], true);

    fs::File::create(bed.dir.path.join("project/huge")).unwrap().set_len(1 << 40).unwrap();
    assert_says(
        command(&bed, "run --upload project -- true").exits(3).stderr,
        &["over 8.00 MiB", "such as huge", ".gpujobignore"],
    );

    // Whoever can write status can still aim the server neither at another address nor at another job's task.
    controller.daemon.kill();
    let decoy = Proxy::tcp(bed.agents[0].port);
    let forge = |field: &str, value: &str| {
        let patch = json!([{"op": "replace", "path": format!("/status/steps/0/tasks/0/{field}"), "value": value}]);
        bed.kube
            .try_kubectl(&["patch", "gj", "job", "--subresource=status", "--type=json", "-p", &patch.to_string()], "")
            .unwrap();
    };
    forge("agentAddress", &decoy.address());
    assert_says(command(&bed, "ls job").exits(0).text(), &["pipe"]);
    assert_eq!(decoy.passed_bytes(), 0);
    forge("id", &format!("{uid}.main.1"));
    let listing = command(&bed, "ls job").text();
    assert!(listing.contains("pipe") && !listing.contains("file"), "{listing}");
}
