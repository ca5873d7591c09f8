fn main() -> std::process::ExitCode {
    gpujob_cli::run()
}
