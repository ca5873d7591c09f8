//! `cargo upgrade-test`: starts jobs under the released controller, and replaces it with this one in mid-step.

mod release;
mod scenario;

use std::path::PathBuf;

use clap::Parser;
use scenario::Scenario;

/// Builds the released commit, starts jobs under it, and upgrades while they run
#[derive(Parser)]
struct Flags {
    /// Instead of upgrading, save what the release has stored into this folder
    #[arg(long, value_name = "FOLDER")]
    save_fixtures: Option<PathBuf>,
}

fn main() {
    let flags = Flags::parse();
    testbed::build_workspace();
    let released_program = release::build();
    println!("Starting jobs under {}", release::COMMIT);
    let mut scenario = Scenario::start(&released_program);
    if let Some(folder) = flags.save_fixtures {
        return scenario.save_fixtures(&folder);
    }
    println!("Upgrading the CRDs and the controller");
    scenario.upgrade();
    scenario.finish();
    println!("Every job carried on, and nothing ran again");
}
