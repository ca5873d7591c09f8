//! Stands in for Mesos's fetcher, which the Mesos package lacks. It reads local paths and plain HTTP only.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::{Command, ExitCode};

use anyhow::{Context, Result, bail, ensure};
use nix::unistd::{User, chown, geteuid, setgid, setgroups, setuid};
use serde_json::Value;

const TAR_SUFFIXES: [&str; 7] = [".tar", ".tgz", ".tar.gz", ".tbz2", ".tar.bz2", ".txz", ".tar.xz"];

fn main() -> Result<ExitCode> {
    let info: Value = serde_json::from_str(&std::env::var("MESOS_FETCHER_INFO")?)?;
    eprintln!("Fetcher Info: {info}");
    let cache = Path::new(info["cache_directory"].as_str().unwrap_or("."));
    fs::create_dir_all(cache)?;
    if let Some(name) = info["user"].as_str().filter(|_| geteuid().is_root()) {
        let user = User::from_name(name)?.context("no such user")?;
        chown(cache, Some(user.uid), Some(user.gid))?;
        setgroups(&[user.gid])?;
        setgid(user.gid)?;
        setuid(user.uid)?;
    }
    std::env::set_current_dir(info["sandbox_directory"].as_str().context("no sandbox")?)?;
    for item in info["items"].as_array().into_iter().flatten() {
        let uri = item["uri"]["value"].as_str().context("no uri")?;
        if let Err(error) = fetch(uri, item, cache) {
            eprintln!("Failed to fetch '{uri}': {error:#}");
            return Ok(ExitCode::FAILURE);
        }
    }
    Ok(ExitCode::SUCCESS)
}

fn fetch(uri: &str, item: &Value, cache: &Path) -> Result<()> {
    ensure!(!uri.contains(['\\', '\'', '\0']), "Illegal characters in URI");
    let name = item["uri"]["output_file"].as_str().or(uri.rsplit('/').next()).context("no name")?;
    let target = Path::new(".").join(name);
    fs::create_dir_all(target.parent().context("no folder")?)?;
    let cached = item["cache_filename"].as_str().map(|name| cache.join(name));
    let source = cached.as_ref().unwrap_or(&target);
    if item["action"] != "RETRIEVE_FROM_CACHE" {
        download(uri, source)?;
    }
    let executable = item["uri"]["executable"] == true;
    if !executable && item["uri"]["extract"] != false && extract(name, source, &target)? {
        return Ok(());
    }
    if cached.is_some() {
        fs::copy(source, &target)?;
    }
    if executable {
        fs::set_permissions(&target, Permissions::from_mode(0o755))?;
    }
    Ok(())
}

fn download(uri: &str, to: &Path) -> Result<()> {
    match uri.strip_prefix("file://").unwrap_or(uri) {
        path if path.starts_with('/') => drop(fs::copy(path, to)?),
        url if url.starts_with("http://") => {
            let response = ureq::Agent::config_builder().proxy(None).build().new_agent().get(url).call()?;
            ensure!(response.status() == 200, "received HTTP return code {}", response.status());
            std::io::copy(&mut response.into_body().into_reader(), &mut File::create(to)?)?;
        }
        _ => bail!("this stand-in does not support the scheme"),
    }
    Ok(())
}

/// Returns whether it was an archive.
fn extract(name: &str, archive: &Path, target: &Path) -> Result<bool> {
    let status = if TAR_SUFFIXES.iter().any(|suffix| name.ends_with(suffix)) {
        Command::new("tar").arg("-xf").arg(archive).status()?
    } else if name.ends_with(".zip") {
        Command::new("unzip").arg("-oq").arg(archive).status()?
    } else if name.ends_with(".gz") {
        Command::new("gzip").arg("-dc").arg(archive).stdout(File::create(target.with_extension(""))?).status()?
    } else {
        return Ok(false);
    };
    ensure!(status.success(), "Failed to extract archive");
    Ok(true)
}
