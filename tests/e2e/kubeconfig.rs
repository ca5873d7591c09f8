//! Kubernetes is found wherever kubectl finds it.

use std::process::Command;

use serde_json::Value;
use testbed::{built, free_port, run, tool};

use crate::harness::*;

#[test]
fn whatever_kubeconfig_kubectl_takes_works() {
    let bed = Testbed::start(&[]);
    bed.submit("job", "steps: [{name: a, script: x}]");
    let real = &bed.kube.kubeconfig;
    let config: Value = serde_json::from_str(&std::fs::read_to_string(real).unwrap()).unwrap();
    let yaml = serde_yaml::to_string(&config).unwrap();
    let changed = |name: &str, pointer: &str, value: Value| {
        let mut config = config.clone();
        *config.pointer_mut(pointer).unwrap() = value;
        bed.dir.write(name, config.to_string())
    };
    let part = |name: &str, fields: &[&str]| {
        bed.dir.write(name, Value::from_iter(fields.iter().map(|field| (*field, config[field].clone()))).to_string())
    };
    let credential = json!({"apiVersion": "client.authentication.k8s.io/v1", "kind": "ExecCredential", "status": config["users"][0]["user"]});
    let plugin = json!({"exec": {"apiVersion": credential["apiVersion"], "interactiveMode": "Never", "command": "echo", "args": [credential.to_string()]}});
    let blank = "apiVersion: v1\nclusters: null\ncontexts: null\ncurrent-context: \"\"\nkind: Config\npreferences: {}\nusers: null\n";
    let utf16: Vec<u8> = format!("\u{feff}{yaml}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let lists = [
        format!("{}/missing:{real}", bed.dir.path.display()),
        format!(":{real}::{real}:"),
        format!("{}:{real}", bed.dir.write("empty", "")),
        format!("{}:{real}", bed.dir.write("comment", "# nothing yet\n")),
        format!("{}:{real}", bed.dir.write("blank", blank)),
        format!("{}:{}", part("where", &["clusters", "contexts"]), part("who", &["users", "current-context"])),
        bed.dir.write("windows", format!("\u{feff}{}", yaml.replace('\n', "\r\n"))),
        bed.dir.write("powershell", utf16),
        changed("namespace", "/contexts/0/context/namespace", json!("")),
        changed("slash", "/clusters/0/cluster/server", json!(format!("https://127.0.0.1:{}/", bed.kube.port))),
        changed("plugin", "/users/0/user", plugin),
    ];
    let ask = |program, arguments: &[&str], list: &str| {
        let mut command = Command::new(program);
        command.args(arguments).args(["--kubeconfig", "", "--context", ""]);
        run(command.env("KUBECONFIG", list).env("HOME", bed.dir.open_folder("home")), "")
    };
    for list in &lists {
        ask(tool("kubectl"), &["get", "gj", "job"], list).unwrap();
        assert_says(
            ask(built("gpujob"), &["status", "job"], list).unwrap_or_else(|error| error + list),
            &["default/job"],
        );
    }
    assert_says(
        ask(built("gpujob"), &["status"], "/no/such/file").unwrap_err(),
        &["/no/such/file", "no such file exists"],
    );
}

#[test]
fn the_controller_starts_from_a_pods_own_configuration() {
    if !testbed::has_root() {
        return;
    }
    let bed = Testbed::start(&[CPU_AGENT]);
    bed.kube.kubectl("create namespace ops");
    crate::chart::helm(&bed, "install gpujob CHART -n ops --set mesos.master=x,installCrds=false").unwrap();
    bed.dir.write("account/token", bed.kube.kubectl("-n ops create token gpujob").trim());
    bed.dir.write("account/namespace", "ops");
    bed.dir.write("account/ca.crt", std::fs::read(bed.kube.authority()).unwrap());
    // The mounts are seen by the controller alone, as they would be in a pod.
    let mount = "mount -t tmpfs pod /var/run; mkdir -p /var/run/secrets/kubernetes.io
        cp -r account /var/run/secrets/kubernetes.io/serviceaccount; exec \"$@\"";
    let mut pod = Command::new("unshare");
    pod.args(["--mount", "sh", "-ec", mount, "sh"]).arg(built("gpujob")).current_dir(&bed.dir.path);
    pod.args(["controller", "--mesos-master", &bed.master.address()]);
    pod.arg(format!("--metrics-address=127.0.0.1:{}", free_port()));
    pod.env_remove("KUBECONFIG").env("HOME", bed.dir.open_folder("home"));
    pod.env("KUBERNETES_SERVICE_HOST", "127.0.0.1").env("KUBERNETES_SERVICE_PORT", bed.kube.port.to_string());
    let _pod = bed.dir.daemon("pod", pod);
    run_another_job(&bed, "job");
    assert_says(bed.kube.kubectl("-n ops get lease,configmap -o name"), &["/gpujob\n", "configmap/gpujob-framework"]);
}
