//! How a step gets the agent's GPU driver, under Mesos's real `gpu/nvidia` isolator. These tests need root.

use testbed::registry::{Image, Registry};
use testbed::{image, nvidia};

use crate::gpu_fence::fenced_cluster;
use crate::harness::*;

const MARKED: [&str; 2] = ["PATH=/bin", "NVIDIA_VISIBLE_DEVICES=all"];

fn submit(bed: &Testbed, job: &str, fields: &str) {
    bed.submit(job, &format!("steps: [{{name: a, resources: {{gpu: 1}}, {fields}}}]"));
}

fn printed_by(bed: &Testbed, job: &str) -> String {
    bed.ends(job, "Succeeded");
    command(bed, &format!("logs {job} a --direct")).text()
}

#[test]
fn the_hosts_driver_comes_before_an_images_own_and_an_image_that_cannot_load_it_does_not_start() {
    let Some((bed, _gpus)) = fenced_cluster(4) else { return };
    let _controller = bed.controller(&[]);
    let with_glibc = nvidia::add_load_cuda();
    image::save(&bed.dir, "compat", json!({"Env": MARKED}), &(with_glibc.clone() + &nvidia::add_compat_driver()));
    image::save(&bed.dir, "unmarked", json!({"Env": ["PATH=/bin"]}), &with_glibc);
    image::save(&bed.dir, "musl", json!({"Env": MARKED}), "mkdir lib; touch lib/ld-musl-x86_64.so.1");
    image::save(&bed.dir, "no-libc", json!({"Env": MARKED}), &format!("{with_glibc} find . -name libc.so.6 -delete"));

    let own_paths = "env: [{name: PATH, value: /bin}, {name: LD_LIBRARY_PATH, value: /usr/local/cuda/compat}]";
    submit(&bed, "compat", "image: compat, command: [load-cuda]");
    submit(&bed, "own-paths", &format!("image: compat, {own_paths}, script: 'load-cuda; nvidia-smi -L | wc -l'"));
    bed.submit("no-gpu", "steps: [{name: a, image: unmarked, script: 'echo ${LD_LIBRARY_PATH-unset}'}]");
    let refusals = [("unmarked", "--image-proxy"), ("musl", "Alpine"), ("no-libc", "libc.so.6")];
    for (image, _) in refusals {
        submit(&bed, image, &format!("image: {image}, script: 'true'"));
    }
    assert_eq!(printed_by(&bed, "compat"), "host driver\n");
    assert_eq!(printed_by(&bed, "own-paths"), "host driver\n1\n");
    assert_eq!(printed_by(&bed, "no-gpu"), "unset\n");
    for (job, fix) in refusals {
        let step = &bed.ends(job, "Failed")["steps"][0];
        assert_eq!((&step["reason"], &step["attempts"]), (&json!("NoDriver"), &json!(1)), "{step:#}");
        assert_says(&step["message"], &[fix]);
    }
}

#[test]
fn through_the_proxy_an_oci_image_without_marks_gets_the_hosts_driver_also_as_an_entrypoint() {
    if !testbed::has_root() || !image::can_build() || !Registry::is_installed() {
        return;
    }
    let mut bed = Testbed::start(&[]);
    let registry = Registry::start(&bed.dir, false, None);
    let proxy = bed.image_proxy(&[registry.address()]);
    bed.add_fenced_agent(4, &proxy.agent_flags());
    let _controller = bed.controller_with_image_proxy(&proxy, &["--default-registry", &registry.address()]);
    let with_compat = nvidia::add_load_cuda() + &nvidia::add_compat_driver();
    for (image, variables, changes) in [
        ("plain", &["PATH=/bin"][..], &nvidia::add_load_cuda()),
        ("compat", &["PATH=/bin", "LD_LIBRARY_PATH=/usr/local/cuda/compat"], &with_compat),
    ] {
        let config = json!({"Env": variables, "Entrypoint": ["/bin/load-cuda"]});
        registry.push_image(&bed.dir, image, "1", &Image { config, changes, ..Image::default() });
        submit(&bed, &format!("{image}-command"), &format!("image: '{image}:1', command: [load-cuda]"));
        submit(&bed, &format!("{image}-entrypoint"), &format!("image: '{image}:1'"));
    }
    for job in ["plain-command", "plain-entrypoint", "compat-command", "compat-entrypoint"] {
        assert_eq!(printed_by(&bed, job), "host driver\n", "{job}");
    }
}
