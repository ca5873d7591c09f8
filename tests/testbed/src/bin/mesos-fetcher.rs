//! Stands in for Mesos's fetcher, which the Mesos package lacks. It reads local paths and plain HTTP only.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

use anyhow::{Context, Result, bail, ensure};
use nix::unistd::{User, chown, geteuid, setgid, setgroups, setuid};
use serde_json::Value;
use testbed::glog::{self, info};

const TAR_SUFFIXES: [&str; 7] = [".tar", ".tgz", ".tar.gz", ".tbz2", ".tar.bz2", ".txz", ".tar.xz"];

fn main() -> Result<ExitCode> {
    let order: Value = serde_json::from_str(&std::env::var("MESOS_FETCHER_INFO")?)?;
    info("fetcher.cpp:561", format!("Fetcher Info: {order}"));
    let cache = Path::new(order["cache_directory"].as_str().unwrap_or("."));
    fs::create_dir_all(cache)?;
    if let Some(name) = order["user"].as_str().filter(|_| geteuid().is_root()) {
        let user = User::from_name(name)?.context("no such user")?;
        chown(cache, Some(user.uid), Some(user.gid))?;
        setgroups(&[user.gid])?;
        setgid(user.gid)?;
        setuid(user.uid)?;
    }
    let sandbox = order["sandbox_directory"].as_str().context("no sandbox")?;
    for item in order["items"].as_array().into_iter().flatten() {
        let uri = item["uri"]["value"].as_str().context("no uri")?;
        info("fetcher.cpp:458", format!("Fetching URI '{uri}'"));
        match fetch(uri, item, cache, Path::new(sandbox)) {
            Ok(path) => info("fetcher.cpp:617", format!("Fetched '{uri}' to '{}'", path.display())),
            Err(error) => {
                glog::write('E', "fetcher.cpp:614", &format!("EXIT with status 1: Failed to fetch '{uri}': {error:#}"));
                return Ok(ExitCode::FAILURE);
            }
        }
    }
    info("fetcher.cpp:622", format!("Successfully fetched all URIs into '{sandbox}'"));
    Ok(ExitCode::SUCCESS)
}

fn fetch(uri: &str, item: &Value, cache: &Path, sandbox: &Path) -> Result<PathBuf> {
    ensure!(!uri.contains(['\\', '\'', '\0']), "Illegal characters in URI");
    let name = item["uri"]["output_file"].as_str().or(uri.rsplit('/').next()).context("no name")?;
    let target = sandbox.join(name);
    fs::create_dir_all(target.parent().context("no folder")?)?;
    let cached = item["cache_filename"].as_str().map(|name| cache.join(name));
    let source = cached.as_ref().unwrap_or(&target);
    if cached.is_none() {
        info("fetcher.cpp:289", format!("Fetching '{uri}' directly into the sandbox directory"));
    }
    if item["action"] != "RETRIEVE_FROM_CACHE" {
        download(uri, source)?;
    }
    let executable = item["uri"]["executable"] == true;
    if !executable && item["uri"]["extract"] != false {
        if extract(source, sandbox)? {
            return Ok(target);
        }
        let notice = "Copying instead of extracting resource from URI with 'extract' flag, because it does not seem to be an archive";
        glog::write('W', "fetcher.cpp:331", &format!("{notice}: {uri}"));
    }
    if cached.is_some() {
        fs::copy(source, &target)?;
    }
    if executable {
        fs::set_permissions(&target, Permissions::from_mode(0o755))?;
    }
    Ok(target)
}

fn download(uri: &str, to: &Path) -> Result<()> {
    let path = uri.strip_prefix("file://").unwrap_or(uri);
    if path.starts_with('/') {
        let status = Command::new("cp").arg(path).arg(to).status()?;
        ensure!(status.success(), "cp failed with status: {}", status.into_raw());
    } else if uri.starts_with("http://") {
        info("fetcher.cpp:174", format!("Downloading resource from '{uri}' to '{}'", to.display()));
        let client = ureq::Agent::config_builder().proxy(None).http_status_as_error(false).build().new_agent();
        let response = client.get(uri).call().context("Error downloading resource")?;
        let code = response.status().as_u16();
        ensure!(code == 200, "Error downloading resource, received HTTP return code {code}");
        std::io::copy(&mut response.into_body().into_reader(), &mut File::create(to)?)?;
    } else if ["https://", "ftp://", "ftps://"].iter().any(|scheme| uri.starts_with(scheme)) {
        bail!("this stand-in does not support the scheme");
    } else {
        bail!("Failed to create HDFS client: Hadoop client is not available, exit status: 32512");
    }
    Ok(())
}

/// Returns whether it was an archive. As in the real fetcher, a cached file is judged by its name in the cache.
fn extract(archive: &Path, sandbox: &Path) -> Result<bool> {
    let name = archive.display().to_string();
    let failure = format!("Failed to extract archive '{name}' to '{}'", sandbox.display());
    let mut command;
    if TAR_SUFFIXES.iter().any(|suffix| name.ends_with(suffix)) {
        let names = Command::new("tar").args(["--quoting-style=literal", "-tf", &name]).output()?.stdout;
        ensure!(
            names.is_ascii(),
            "{failure}: Failed to read archive header: Pathname can't be converted from UTF-8 to current locale."
        );
        command = Command::new("tar");
        command.args(["--no-same-owner", "--no-same-permissions", "-xf", &name]);
    } else if name.ends_with(".zip") {
        command = Command::new("unzip");
        command.args(["-oq", &name]);
    } else if name.ends_with(".gz") {
        let unpacked = File::create(sandbox.join(archive.file_stem().context("no name")?))?;
        let status = Command::new("gunzip").args(["-d", "-c"]).stdin(File::open(archive)?).stdout(unpacked).status()?;
        ensure!(status.success(), "Failed to extract '{name}': 'gunzip -d -c' failed: exited with status 1");
        return Ok(true);
    } else {
        return Ok(false);
    }
    ensure!(command.current_dir(sandbox).output()?.status.success(), "{failure}: Unrecognized archive format");
    Ok(true)
}
