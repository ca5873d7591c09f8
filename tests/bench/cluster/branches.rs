//! A job whose steps run side by side, beside the same steps in a line.

use serde_json::{Value, json};

use crate::comparison::ROUNDS;
use crate::ours::{Cluster, job, step};
use crate::table::{Table, Target};
use crate::{AGENTS, milliseconds};

const WIDEST: usize = 98;

pub async fn measure(table: &mut Table) {
    let cluster = Cluster::start(AGENTS).await;
    let (mut in_line, mut side_by_side) = (Vec::new(), Vec::new());
    let (mut cpu_of_wide, mut cpu_of_narrow) = (Vec::new(), Vec::new());
    let time = async |name: String, steps: Vec<Value>| {
        let count = steps.len();
        let took = cluster.run(&[job(&name, steps)]).await;
        assert_eq!(cluster.fleet.take_launches().len(), count);
        milliseconds(took)
    };
    // One job takes less CPU time than the kernel counts exactly.
    let cpu_for_each_step = async |name: String, width: usize| {
        let jobs: Vec<Value> =
            (0..10 * WIDEST / width).map(|index| job(&format!("{name}-{index}"), fan(width))).collect();
        cluster.cpu_for(cluster.run(&jobs)).await / (jobs.len() * (width + 2)) as f64
    };
    for round in 0..ROUNDS {
        in_line.push(time(format!("line-{round}"), line(WIDEST)).await);
        side_by_side.push(time(format!("fan-{round}"), fan(WIDEST)).await);
        cpu_of_wide.push(cpu_for_each_step(format!("wide-{round}"), WIDEST).await);
        cpu_of_narrow.push(cpu_for_each_step(format!("narrow-{round}"), WIDEST / 10).await);
    }
    table.compare_rounds(
        "100 steps in a line, ms",
        in_line,
        "98 of them side by side",
        side_by_side,
        Target::AtLeast(5.0),
    );
    table.compare_rounds(
        "98 steps side by side, CPU ms for each",
        cpu_of_wide,
        "a tenth as many",
        cpu_of_narrow,
        Target::AtMost(1.5),
    );
}

fn line(width: usize) -> Vec<Value> {
    (0..width + 2).map(|position| step(&format!("step-{position}"))).collect()
}

/// The steps between the first and the last need only the first.
fn fan(width: usize) -> Vec<Value> {
    let mut steps = line(width);
    let middle: Vec<Value> = steps[1..=width].iter().map(|step| step["name"].clone()).collect();
    for step in &mut steps[1..=width] {
        step["needs"] = json!(["step-0"]);
    }
    steps[width + 1]["needs"] = middle.into();
    steps
}
