//! Where a script works, and where its output goes.

use super::directives::Directives;
use super::variables::Variables;
use gpujob_core::api::Workspace;
use gpujob_core::api::quantity::Size;

const DEFAULT_WORKSPACE_SIZE: &str = "10Gi";

/// The working folder that the flags choose, in place of the folder in which sbatch would be called.
#[derive(Clone, Default)]
pub enum Folder {
    #[default]
    Unset,
    Volume(Size),
    Shared(String),
}

pub fn read_workspace(
    directives: &mut Directives,
    folder: &Folder,
    nodes: u32,
    is_array: bool,
    variables: &mut Variables,
) -> Result<Option<Workspace>, String> {
    let chdir = directives.take("chdir");
    variables.set_if_given("SBATCH_CHDIR", chdir.as_ref().map(|directive| &directive.value));
    let absolute = chdir.filter(|directive| directive.value.starts_with('/'));
    if let Some(directive) = &absolute {
        directives.note(directive, "every agent has to mount it, and the controller's --task-user to write in it");
    }
    let size = match folder {
        Folder::Shared(path) => return Ok(Some(Workspace { shared_path: Some(path.clone()), ..Workspace::default() })),
        Folder::Unset if absolute.is_some() => return Ok(None),
        Folder::Unset | Folder::Volume(_) if nodes > 1 => {
            return Err(format!(
                "the {nodes} nodes need a folder that all agents mount; use --shared-path FOLDER for a new folder \
                 within one, or --sbatch=--chdir=FOLDER to work in one as it is"
            ));
        }
        Folder::Volume(size) => size.clone(),
        Folder::Unset => {
            let note = format!(
                "it works in an empty volume of {DEFAULT_WORKSPACE_SIZE}, which `gpujob run --upload .` fills; \
                 --workspace-size and --shared-path choose otherwise"
            );
            directives.note_on_script(note);
            DEFAULT_WORKSPACE_SIZE.into()
        }
    };
    if is_array {
        directives.note_on_script("all tasks run on the volume's agent; to spread them, use --shared-path");
    }
    Ok(Some(Workspace { size: Some(size), ..Workspace::default() }))
}

pub fn read_output(directives: &mut Directives, is_array: bool, variables: &mut Variables) -> Result<(), String> {
    variables.set("SBATCH_OUTPUT", if is_array { "slurm-%A_%a.out" } else { "slurm-%j.out" });
    for (name, variable) in [("output", "SBATCH_OUTPUT"), ("error", "SBATCH_ERROR")] {
        if let Some(directive) = directives.take(name).filter(|directive| !directive.value.is_empty()) {
            variables.set(variable, directive.value);
        }
    }
    if let Some(directive) = directives.take("open-mode") {
        let by_first_letter = |text: &str| match text.chars().next()? {
            'a' | 'A' => Some("append"),
            't' | 'T' => Some("truncate"),
            _ => None,
        };
        variables.set("SBATCH_OPEN_MODE", directive.parse(by_first_letter, "append or truncate")?);
    }
    Ok(())
}
