//! A real etcd, kube-apiserver and Mesos on free loopback ports. It is test equipment, so its failures are panics.

mod bed;
pub mod browser;
pub mod chaos;
mod controller;
mod dashboard;
mod documented;
pub mod glog;
pub mod hollow;
pub mod image;
mod image_proxy;
mod install;
pub mod isolation;
mod kube;
mod mesos;
pub mod nvidia;
mod port;
mod process;
pub mod protobuf;
pub mod proxy;
pub mod python_index;
pub mod recordio;
pub mod registry;
mod s3;
mod server;
pub mod slurm;
mod wait;

pub use bed::Testbed;
pub use controller::Controller;
pub use dashboard::Dashboard;
pub use image_proxy::ImageProxy;
pub use install::{build_workspace, built, cargo, cloudpickle, tool};
pub use kube::{Kube, OLDEST_KUBERNETES, use_newest_kubernetes, use_oldest_kubernetes};
pub use mesos::{Agent, Master, ZooKeeper, real_programs};
pub use port::free_port;
pub use process::{Daemon, Workdir, output, run};
pub use s3::{KEYS as S3_KEYS, S3};
pub use server::{SERVER_API, Server, service_certificate};
pub use wait::{eventually, until, within};

/// Whether this machine has what a test needs. If not, says that the test is skipped, which in CI is a failure.
pub fn has(available: bool, what: &str) -> bool {
    if !available {
        assert!(std::env::var_os("CI").is_none(), "this test needs {what}, and may not be skipped in CI");
        // Straight to the stream, because the test runner hides what a passing test prints.
        let notice = format!("SKIPPED {}: it needs {what}\n", std::thread::current().name().unwrap_or("a test"));
        std::io::Write::write_all(&mut std::io::stderr(), notice.as_bytes()).unwrap();
    }
    available
}

/// For switching users, mounts and the `linux` launcher.
pub fn has_root() -> bool {
    let cgroups = std::path::Path::new("/sys/fs/cgroup/freezer").exists();
    has(nix::unistd::geteuid().is_root() && cgroups, "root and cgroups v1")
}
