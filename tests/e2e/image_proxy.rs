//! Mesos's real puller, through the image proxy, from a real registry. These need root.

use std::process::Command;

use testbed::image;
use testbed::registry::{ARCHITECTURE, Format, Image, PASSWORD, Registry, USERNAME};

use crate::harness::*;

fn cluster() -> Option<Testbed> {
    (testbed::has_root() && image::can_build() && Registry::is_installed()).then(|| Testbed::start(&[]))
}

fn submit(bed: &Testbed, job: &str, image: &str, fields: &str) {
    bed.submit(job, &format!("steps: [{{name: a, image: '{image}', command: [cat, /version], {fields}}}]"));
}

#[track_caller]
fn output_of(bed: &Testbed, job: &str, flags: &[&str]) -> String {
    bed.ends(job, "Succeeded");
    gpujob(bed, &[&["logs", job, "a"], flags].concat(), "").exits(0).text().trim().into()
}

/// Returns the step, which must have failed for its image without spending a retry.
#[track_caller]
fn assert_refused(bed: &Testbed, job: &str, says: &[&str]) -> serde_json::Value {
    let step = bed.ends(job, "Failed")["steps"][0].clone();
    assert_eq!((&step["reason"], &step["retriesUsed"]), (&json!("ImagePullFailed"), &json!(null)), "{step}");
    assert_says(&step["message"], says);
    step
}

#[test]
fn images_of_every_format_run_and_a_missing_one_fails_with_its_cause() {
    let Some(mut bed) = cluster() else { return };
    let tls = certificate(&bed.dir, "registry");
    let registry = Registry::start(&bed.dir, false, Some(&tls));
    let proxy =
        bed.image_proxy_with_tls(&[format!("https://{}", registry.address())], &["--registry-ca-file", &tls[0]]);
    let store = bed.dir.open_folder("images");
    bed.add_isolating_agent(GPU_AGENT, &[proxy.agent_flags(), vec![("MESOS_DOCKER_STORE_DIR", &store)]].concat());
    let _controller = bed.controller_with_image_proxy(&proxy, &["--default-registry", &registry.address()]);

    registry.push(&bed.dir, "python", "3.12", "oci", Format::Oci);
    let docker = registry.push(&bed.dir, "a/b", "1", "docker", Format::Docker);
    let zstd = registry.push(&bed.dir, "zstd", "latest", "zstd", Format::OciWithZstd);
    let platforms = ["riscv64", ARCHITECTURE].map(|architecture| {
        let changes = &format!("echo {architecture} >version");
        registry.push_image(&bed.dir, "many", architecture, &Image { architecture, changes, ..Image::default() })
    });
    let index = registry.push_index(&bed.dir, "many", "1", &platforms);
    let config =
        json!({"Env": ["LD_LIBRARY_PATH=/usr/local/cuda/compat"], "Entrypoint": ["/bin/sh", "-c"], "Labels": null});
    registry.push_image(&bed.dir, "cuda", "1", &Image { config, ..Image::default() });

    let by_digest = format!("{}/a/b@{}", registry.address(), docker.digest);
    let running = [("oci", "python:3.12"), ("docker", &by_digest), ("zstd", "zstd"), (ARCHITECTURE, "many:1")];
    let failing = [
        ("missing", "python:2", "404 Not Found (manifest unknown); check the name and the tag"),
        ("foreign", "many:riscv64", "not built for the agents' platform"),
        ("malformed", "Python", "its name is not of the form"),
    ];
    running.iter().for_each(|(job, image)| submit(&bed, job, image, ""));
    failing.iter().for_each(|(job, image, _)| submit(&bed, job, image, ""));
    bed.submit("entrypoint", "steps: [{name: a, image: 'cuda:1', args: ['echo $LD_LIBRARY_PATH']}]");

    for (job, _) in running {
        assert_eq!(output_of(&bed, job, &[]), job);
    }
    assert_eq!(bed.status(ARCHITECTURE)["steps"][0]["imageDigests"], json!({"many:1": index}));
    assert!(std::fs::exists(format!("{store}/layers/{}", zstd.diff_id)).unwrap());
    assert_eq!(
        output_of(&bed, "entrypoint", &[]),
        "/usr/local/nvidia/lib:/usr/local/nvidia/lib64:/usr/local/cuda/compat"
    );
    for (job, image, says) in failing {
        assert_eq!(assert_refused(&bed, job, &[image, says])["attempts"], 0);
    }
}

#[test]
fn a_login_goes_only_to_allowed_hosts_and_serves_only_its_own_job() {
    let Some(mut bed) = cluster() else { return };
    let unlisted = Registry::start(&bed.dir, false, None);
    let basic = unlisted.twin_with_login(&bed.dir);
    let [(tokens, token_host), (odd_tokens, unlisted_token_host)] =
        ["tokens", "odd-tokens"].map(|repository| unlisted.twin_with_tokens(&bed.dir, repository));
    let [(redirects, blob_host), (odd_redirects, unlisted_blob_host)] =
        [(); 2].map(|()| unlisted.twin_with_redirects(&bed.dir));
    let registries = [&basic, &tokens, &odd_tokens, &redirects, &odd_redirects].map(Registry::address);
    let proxy = bed.image_proxy(&[&registries[..], &[token_host.address.clone(), blob_host.address.clone()]].concat());
    bed.add_isolating_agent(GPU_AGENT, &proxy.agent_flags());
    let controller = bed.controller_with_image_proxy(&proxy, &[]);
    for (secret, password) in [("login", PASSWORD), ("wrong", "not-hunter2")] {
        let entries = registries.iter().map(|host| (host.clone(), json!({"username": USERNAME, "password": password})));
        let config = json!({"auths": serde_json::Map::from_iter(entries)});
        bed.kube.kubectl(&format!("create secret generic {secret} --from-literal=.dockerconfigjson={config}"));
    }

    let private = [("basic", &basic), ("tokens", &tokens), ("redirects", &redirects)];
    let image_of = |name: &str, registry: &Registry| format!("{}/{name}:1", registry.address());
    let digests = private.map(|(name, _)| unlisted.push(&bed.dir, name, "1", name, Format::Oci).digest);
    for (name, registry) in private {
        submit(&bed, name, &image_of(name, registry), "imagePullSecret: login");
    }
    for (name, _) in private {
        assert_eq!(output_of(&bed, name, &[]), name);
    }
    let blob_requests = blob_host.requests();
    assert!(blob_requests.len() == 2 && !blob_requests.concat().contains("authorization"), "{blob_requests:?}");

    // The proxy now has a token and a converted image, and the agent has a copy. None of those serves another caller.
    let mut refusals = Vec::new();
    for ((name, registry), digest) in private.into_iter().zip(digests).take(2) {
        refusals.push((image_of(name, registry), "", "or set an imagePullSecret".to_owned()));
        refusals.push((image_of(name, registry), "imagePullSecret: wrong", "the login in its imagePullSecret".into()));
        let path = format!("127.0.0.1_{}/{name}/{}", registry.port, digest.trim_start_matches("sha256:"));
        for (login, status) in [(&["-u", &format!("{USERNAME}:{PASSWORD}")][..], "200"), (&[], "401")] {
            let mut curl = Command::new("curl");
            curl.args(["-s", "--noproxy", "*", "-o", "/dev/null", "-w", "%{http_code}"]).args(login);
            assert_eq!(
                testbed::run(curl.arg(format!("http://{}/v2/{path}/manifests/latest", proxy.address)), "").unwrap(),
                status
            );
        }
    }
    for (registry, host) in [
        (&unlisted, unlisted.address()),
        (&odd_tokens, format!("http://{}", unlisted_token_host.address)),
        (&odd_redirects, format!("http://{}", unlisted_blob_host.address)),
    ] {
        refusals.push((image_of("basic", registry), "imagePullSecret: login", format!("--allow-registry {host} ")));
    }
    for (number, (image, fields, _)) in refusals.iter().enumerate() {
        submit(&bed, &format!("refused-{number}"), image, fields);
    }
    for (number, (_, _, says)) in refusals.iter().enumerate() {
        assert_refused(&bed, &format!("refused-{number}"), &[says]);
    }
    assert_eq!([unlisted_token_host.requests(), unlisted_blob_host.requests()].concat(), [""; 0]);
    let written = [bed.kube.kubectl("get gj,events -o json"), controller.daemon.log(), proxy.server.daemon.log()];
    assert!(!written.concat().contains(PASSWORD));
}

#[test]
fn a_step_keeps_its_digest_waits_out_an_outage_and_gets_no_altered_layer() {
    let Some(mut bed) = cluster() else { return };
    let mut registry = Registry::start(&bed.dir, false, None);
    let mut proxy = bed.image_proxy(&[registry.address()]);
    let store = bed.dir.open_folder("images");
    bed.add_isolating_agent(GPU_AGENT, &[proxy.agent_flags(), vec![("MESOS_DOCKER_STORE_DIR", &store)]].concat());
    let mut controller = bed.controller_with_image_proxy(&proxy, &["--default-registry", &registry.address()]);
    let old = registry.push(&bed.dir, "trainer", "latest", "old", Format::Oci);

    // Only the time in the gzip header changes, so the layer would still unpack.
    let altered = registry.push(&bed.dir, "altered", "1", "altered", Format::Oci).layer_digest;
    let mut bytes = std::fs::read(registry.blob_file(&altered)).unwrap();
    bytes[4] ^= 1;
    std::fs::write(registry.blob_file(&altered), bytes).unwrap();
    submit(&bed, "altered", "altered:1", "");

    // With one agent, the gang cannot start. Its digest outlasts both the tag and the controller.
    submit(&bed, "gang", "trainer", "nodes: 2");
    bed.await_status("gang", |status| status["steps"][0]["imageDigests"]["trainer"] == old.digest);
    let step = assert_refused(&bed, "altered", &[&altered, "does not match its digest"]);
    assert_eq!(step["infrastructureFailures"], 1);
    assert!(!std::fs::exists(format!("{store}/layers/{altered}")).unwrap());
    registry.push(&bed.dir, "trainer", "latest", "new", Format::Oci);

    proxy.server.daemon.kill();
    registry.daemon.kill();
    restart(&mut controller);
    submit(&bed, "sweep", "trainer", "array: {count: 3, parallelism: 1}");
    assert_says(&bed.shows("sweep", "MissingReference")["message"], &["--image-proxy", "cannot be reached"]);
    proxy.server.daemon.start();
    let complaint = format!("the image proxy cannot reach {}", registry.address());
    bed.await_status("sweep", |status| status["message"].to_string().contains(&complaint));
    registry.daemon.start();
    assert_eq!(output_of(&bed, "sweep", &["--index", "2"]), "new");
    let questions = registry.daemon.log().matches("\"HEAD /v2/trainer/manifests/latest ").count();
    assert!(
        questions <= 3,
        "the gang asks once, and the sweep twice after an outage, but the registry saw {questions}"
    );

    bed.add_isolating_agent(GPU_AGENT, &proxy.agent_flags());
    assert_eq!(["0", "1"].map(|rank| output_of(&bed, "gang", &["--index", rank])), ["old", "old"]);
}
