//! Which agent a step gets, and what of it.

use std::collections::BTreeSet;

use crate::harness::*;

fn agent_of(bed: &Testbed, task: &serde_json::Value) -> usize {
    bed.agents.iter().position(|agent| task["agentAddress"] == agent.address()).unwrap()
}

fn agents_of(bed: &Testbed, job: &str) -> Vec<usize> {
    bed.ends(job, "Succeeded")["steps"]
        .as_array()
        .unwrap()
        .iter()
        .map(|step| agent_of(bed, &step["tasks"][0]))
        .collect()
}

#[test]
fn attributes_custom_resources_and_roles_choose_the_agent() {
    let mut bed = Testbed::start(&[]);
    bed.add_agent_with(
        "cpus:8;mem:8192;gpus:1;fpga:{a,b,c};gpu_mem:16000",
        &[("MESOS_ATTRIBUTES", "gpu_model:v100;cuda:11.8;racks:[1-3]")],
    );
    bed.add_agent_with(
        "cpus(lab):8;mem(lab):8192;gpus(lab):1",
        &[("MESOS_ATTRIBUTES", "gpu_model:a100;cuda:12.0;link:ib;link:nvlink")],
    );
    let _controller = bed.controller(&["--mesos-role=gpujob", "--mesos-role=lab"]);
    let wishes = [
        ("agentSelector: {gpu_model: a100, hostname: 127.0.0.1}", 1),
        ("constraints: [{attribute: cuda, operator: Lt, values: ['12']}]", 0),
        ("constraints: [{attribute: link, operator: In, values: [nvlink]}]", 1),
        ("constraints: [{attribute: racks, operator: In, values: ['2']}]", 0),
        ("constraints: [{attribute: gpu_model, operator: Matches, values: ['[ah]100']}]", 1),
    ];
    let steps =
        wishes.iter().enumerate().map(|(index, (wish, _))| format!("{{name: s{index}, script: 'true', {wish}}}"));
    bed.submit("job", &format!("steps: [{}]", steps.collect::<Vec<_>>().join(",")));
    assert_eq!(agents_of(&bed, "job"), wishes.map(|(_, agent)| agent));

    for (name, count) in [("two", 2), ("one", 1), ("late", 1)] {
        bed.submit(name, &format!("steps: [{{name: a, resources: {{custom: {{fpga: {count}, gpu_mem: 4000.5}}}}, script: 'echo $GPUJOB_RESOURCE_FPGA >>@DIR/items; MARK; HOLD'}}]"));
        if name != "late" {
            bed.await_marks(name, 1);
        }
    }
    assert_eq!(bed.file("items").trim().split([',', '\n']).collect::<BTreeSet<_>>(), ["a", "b", "c"].into());
    assert_says(&bed.shows("late", "ClusterBusy")["message"], &["1 fpga"]);
    bed.submit("picky", "steps: [{name: a, script: 'true', agentSelector: {gpu_model: h100}}]");
    assert_eq!(
        bed.shows("picky", "NoAgentMatches")["message"],
        "a needs an agent with gpu_model In h100; that holds for 0 of 2"
    );
}

#[test]
fn unfenced_gpus_get_indexes_that_survive_a_restart() {
    let mut bed = Testbed::start(&[]);
    bed.add_agent_with(GPU_AGENT, &[("MESOS_ATTRIBUTES", "gpu_isolation:none")]);
    let mut controller = bed.controller(&[]);
    let start = |name: &str, gpus: u32| {
        let script = "echo \"[${CUDA_VISIBLE_DEVICES?}] [${ROCR_VISIBLE_DEVICES?}]\" >@DIR/$GPUJOB_NAME; MARK; HOLD";
        bed.submit(name, &format!("steps: [{{name: a, resources: {{gpu: {gpus}}}, script: '{script}'}}]"));
        bed.await_marks(name, 1);
        bed.file(name)
    };
    assert_eq!([start("a", 1), start("b", 2), start("none", 0)], ["[0] [0]\n", "[1,2] [1,2]\n", "[] []\n"]);
    assert_eq!(bed.status("b")["steps"][0]["tasks"][0]["devices"], json!([1, 2]));
    bed.release("a");
    bed.ends("a", "Succeeded");
    restart(&mut controller);
    assert_eq!(start("c", 2), "[0,3] [0,3]\n");
}

#[test]
fn small_jobs_are_packed_and_leave_an_agent_whole() {
    let bed = Testbed::start(&["cpus:32;mem:65536;gpus:8"; 2]);
    let _controller = bed.controller(&[]);
    let mut used = BTreeSet::new();
    for index in 0..8 {
        let name = format!("small-{index}");
        bed.submit(&name, "steps: [{name: a, script: 'sleep 999', resources: {gpu: 1}}]");
        used.insert(agent_of(&bed, &bed.shows(&name, "Running")["tasks"][0]));
    }
    assert_eq!(used.len(), 1);
    bed.submit("large", "steps: [{name: a, script: 'true', resources: {gpu: 8}}]");
    bed.ends("large", "Succeeded");
}

#[test]
fn steps_without_gpus_use_gpu_agents_only_when_there_are_no_others_and_leave_room_for_gpu_work() {
    let mut bed = Testbed::start(&["cpus:4;mem:65536;gpus:2"]);
    let _controller = bed.controller(&["--drain-after-seconds=9999"]);
    let spec = "steps: [{name: prep, script: 'true'}, {name: train, script: 'true', resources: {gpu: 1}}, {name: report, script: 'true'}]";
    bed.submit("alone", spec);
    assert_eq!(agents_of(&bed, "alone"), [0, 0, 0]);

    bed.submit("first", "steps: [{name: a, script: HOLD, resources: {gpu: 1, cpu: 2}}]");
    bed.shows("first", "Running");
    bed.submit("second", "steps: [{name: a, script: 'true', resources: {gpu: 1, cpu: 3}}]");
    bed.shows("second", "ClusterBusy");
    bed.submit("greedy", "steps: [{name: a, script: 'true', resources: {cpu: 2}}]");
    assert_says(&bed.shows("greedy", "HeldBack")["message"], &["kept for idle GPUs"]);
    bed.release("first");
    bed.ends("greedy", "Succeeded");

    bed.add_agent(CPU_AGENT);
    bed.submit("mixed", spec);
    assert_eq!(agents_of(&bed, "mixed"), [1, 0, 1]);
}

#[test]
fn a_retry_prefers_another_agent() {
    let bed = Testbed::start(&[CPU_AGENT; 2]);
    let _controller = bed.controller(&[]);
    bed.submit("job", "steps: [{name: a, script: 'exit 1', retries: {limit: 3, backoffSeconds: 0}}]");
    let agents: Vec<_> =
        bed.ends("job", "Failed")["pastAttempts"].as_array().unwrap().iter().map(|task| agent_of(&bed, task)).collect();
    assert!(agents.len() == 4 && agents.windows(2).all(|pair| pair[0] != pair[1]), "{agents:?}");
}

#[test]
fn an_agent_with_maintenance_ahead_gets_only_work_that_ends_before_it() {
    let bed = Testbed::start(&[CPU_AGENT]);
    let start = (std::time::UNIX_EPOCH.elapsed().unwrap().as_secs() + 3600) * 1_000_000_000;
    let window = json!({"machine_ids": [{"hostname": "127.0.0.1", "ip": "127.0.0.1"}], "unavailability": {"start": {"nanoseconds": start}}});
    bed.master.call(&json!({"type": "UPDATE_MAINTENANCE_SCHEDULE", "update_maintenance_schedule": {"schedule": {"windows": [window]}}}));
    let _controller = bed.controller(&[]);
    for (name, limit) in [("endless", ""), ("long", "timeoutSeconds: 7200"), ("short", "timeoutSeconds: 600")] {
        bed.submit(name, &format!("steps: [{{name: a, script: 'true', {limit}}}]"));
    }
    bed.ends("short", "Succeeded");
    ["endless", "long"].iter().for_each(|name| assert_says(&bed.shows(name, "HeldBack")["message"], &["maintenance"]));
}

#[test]
fn an_agent_that_names_its_gpu_vendor_gets_only_that_vendors_variables() {
    let mut bed = Testbed::start(&[]);
    let cases =
        [("amd", "ROCR_VISIBLE_DEVICES=1\n"), ("NVIDIA", "CUDA_DEVICE_ORDER=PCI_BUS_ID\nCUDA_VISIBLE_DEVICES=1\n")];
    for (vendor, _) in cases {
        bed.add_agent_with(GPU_AGENT, &[("MESOS_ATTRIBUTES", &format!("gpu_isolation:none;gpu_vendor:{vendor}"))]);
    }
    let _controller = bed.controller(&[]);
    for (vendor, expected) in cases {
        let step = |script: &str| {
            format!(
                "steps: [{{name: a, resources: {{gpu: 1}}, agentSelector: {{gpu_vendor: {vendor}}}, script: '{script}'}}]"
            )
        };
        let job = vendor.to_lowercase();
        bed.submit(&format!("{job}-first"), &step("HOLD"));
        bed.shows(&format!("{job}-first"), "Running");
        bed.submit(&job, &step("env | grep -e ^CUDA_ -e ^ROCR_ | sort >@DIR/$GPUJOB_NAME"));
        bed.ends(&job, "Succeeded");
        assert_eq!(bed.file(&job), expected);
    }
}
