//! `cargo upgrade-test`: starts jobs under each released controller, and replaces it with this one in mid-step.

mod cluster;
mod first_release;
mod fixtures;
mod output;
mod release;
mod second_release;

use std::path::PathBuf;

use clap::{Parser, ValueEnum};
use cluster::Cluster;
use release::Release;

/// Builds the released commits, starts jobs under each, and upgrades while they run
#[derive(Parser)]
struct Flags {
    /// Only this release
    #[arg(long, value_name = "COMMIT")]
    from: Option<Release>,
    /// Instead of upgrading, save what the release has stored into this folder
    #[arg(long, requires = "from", value_name = "FOLDER")]
    save_fixtures: Option<PathBuf>,
}

fn main() {
    let flags = Flags::parse();
    testbed::build_workspace();
    for release in flags.from.map_or(Release::value_variants().to_vec(), |only| vec![only]) {
        let cluster = start_jobs(release);
        match &flags.save_fixtures {
            Some(folder) => fixtures::save(&cluster, folder),
            None => upgrade_and_finish(cluster, release),
        }
    }
}

/// Returns when every job has come to rest under the released program.
fn start_jobs(release: Release) -> Cluster {
    let program = release.program();
    println!("Starting jobs under {}", release.commit());
    let mut cluster = Cluster::start(program, release >= Release::Second);
    first_release::submit(&cluster);
    cluster.start_daemons(&[]);
    let mut running_tasks = first_release::await_rest(&cluster);
    if release >= Release::Second {
        second_release::submit(&cluster);
        running_tasks += second_release::await_rest(&cluster);
    }
    testbed::until("every task to run", || cluster.running_tasks().len() == running_tasks);
    cluster
}

fn upgrade_and_finish(mut cluster: Cluster, release: Release) {
    println!("Upgrading the CRDs and the programs");
    cluster.upgrade();
    output::check_while_running(&cluster, release);
    cluster.let_tasks_end();
    output::check_after_end(&cluster, release);
    let mut expected_marks = first_release::finish(&cluster);
    if release >= Release::Second {
        expected_marks.extend(second_release::finish(&mut cluster));
    }
    let mut marks = cluster.marks();
    marks.sort();
    expected_marks.sort();
    assert_eq!(marks, expected_marks);
    cluster.delete_everything();
    println!("Every job of {} carried on, and nothing ran again", release.commit());
}
