/// `build.rs` builds the executor, and only for Linux.
#[cfg(target_os = "linux")]
static EXECUTOR: Option<&[u8]> = Some(include_bytes!(concat!(env!("OUT_DIR"), "/gpujob-executor")));
#[cfg(not(target_os = "linux"))]
static EXECUTOR: Option<&[u8]> = None;

fn main() -> std::process::ExitCode {
    gpujob_cli::run(EXECUTOR)
}
