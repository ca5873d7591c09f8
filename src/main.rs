fn main() -> std::process::ExitCode {
    gpujob::run()
}
