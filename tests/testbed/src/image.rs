//! Small Docker images, built from the machine's static BusyBox into the isolating agents' registry.

use std::path::PathBuf;
use std::process::Command;

use serde_json::{Value, json};

use crate::{Workdir, has, run};

pub const NAME: &str = "busybox";
const BUSYBOX: &str = "/bin/busybox";

pub fn can_build() -> bool {
    let is_static = std::fs::exists(BUSYBOX).unwrap() && run(Command::new("ldd").arg(BUSYBOX), "").is_err();
    has(is_static, "Debian's busybox-static package")
}

/// It has no bash. Its entrypoint is `sh -c`, its directory is `/home`, and it sets `FROM_IMAGE=yes`.
pub fn build(dir: &Workdir) {
    let config = json!({"Env": ["PATH=/bin", "FROM_IMAGE=yes"], "Entrypoint": ["/bin/sh", "-c"], "Cmd": ["true"], "WorkingDir": "/home"});
    build_with(dir, NAME, config);
}

/// BusyBox under another name and configuration.
pub fn build_with(dir: &Workdir, name: &str, config: Value) {
    save(dir, name, config, "");
}

/// `with-SHELL`, whose /bin/sh is this machine's `dash`, `bash` or `busybox`. It has bash in any case.
pub fn build_with_shell(dir: &Workdir, shell: &str) {
    let changes = format!(
        "for program in /bin/bash /bin/dash; do
           cp -L $program bin/; cp -L --parents $(ldd $program | grep -o '/[^ ]*') .
         done
         ln -sf {shell} bin/sh"
    );
    save(dir, &format!("with-{shell}"), json!({"Env": ["PATH=/bin"]}), &changes);
}

/// `python`, which is BusyBox with Debian's python3 and the libraries that uv needs. It has no pip and no `realpath`.
pub fn build_with_python(dir: &Workdir) {
    let changes = "python=$(readlink -f /usr/bin/python3); library=/usr/lib/${python##*/}
         tar -c --exclude='config-*' --exclude=test $python $library 2>/dev/null | tar -x
         ln -s $python bin/python3; rm bin/realpath
         libraries=$(ldd $python $library/lib-dynload/*.so | grep -o '\\s/[^ ]*' | sort -u)
         system=$(dirname $(echo \"$libraries\" | grep /libc.so))
         cp -L --parents $libraries $system/libgcc_s.so.1 $system/libpthread.so.0 $system/librt.so.1 $system/libdl.so.2 .";
    save(dir, "python", json!({"Env": ["PATH=/bin"]}), changes);
}

/// An image that has the file `/busybox` and nothing else.
pub fn build_with_one_program(dir: &Workdir, name: &str) {
    save(dir, name, json!({}), "mv bin/busybox .; rm -r bin etc home tmp");
}

/// Makes BusyBox's file system, runs the shell commands `changes` in it, and returns the path of its archive.
pub(crate) fn layer(dir: &Workdir, changes: &str) -> PathBuf {
    let folder = PathBuf::from(dir.open_folder(&format!("layer-{:x}", fastrand::u64(..))));
    let script = format!(
        "mkdir root; cd root; mkdir bin etc home tmp; chmod 1777 tmp; cp {BUSYBOX} bin/
         for name in $({BUSYBOX} --list | grep -vx busybox); do ln -s busybox bin/$name; done
         {changes}
         tar -cf ../layer.tar ."
    );
    run(Command::new("sh").args(["-ec", &script]).current_dir(&folder), "").unwrap();
    folder.join("layer.tar")
}

/// BusyBox after the shell commands `changes`, in the format of `docker save`.
pub fn save(dir: &Workdir, name: &str, config: Value, changes: &str) {
    let id = format!("{:064x}", fastrand::u128(..));
    dir.write(&format!("image-{id}/{id}/json"), json!({"id": id, "config": config}).to_string());
    dir.write(&format!("image-{id}/{id}/VERSION"), "1.0");
    dir.write(&format!("image-{id}/repositories"), json!({name: {"latest": id}}).to_string());
    let folder = dir.path.join(format!("image-{id}"));
    std::fs::rename(layer(dir, changes), folder.join(&id).join("layer.tar")).unwrap();
    let archive = format!("{}/{name}.tar", dir.open_folder("registry"));
    run(Command::new("tar").args(["-cf", &archive, "."]).current_dir(&folder), "").unwrap();
}
