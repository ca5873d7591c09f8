//! A step whose agent must pull its image, through the image proxy and straight from the registry.

use std::time::Instant;

use serde_json::json;
use testbed::registry::{Format, Image, Registry};
use testbed::{Controller, Testbed, eventually};

use crate::ours::job;
use crate::table::{Table, Target};
use crate::usage;

const ROUNDS: usize = 3;
const SIZES_MB: [usize; 2] = [50, 500];

pub fn measure(table: &mut Table) {
    crate::build_stand_ins();
    let [mut direct, mut proxied] = [(); 2].map(|()| Testbed::start_with_own_api_server(&[], &[]));
    let registry = Registry::start(&direct.dir, false, None);
    let proxy = proxied.image_proxy_with_tls(&[registry.address()], &[]);
    let resources = "cpus:4;mem:4096;disk:100000";
    direct.add_isolating_agent(resources, &[("MESOS_DOCKER_REGISTRY", &format!("http://{}", registry.address()))]);
    proxied.add_isolating_agent(resources, &proxy.agent_flags());
    let _controllers: [Controller; 2] = [direct.controller(&[]), proxied.controller_with_image_proxy(&proxy, &[])];
    for megabytes in SIZES_MB {
        let (mut ours, mut ours_with_zstd, mut theirs) = (Vec::new(), Vec::new(), Vec::new());
        for round in 0..ROUNDS {
            // Each image has other bytes, so no agent has its layer. In hexadecimal, they compress to about half.
            let changes = &format!("openssl rand -hex {megabytes}000000 | head -c {megabytes}000000 >data");
            let push = |kind: &str, format: Format| {
                let name = format!("{kind}-{megabytes}-{round}");
                registry.push_image(&direct.dir, &name, "1", &Image { format, changes, ..Image::default() });
                name
            };
            let (gzip, zstd) = (push("gzip", Format::Docker), push("zstd", Format::OciWithZstd));
            theirs.push(seconds_to_run(&direct, &registry, &gzip));
            ours.push(seconds_to_run(&proxied, &registry, &gzip));
            ours_with_zstd.push(seconds_to_run(&proxied, &registry, &zstd));
        }
        let work = format!("A new image of {megabytes} MB through the proxy, s");
        table.compare_rounds(&work, ours, "direct", theirs.clone(), Target::None);
        table.compare_rounds("  with zstd", ours_with_zstd, "direct with gzip", theirs, Target::None);
        table.state(
            "  the server's peak memory, MB",
            usage::peak_megabytes(&proxy.server.daemon),
            Target::AtMost(100.0),
        );
    }
}

fn seconds_to_run(bed: &Testbed, registry: &Registry, name: &str) -> f64 {
    let image = format!("{}/{name}:1", registry.address());
    let manifest = job(name, [json!({"name": "a", "image": image, "command": ["test", "-s", "/data"]})]);
    let start = Instant::now();
    bed.kube.apply_job(name, &json!(manifest).to_string());
    let status = eventually("the job to end", || {
        let status = bed.kube.job(name)?["status"].clone();
        if status["completionTime"].is_string() { Ok(status) } else { Err(status.to_string()) }
    });
    assert_eq!(status["phase"], "Succeeded", "{status:#}");
    start.elapsed().as_secs_f64()
}
