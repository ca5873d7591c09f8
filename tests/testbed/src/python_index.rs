//! A Python package index on loopback, with tiny wheels that it makes itself.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Arc, Mutex};

use base64::prelude::{BASE64_STANDARD, Engine};

use crate::install::python_tools;
use crate::registry::{SideHost, reply};
use crate::{Workdir, has, run};

/// Debian's interpreter, which every user can run.
pub const PYTHON: &str = "/usr/bin/python3";
pub const USERNAME: &str = "robot";
/// It has characters that are special in a URL and in a netrc file.
pub const PASSWORD: &str = r#"hunter2 /@"\#x"#;

pub fn has_python() -> bool {
    has(Path::new(PYTHON).exists(), "Debian's python3")
}

/// Puts the real uv where every user can run it, and returns that folder.
pub fn uv_folder(dir: &Workdir) -> String {
    let folder = dir.open_folder("uv");
    let (installed, own) = (python_tools().join("bin/uv"), Path::new(&folder).join("uv"));
    if !own.exists() && fs::hard_link(&installed, &own).is_err() {
        fs::copy(installed, own).unwrap();
    }
    folder
}

#[derive(Clone)]
struct Wheel {
    package: String,
    file_name: String,
    path: PathBuf,
    sha256: String,
}

pub struct PythonIndex {
    /// The URL of the simple API.
    pub url: String,
    host: SideHost,
    folder: PathBuf,
    wheels: Arc<Mutex<Vec<Wheel>>>,
    downloads: Arc<Mutex<Vec<String>>>,
}

impl PythonIndex {
    pub fn start(dir: &Workdir) -> Self {
        Self::launch(dir, None)
    }

    /// It needs `USERNAME` and `PASSWORD`.
    pub fn start_with_login(dir: &Workdir) -> Self {
        Self::launch(dir, Some(format!("Basic {}", BASE64_STANDARD.encode(format!("{USERNAME}:{PASSWORD}")))))
    }

    fn launch(dir: &Workdir, login: Option<String>) -> Self {
        let wheels: Arc<Mutex<Vec<Wheel>>> = Arc::default();
        let downloads: Arc<Mutex<Vec<String>>> = Arc::default();
        let (served, counted) = (wheels.clone(), downloads.clone());
        let host = SideHost::scripted(move |head, connection| {
            if login.as_ref().is_some_and(|login| !head.contains(login)) {
                return reply(connection, "401 Unauthorized\r\nWWW-Authenticate: Basic", b"");
            }
            let wheels = served.lock().unwrap().clone();
            let path = head.split(' ').nth(1).unwrap_or_default();
            let links = links(&wheels, path);
            if !links.is_empty() {
                reply(connection, "200 OK\r\nContent-Type: text/html", links.as_bytes());
            } else if let Some(wheel) = wheels.iter().find(|wheel| path == format!("/files/{}", wheel.file_name)) {
                if head.starts_with("GET ") {
                    counted.lock().unwrap().push(wheel.file_name.clone());
                }
                reply(connection, "200 OK", &fs::read(&wheel.path).unwrap());
            } else {
                reply(connection, "404 Not Found", b"");
            }
        });
        let folder = dir.open_folder(&format!("index-{:x}", fastrand::u32(..))).into();
        Self { url: format!("http://{}/simple", host.address), host, folder, wheels, downloads }
    }

    /// Makes and serves a package with one module of the same name, which has `VERSION`. A console script of that name
    /// prints the name and the version. The package also has a module that does not compile. Returns the wheel's path.
    pub fn add(&self, name: &str, version: &str, requirements: &[&str]) -> PathBuf {
        let info = format!("{name}-{version}.dist-info");
        let requires: String = requirements.iter().map(|required| format!("Requires-Dist: {required}\n")).collect();
        let mut files = vec![
            (format!("{name}/__init__.py"), format!("VERSION = '{version}'\ndef main(): print('{name}', VERSION)\n")),
            (format!("{name}/old.py"), "print 'for Python 2'\n".into()),
            (
                format!("{info}/METADATA"),
                format!("Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{requires}"),
            ),
            (format!("{info}/WHEEL"), "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n".into()),
            (format!("{info}/entry_points.txt"), format!("[console_scripts]\n{name} = {name}:main\n")),
        ];
        let record: String = files.iter().map(|(path, _)| format!("{path},,\n")).collect();
        files.push((format!("{info}/RECORD"), format!("{record}{info}/RECORD,,\n")));
        let path = self.folder.join(format!("{name}-{version}-py3-none-any.whl"));
        fs::write(&path, zip(&files)).unwrap();
        self.add_file(&path);
        path
    }

    /// Serves the real wheel of `uv` or `setuptools`, and returns its path.
    pub fn add_real(&self, name: &str) -> PathBuf {
        let mut paths = fs::read_dir(python_tools().join("wheels")).unwrap().map(|entry| entry.unwrap().path());
        let path = paths.find(|path| file_name(path).starts_with(&format!("{name}-"))).unwrap();
        self.add_file(&path);
        path
    }

    pub fn add_file(&self, path: &Path) {
        let file_name = file_name(path);
        // Installers ask for a package by its normalised name.
        let package = file_name.split('-').next().unwrap().to_lowercase().replace(['_', '.'], "-");
        let sha256 = run(Command::new("sha256sum").arg(path), "").unwrap()[..64].into();
        self.wheels.lock().unwrap().push(Wheel { package, file_name, path: path.into(), sha256 });
    }

    /// The name of the file of each download, in order.
    pub fn downloads(&self) -> Vec<String> {
        self.downloads.lock().unwrap().clone()
    }

    /// The heads of the requests that have come, in lower case.
    pub fn requests(&self) -> Vec<String> {
        self.host.requests()
    }
}

fn file_name(path: &Path) -> String {
    path.file_name().unwrap().to_str().unwrap().into()
}

/// The page at `path`, which is empty unless the path is that of a package.
fn links(wheels: &[Wheel], path: &str) -> String {
    wheels
        .iter()
        .filter(|wheel| path == format!("/simple/{}/", wheel.package))
        .map(|Wheel { file_name, sha256, .. }| {
            format!("<a href=\"../../files/{file_name}#sha256={sha256}\">{file_name}</a>\n")
        })
        .collect()
}

/// A ZIP archive of paths and their contents, without compression. Equal files give equal bytes.
fn zip(files: &[(String, String)]) -> Vec<u8> {
    let (mut entries, mut directory) = (Vec::new(), Vec::new());
    for (path, content) in files {
        // Version 2.0, no flags, no compression, and the first moment of 1980.
        let mut header = vec![20, 0, 0, 0, 0, 0, 0, 0, 0x21, 0];
        let size = content.len() as u32;
        header.extend([crc32(content.as_bytes()), size, size, path.len() as u32].map(u32::to_le_bytes).concat());
        let offset = (entries.len() as u32).to_le_bytes();
        directory.extend([b"PK\x01\x02\x14\0", &header[..], &[0; 10], &offset, path.as_bytes()].concat());
        entries.extend([b"PK\x03\x04", &header[..], path.as_bytes(), content.as_bytes()].concat());
    }
    let count = (files.len() as u16).to_le_bytes();
    let place = [directory.len() as u32, entries.len() as u32].map(u32::to_le_bytes).concat();
    [&entries[..], &directory, b"PK\x05\x06\0\0\0\0", &count, &count, &place, &[0; 2]].concat()
}

fn crc32(bytes: &[u8]) -> u32 {
    let mut crc = u32::MAX;
    for &byte in bytes {
        crc ^= u32::from(byte);
        for _ in 0..8 {
            crc = (crc >> 1) ^ (0xEDB8_8320 * (crc & 1));
        }
    }
    !crc
}
