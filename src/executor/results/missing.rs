//! Says what is wrong with the path of an artifact that does not exist.

use std::fs;
use std::path::Path;

use super::area::shown;
use crate::folder::tree;

/// `path` is relative to `directory`.
pub fn describe(directory: &Path, path: &Path) -> String {
    if let Ok(target) = fs::read_link(directory.join(path)) {
        return format!("{} is a link to {}, which does not exist", shown(path), shown(&target));
    }
    let nothing = format!("nothing is at {}", shown(path));
    let mut steps = tree::parents(path).into_iter().chain([path]);
    let Some(absent) = steps.find(|step| !tree::exists(&directory.join(step))) else { return nothing };
    let folder = absent.parent().unwrap_or(absent);
    let names = tree::names_in(&directory.join(folder)).unwrap_or_default();
    let wanted = absent.file_name().unwrap_or_default().to_string_lossy();
    let mut near = names.iter().filter(|name| is_near(&wanted, &name.to_string_lossy()));
    match (near.next(), near.next()) {
        (Some(name), None) => format!("{nothing} (did you mean {}?)", shown(&folder.join(name))),
        _ => nothing,
    }
}

/// Whether two names differ only in case, in their extension, or in one or two neighbouring characters.
fn is_near(one: &str, other: &str) -> bool {
    let (one, other) = (one.to_lowercase(), other.to_lowercase());
    if Path::new(&one).file_stem() == Path::new(&other).file_stem() {
        return true;
    }
    let (one, other) = (one.as_bytes(), other.as_bytes());
    let same_start = one.iter().zip(other).take_while(|(left, right)| left == right).count();
    let ends = one[same_start..].iter().rev().zip(other[same_start..].iter().rev());
    let same = same_start + ends.take_while(|(left, right)| left == right).count();
    let different = one.len().max(other.len()) - same;
    different <= 2 && different < same
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_obvious_slip_is_near() {
        for near in ["model.pth", "Model.PT", "modle.pt", "models.pt", "model.safetensors", "model"] {
            assert!(is_near("model.pt", near), "{near}");
        }
        assert!(!is_near("model.pt", "train.py") && !is_near("model.pt", "best.pt") && !is_near("a", "b"));
    }
}
