//! The executor.

mod folder;
mod http;
mod reader;

use std::path::Path;
use std::process::ExitCode;

fn main() -> ExitCode {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    match arguments.split_first() {
        Some((command, rest)) if command == gpujob_contract::reader::COMMAND => reader::run(rest),
        Some((command, [sandbox, task_id])) if command == "prepare" => {
            let contents = serde_json::from_reader(std::io::stdin()).unwrap_or_default();
            let prepared = folder::prepare(Path::new(sandbox), task_id, &contents);
            folder::abandon(Path::new(sandbox), task_id, &contents);
            println!("{:?}", prepared.map(|prepared| (prepared.directory, prepared.kept)));
            ExitCode::SUCCESS
        }
        _ => ExitCode::FAILURE,
    }
}
