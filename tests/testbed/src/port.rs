//! Loopback ports for the servers of a test.

use std::os::fd::AsRawFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener};

use nix::sys::socket::{AddressFamily, SockFlag, SockType, SockaddrIn, bind, setsockopt, socket, sockopt};

/// A port below the kernel's ephemeral range that no other testbed on this machine will pick while this process lives.
pub fn free_port() -> u16 {
    loop {
        let port = fastrand::u16(10_000..30_000);
        let name = SocketAddr::from_abstract_name(format!("gpujob-testbed-{port}")).unwrap();
        if let Ok(claim) = UnixListener::bind_addr(&name)
            && can_bind(port)
        {
            std::mem::forget(claim);
            return port;
        }
    }
}

/// The probe lives on in any child that another thread forks meanwhile, until that child execs. So it must not listen:
/// a reusable socket that is only bound stands in no server's way.
fn can_bind(port: u16) -> bool {
    let probe = socket(AddressFamily::Inet, SockType::Stream, SockFlag::SOCK_CLOEXEC, None).unwrap();
    setsockopt(&probe, sockopt::ReuseAddr, &true).unwrap();
    bind(probe.as_raw_fd(), &SockaddrIn::new(127, 0, 0, 1, port)).is_ok()
}

#[cfg(test)]
mod tests {
    use std::net::TcpListener;
    use std::process::Command;

    use super::*;

    #[test]
    fn a_port_with_a_server_is_not_free() {
        let port = free_port();
        let _server = TcpListener::bind(("127.0.0.1", port)).unwrap();
        assert!(!can_bind(port));
    }

    #[test]
    fn a_free_port_takes_a_server_while_other_threads_start_programs() {
        let refused: Vec<_> = std::thread::scope(|scope| {
            let starters = [(); 4].map(|()| scope.spawn(|| (0..50).for_each(|_| drop(Command::new("true").status()))));
            let ports = std::iter::repeat_with(free_port).take_while(|_| starters.iter().any(|s| !s.is_finished()));
            ports.take(500).filter(|port| TcpListener::bind(("127.0.0.1", *port)).is_err()).collect()
        });
        assert_eq!(refused, [0; 0]);
    }
}
