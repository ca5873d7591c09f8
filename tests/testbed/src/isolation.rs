//! Gives a test a network or mounts of its own. Both need root.

use std::io;
use std::net::{Shutdown, TcpListener, TcpStream};
use std::process::Command;
use std::sync::mpsc;

use nix::sched::{CloneFlags, unshare};

use crate::run;

/// Runs `work` on a thread whose network, and that of every program it starts, has only this loopback port.
pub fn with_only_port<T: Send>(port: u16, work: impl FnOnce() -> T + Send) -> T {
    let (sender, receiver) = mpsc::channel::<TcpListener>();
    // A socket stays in the network in which it was made, so this thread accepts inside and connects outside.
    std::thread::spawn(move || {
        for inside in receiver.recv().unwrap().incoming().flatten() {
            let Ok(outside) = TcpStream::connect(("127.0.0.1", port)) else { continue };
            pass_on(inside.try_clone().unwrap(), outside.try_clone().unwrap());
            pass_on(outside, inside);
        }
    });
    let isolated = || {
        unshare(CloneFlags::CLONE_NEWNET).unwrap();
        run(Command::new("busybox").args(["ip", "link", "set", "lo", "up"]), "").unwrap();
        sender.send(TcpListener::bind(("127.0.0.1", port)).unwrap()).unwrap();
        work()
    };
    std::thread::scope(|scope| scope.spawn(isolated).join().unwrap())
}

fn pass_on(mut from: TcpStream, mut to: TcpStream) {
    to.set_nodelay(true).ok();
    std::thread::spawn(move || {
        io::copy(&mut from, &mut to).ok();
        to.shutdown(Shutdown::Write).ok();
    });
}

/// Mounts a file system of this size, which only this thread and the programs that it starts from now on can see.
pub fn mount_small_disk(folder: &str, size: &str) {
    unshare(CloneFlags::CLONE_NEWNS).unwrap();
    run(Command::new("mount").args(["--make-rprivate", "/"]), "").unwrap();
    run(Command::new("mount").args(["-t", "tmpfs", "-o", &format!("size={size}"), "small", folder]), "").unwrap();
}

/// The address that `with_own_network` has besides loopback. Kubernetes publishes no loopback address.
pub const OWN_ADDRESS: &str = "10.99.0.1";

/// Runs `work` on a thread whose network, and that of every program it starts, reaches nothing else.
pub fn with_own_network(work: impl FnOnce() + Send) {
    // Installing the testbed needs the usual network.
    crate::tool("etcd");
    let isolated = || {
        unshare(CloneFlags::CLONE_NEWNET).unwrap();
        run(Command::new("busybox").args(["ip", "link", "set", "lo", "up"]), "").unwrap();
        run(Command::new("busybox").args(["ip", "address", "add", &format!("{OWN_ADDRESS}/32"), "dev", "lo"]), "")
            .unwrap();
        work();
    };
    std::thread::scope(|scope| scope.spawn(isolated).join().unwrap());
}
