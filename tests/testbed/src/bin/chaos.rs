//! `cargo chaos`

use clap::Parser;

fn main() {
    let settings = testbed::chaos::Settings::parse();
    testbed::build_workspace();
    testbed::chaos::run(&settings);
}
