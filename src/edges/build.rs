fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=mesos/protocol/wire.proto");
    Ok(prost_build::Config::new().compile_fds(protox::compile(["wire.proto"], ["mesos/protocol"])?)?)
}
