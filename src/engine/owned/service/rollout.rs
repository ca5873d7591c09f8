//! Which replicas to retire and how many to create, so that a service gets to its spec within its bounds.

use gpujob_core::plan::service::Bounds;

/// Ordered from the least useful replica to the most useful.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stage {
    Ended,
    NotRunning,
    Unready,
    Ready,
    /// The replica is published, and has been ready for `minReadySeconds`.
    Available,
}

/// A replica that is not being retired yet.
#[derive(Clone, Copy)]
pub struct Standing {
    pub is_current: bool,
    pub stage: Stage,
}

/// Returns the positions in `staying` of the replicas to retire. Among equally useful replicas, the last is retired
/// first.
pub fn to_retire(staying: &[Standing], bounds: Bounds) -> Vec<usize> {
    let mut by_use: Vec<usize> = (0..staying.len()).rev().collect();
    by_use.sort_by_key(|position| staying[*position].stage);
    let (mut current, old): (Vec<usize>, Vec<usize>) =
        by_use.into_iter().partition(|position| staying[*position].is_current);
    let excess = current.len().saturating_sub(bounds.replicas);
    let mut retired: Vec<usize> = current.drain(..excess).collect();

    // Old replicas count towards the minimum whether or not they are available. Otherwise a bad edit would replace
    // every old replica that is unready for a moment.
    let is_available = |position: &&usize| staying[**position].stage == Stage::Available;
    let least_available = bounds.replicas.saturating_sub(bounds.max_unavailable);
    let old_needed = least_available.saturating_sub(current.iter().filter(is_available).count());
    retired.extend(&old[..old.len().saturating_sub(old_needed)]);
    retired
}

/// `current` counts the up-to-date replicas that stay. `existing` also counts those being stopped, which still hold
/// GPUs.
pub fn to_create(current: usize, existing: usize, bounds: Bounds) -> usize {
    bounds.replicas.saturating_sub(current).min((bounds.replicas + bounds.max_surge).saturating_sub(existing))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each replica is a letter: A available, R ready, U unready, E ended. Old ones are in lower case.
    fn next_step(picture: &str, replicas: usize, max_unavailable: usize, max_surge: usize) -> String {
        let standing = |letter: char| Standing {
            is_current: letter.is_uppercase(),
            stage: match letter.to_ascii_uppercase() {
                'A' => Stage::Available,
                'R' => Stage::Ready,
                'U' => Stage::Unready,
                _ => Stage::Ended,
            },
        };
        let staying: Vec<Standing> = picture.chars().map(standing).collect();
        let bounds = Bounds { replicas, max_unavailable, max_surge };
        let retired = to_retire(&staying, bounds);
        let mark = |(position, letter)| if retired.contains(&position) { '-' } else { letter };
        let after: String = picture.chars().enumerate().map(mark).collect();
        let current = after.chars().filter(char::is_ascii_uppercase).count();
        after + &"+".repeat(to_create(current, picture.len(), bounds))
    }

    #[test]
    fn a_rollout_stays_within_its_bounds() {
        for (case, picture, replicas, max_unavailable, max_surge, expected) in [
            ("a new service", "", 3, 1, 0, "+++"),
            ("an edit", "aaa", 3, 1, 0, "aa-"),
            ("the room is free", "aa", 3, 1, 0, "aa+"),
            ("the new one is not ready", "aaU", 3, 1, 0, "aaU"),
            ("it has only just become so", "aaR", 3, 1, 0, "aaR"),
            ("it is available", "aaA", 3, 1, 0, "a-A"),
            ("a mended edit", "aua", 3, 1, 0, "a-a"),
            ("all were broken", "eee", 3, 1, 0, "ee-"),
            ("an old one falters in a stuck rollout", "auU", 3, 1, 0, "auU"),
            ("a surge", "aaa", 3, 0, 1, "aaa+"),
            ("after the surge", "aaaA", 3, 0, 1, "aa-A"),
            ("scaled down", "AUAA", 2, 1, 0, "A-A-"),
            ("scaled to nothing in a stuck rollout", "aaU", 0, 1, 0, "---"),
        ] {
            assert_eq!(next_step(picture, replicas, max_unavailable, max_surge), expected, "{case}");
        }
    }
}
