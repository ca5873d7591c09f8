//! A small Docker image, built from the machine's static BusyBox into the isolating agents' registry.

use std::process::Command;

use serde_json::json;

use crate::{Workdir, has, run};

pub const NAME: &str = "busybox";
const BUSYBOX: &str = "/bin/busybox";

pub fn can_build() -> bool {
    let is_static = std::fs::exists(BUSYBOX).unwrap() && run(Command::new("ldd").arg(BUSYBOX), "").is_err();
    has(is_static, "Debian's busybox-static package")
}

/// It has no bash. Its entrypoint is `sh -c`, its directory is `/home`, and it sets `FROM_IMAGE=yes`.
pub fn build(dir: &Workdir) {
    let layer = "1".repeat(64);
    let config = json!({"Env": ["PATH=/bin", "FROM_IMAGE=yes"], "Entrypoint": ["/bin/sh", "-c"], "Cmd": ["true"], "WorkingDir": "/home"});
    dir.write(&format!("image/{layer}/json"), json!({"id": layer, "config": config}).to_string());
    dir.write(&format!("image/{layer}/VERSION"), "1.0");
    dir.write("image/repositories", json!({NAME: {"latest": layer}}).to_string());
    let script = format!(
        "mkdir -p root/bin root/etc root/home root/tmp registry; chmod 1777 root/tmp; cp {BUSYBOX} root/bin/
         for name in $({BUSYBOX} --list | grep -vx busybox); do ln -s busybox root/bin/$name; done
         tar -C root -cf image/{layer}/layer.tar .; tar -C image -cf registry/{NAME}.tar ."
    );
    run(Command::new("sh").args(["-ec", &script]).current_dir(&dir.path), "").unwrap();
}
