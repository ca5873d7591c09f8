//! Past use: how it is counted, and what it does to the order.

use serde_json::json;

use super::{Cluster, job};

fn stored_gpu_seconds(cluster: &Cluster) -> u64 {
    let days = cluster.stored.history.gpu_seconds.values();
    days.flat_map(|namespaces| namespaces.values()).flat_map(|models| models.values()).sum()
}

#[test]
fn every_gpu_second_is_counted_once_wherever_a_restart_falls() {
    for restart_at in (1..90).step_by(4) {
        let mut cluster = Cluster::new(1);
        cluster.submit("long", 80, job(2, json!({})));
        cluster.submit("short", 7, job(1, json!({})));
        cluster.pass(restart_at);
        cluster.restart();
        cluster.pass(120 - restart_at);
        let held: u64 = cluster.runs.iter().map(|run| run.gpus * u64::from(run.ends - run.started)).sum();
        assert_eq!(stored_gpu_seconds(&cluster), held, "a restart at {restart_at}");
    }
}

#[test]
fn an_idle_cluster_writes_no_history() {
    let mut cluster = Cluster::new(1);
    cluster.start("job", 5, job(1, json!({})));
    cluster.pass(30);
    let writes = cluster.history_writes;
    cluster.restart();
    cluster.pass(300);
    assert_eq!(cluster.history_writes, writes);
}

#[test]
fn the_lighter_user_goes_first_unless_past_use_is_turned_off() {
    for (has_half_life, refuses_history, first) in
        [(true, false, "light"), (true, true, "light"), (false, false, "heavy")]
    {
        let mut cluster = Cluster::with(1, |config| {
            config.scheduling.share_half_life.take_if(|_| !has_half_life);
        });
        cluster.refuses_history = refuses_history;
        cluster.start("a/past", 100, job(4, json!({})));
        cluster.submit("a/heavy", 100, job(4, json!({})));
        cluster.pass(70);
        if !refuses_history {
            cluster.restart();
        }
        cluster.submit("b/light", 100, job(4, json!({})));
        cluster.await_start(first, 40);
    }
}

#[test]
fn a_history_that_is_deleted_is_written_again_from_memory() {
    let mut cluster = Cluster::new(1);
    cluster.start("job", 100, job(1, json!({})));
    cluster.pass(70);
    cluster.stored = Default::default();
    cluster.pass(70);
    assert_eq!(stored_gpu_seconds(&cluster), 100);
}
