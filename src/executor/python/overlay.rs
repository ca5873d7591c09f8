//! Makes a task's own virtual environment, which is mostly links to an environment's files.
//!
//! The description comes from a step, so its paths are never opened. They are only compared with the paths that a walk
//! of the files finds, and the walk follows no link.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, BufWriter, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, symlink};
use std::path::{Path, PathBuf};

use gpujob_contract::python::{
    DESCRIPTION_FILE, DIRECTORY_PLACEHOLDER, Description, ENVIRONMENT_PLACEHOLDER, MAX_DESCRIPTION_BYTES,
};
use gpujob_contract::sandbox::BYTECODE_FOLDER;

use super::interpreter::Interpreter;
use crate::folder::store::damaged;
use crate::folder::tree::{self, At};

/// A template is read into memory, and a task's limit can be as low as 128 MiB.
const MAX_TEMPLATE_BYTES: u64 = 16 << 20;
const PROGRAMS: &str = "bin";
const CONFIGURATION_FILE: &str = "pyvenv.cfg";

pub struct Overlay<'a> {
    /// The environment's files.
    pub files: &'a Path,
    /// Where the virtual environment is made.
    pub folder: &'a Path,
    /// The program's working directory.
    pub directory: &'a Path,
    pub interpreter: &'a Interpreter,
    /// A package's folder is one link. Otherwise each of its files is a link, which takes longer to make.
    pub links_folders: bool,
}

/// The description's paths, relative to the environment.
struct Layout {
    templates: BTreeSet<PathBuf>,
    site_packages: PathBuf,
}

impl Overlay<'_> {
    pub fn create(&self) -> io::Result<()> {
        let layout = Layout::read(self.files)?;
        self.create_bare()?;
        let mut unseen_templates = layout.templates.clone();
        let mut has_site_packages = false;
        let mut unread_folders = vec![PathBuf::new()];
        while let Some(folder) = unread_folders.pop() {
            has_site_packages |= folder == layout.site_packages;
            let source_folder = self.files.join(&folder);
            for entry in fs::read_dir(&source_folder).at("read", &source_folder)? {
                let entry = entry.at("read", &source_folder)?;
                let (source, path) = (entry.path(), folder.join(entry.file_name()));
                let (kind, target) = (entry.file_type().at("read", &source)?, self.folder.join(&path));
                let is_template = kind.is_file() && unseen_templates.remove(&path);
                // What `create_bare` has made stays, and of that only `bin` is a folder.
                if (folder == Path::new("") || folder == Path::new(PROGRAMS)) && tree::exists(&target) {
                    if kind.is_dir() && path == Path::new(PROGRAMS) {
                        unread_folders.push(path);
                    }
                } else if is_template {
                    self.fill_in(&source, &target)?;
                } else if kind.is_dir() && (!self.links_folders || layout.needs_real_folder(&path)) {
                    fs::create_dir(&target).at("create", &target)?;
                    unread_folders.push(path);
                } else if kind.is_symlink() {
                    symlink(fs::read_link(&source).at("read", &source)?, &target).at("create", &target)?;
                } else if !layout.is_bytecode_of_template(&path) {
                    symlink(&source, &target).at("create", &target)?;
                }
            }
        }
        match unseen_templates.first() {
            Some(template) => Err(damaged(&format!("it has no file {}", template.display()))),
            None if !has_site_packages => Err(damaged(&format!("it has no folder {}", layout.site_packages.display()))),
            None => Ok(()),
        }
    }

    /// Makes what ties a virtual environment to its interpreter.
    fn create_bare(&self) -> io::Result<()> {
        let Interpreter { platform, path: interpreter } = self.interpreter;
        let programs = self.folder.join(PROGRAMS);
        fs::create_dir_all(&programs).at("create", &programs)?;
        for name in BTreeSet::from(platform.program_names()) {
            symlink(interpreter, programs.join(name)).at("write to", &programs)?;
        }
        symlink("lib", self.folder.join("lib64")).at("write to", self.folder)?;
        let home = interpreter.parent().unwrap_or(interpreter).as_os_str().as_bytes();
        let configuration = [b"home = ", home, b"\ninclude-system-site-packages = false\n"].concat();
        fs::write(self.folder.join(CONFIGURATION_FILE), configuration).at("write to", self.folder)
    }

    fn fill_in(&self, template: &Path, target: &Path) -> io::Result<()> {
        let text = read_bounded(template, MAX_TEMPLATE_BYTES)?;
        let mode = template.metadata().at("read", template)?.mode() & 0o777 | 0o200;
        let values = [(ENVIRONMENT_PLACEHOLDER, self.folder), (DIRECTORY_PLACEHOLDER, self.directory)];
        let write = || {
            let mut file = BufWriter::new(File::options().write(true).create_new(true).mode(mode).open(target)?);
            let mut rest = &text[..];
            while let Some(first) = rest.first() {
                let (written, consumed) = match values.iter().find(|(name, _)| rest.starts_with(name.as_bytes())) {
                    Some((name, value)) => (value.as_os_str().as_bytes(), name.len()),
                    None => (std::slice::from_ref(first), 1),
                };
                file.write_all(written)?;
                rest = &rest[consumed..];
            }
            file.flush()
        };
        write().at("write", target)
    }
}

impl Layout {
    fn read(files: &Path) -> io::Result<Self> {
        let file = files.join(DESCRIPTION_FILE);
        if !file.symlink_metadata().is_ok_and(|metadata| metadata.is_file()) {
            return Err(damaged(&format!("it has no file {DESCRIPTION_FILE}")));
        }
        let Ok(description) = serde_json::from_slice::<Description>(&read_bounded(&file, MAX_DESCRIPTION_BYTES)?)
        else {
            return Err(damaged(&format!("its {DESCRIPTION_FILE} cannot be read")));
        };
        let within =
            |path: &String| tree::within(Path::new(path)).ok_or_else(|| damaged(&format!("{path} is outside it")));
        let mut templates = BTreeSet::new();
        for path in &description.templates {
            templates.insert(within(path)?);
        }
        Ok(Self { templates, site_packages: within(&description.site_packages)? })
    }

    /// Only packages' folders are links, so that an installer can add a package with its scripts, data and bytecode.
    fn needs_real_folder(&self, folder: &Path) -> bool {
        let is_in_site_packages = folder.parent().is_some_and(|parent| parent.starts_with(&self.site_packages));
        let next_template = self.templates.range(folder.to_owned()..).next();
        !is_in_site_packages
            || folder.ends_with(BYTECODE_FOLDER)
            || next_template.is_some_and(|template| template.starts_with(folder))
    }

    /// Such bytecode has the placeholders, and Python may not compare it with its source.
    fn is_bytecode_of_template(&self, path: &Path) -> bool {
        let Some(folder) = path.parent() else { return false };
        let module = path.file_prefix().unwrap_or(OsStr::new(""));
        folder.ends_with(BYTECODE_FOLDER)
            && self.templates.contains(&folder.with_file_name(module).with_extension("py"))
    }
}

fn read_bounded(path: &Path, max_bytes: u64) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(path).and_then(|file| file.take(max_bytes + 1).read_to_end(&mut bytes)).at("read", path)?;
    if bytes.len() as u64 > max_bytes {
        return Err(damaged(&format!("its {} is too large", path.file_name().unwrap_or_default().display())));
    }
    Ok(bytes)
}

#[cfg(test)]
mod tests {
    use std::fs::Permissions;
    use std::os::unix::fs::PermissionsExt;

    use serde_json::json;
    use testbed::Workdir;

    use super::*;

    const PLATFORM: &str = "cpython-3.12-x86_64-musl";

    fn create(templates: &[&str], site_packages: &str, links_folders: bool) -> (Workdir, io::Result<()>) {
        let dir = Workdir::default();
        let description = json!({"platform": PLATFORM, "templates": templates, "site_packages": site_packages});
        dir.write("files/gpujob.json", description.to_string());
        for name in [
            "pyvenv.cfg",
            "bin/python",
            "bin/tool",
            "bin/native",
            "share/man/page",
            "lib/site/finder.py",
            "lib/site/__pycache__/finder.cpython-312.pyc",
            "lib/site/__pycache__/six.cpython-312.pyc",
            "lib/site/numpy/core.py",
            "lib/site/own.dist-info/url.json",
        ] {
            let file = dir.write(&format!("files/{name}"), "@@GPUJOB_ENVIRONMENT@/a @GPUJOB_DIRECTORY@@GPUJOB_");
            fs::set_permissions(file, Permissions::from_mode(if name.starts_with("bin") { 0o555 } else { 0o444 }))
                .unwrap();
        }
        symlink("bin", dir.path.join("files/alias")).unwrap();
        let created = Overlay {
            files: &dir.path.join("files"),
            folder: &dir.path.join("overlay"),
            directory: Path::new("/project/@GPUJOB_ENVIRONMENT@"),
            interpreter: &Interpreter { platform: PLATFORM.to_owned().try_into().unwrap(), path: "/opt/bin/py".into() },
            links_folders,
        }
        .create();
        (dir, created)
    }

    /// The files and links. A link to the same path in the environment's files ends with `@`.
    fn listing(dir: &Workdir) -> Vec<String> {
        let overlay = dir.path.join("overlay");
        let found = tree::Walk::new(&overlay).map(Result::unwrap).filter(|(_, metadata)| !metadata.is_dir());
        let lines = found.map(|(path, metadata)| match fs::read_link(overlay.join(&path)) {
            Ok(target) if target == dir.path.join("files").join(&path) => format!("{}@", path.display()),
            Ok(target) => format!("{} -> {}", path.display(), target.display()),
            Err(_) => format!("{} {:o}", path.display(), metadata.mode() >> 6 & 7),
        });
        Vec::from_iter(BTreeSet::from_iter(lines))
    }

    #[test]
    fn templates_are_filled_in_and_the_rest_is_linked() {
        let templates = ["./bin/tool", "lib/site/finder.py", "lib/site/own.dist-info/url.json", "pyvenv.cfg"];
        for (links_folders, package) in [(true, "lib/site/numpy@"), (false, "lib/site/numpy/core.py@")] {
            let (dir, created) = create(&templates, "lib/site", links_folders);
            created.unwrap();
            let expected = [
                "alias -> bin",
                "bin/native@",
                "bin/python -> /opt/bin/py",
                "bin/python3 -> /opt/bin/py",
                "bin/python3.12 -> /opt/bin/py",
                "bin/tool 7",
                "gpujob.json@",
                "lib/site/__pycache__/six.cpython-312.pyc@",
                "lib/site/finder.py 6",
                package,
                "lib/site/own.dist-info/url.json 6",
                "lib64 -> lib",
                "pyvenv.cfg 6",
                "share/man/page@",
            ];
            assert_eq!(listing(&dir), expected);
            let overlay = dir.path.join("overlay");
            let read = |name| fs::read_to_string(overlay.join(name)).unwrap();
            assert_eq!(read("bin/tool"), format!("@{}/a /project/@GPUJOB_ENVIRONMENT@@GPUJOB_", overlay.display()));
            assert_eq!(read("pyvenv.cfg"), "home = /opt/bin\ninclude-system-site-packages = false\n");
        }
    }

    #[test]
    fn a_description_cannot_lead_outside_or_through_a_link() {
        for (template, site_packages, words) in [
            ("../files/bin/tool", "lib/site", "../files/bin/tool is outside it"),
            ("/bin/tool", "lib/site", "/bin/tool is outside it"),
            ("alias/tool", "lib/site", "it has no file alias/tool"),
            ("alias", "lib/site", "it has no file alias"),
            ("share", "lib/site", "it has no file share"),
            ("bin/tool", "../site", "../site is outside it"),
            ("bin/tool", "alias", "it has no folder alias"),
        ] {
            let error = create(&[template], site_packages, true).1.unwrap_err().to_string();
            assert!(error.contains(words), "{error}");
        }
    }
}
