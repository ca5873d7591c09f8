//! Which steps wait for which. A step can name only earlier ones, so there is no cycle.

use std::ops::BitOr;

use crate::api::{FieldError, InField, Need, Step, When};
use crate::model::spelling;

pub const MAX_STEPS: usize = 100;

#[derive(Debug, Default)]
pub struct Graph {
    /// Empty if each step needs just the one before it, which saves memory in the usual case.
    nodes: Vec<Node>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Node {
    pub needs: StepSet,
    /// The needs that have `perIndex`.
    pub per_index: StepSet,
    pub ancestors: StepSet,
    /// The ancestors that must have ended before the step begins.
    pub awaited: StepSet,
    /// The arrays in which index N must have succeeded before this step's index N starts: all ancestors by `perIndex`.
    pub index_sources: StepSet,
}

impl Node {
    fn in_line(position: usize) -> Self {
        let ancestors = StepSet::before(position);
        let needs = position.checked_sub(1).map(StepSet::only).unwrap_or_default();
        Self { needs, ancestors, awaited: ancestors, ..Self::default() }
    }

    fn add_need(&mut self, position: usize, needed: Self, is_per_index: bool) {
        let with_ancestors = StepSet::only(position) | needed.ancestors;
        self.needs.insert(position);
        self.ancestors = self.ancestors | with_ancestors;
        if is_per_index {
            self.per_index.insert(position);
            self.awaited = self.awaited | needed.awaited;
            self.index_sources = self.index_sources | StepSet::only(position) | needed.index_sources;
        } else {
            self.awaited = self.awaited | with_ancestors;
        }
    }
}

impl Graph {
    /// `steps` must have at most `MAX_STEPS` entries.
    pub fn new(steps: &[Step]) -> Result<Self, FieldError> {
        let mut nodes: Vec<Node> = Vec::new();
        for (position, step) in steps.iter().enumerate() {
            let mut node = Node::default();
            if step.needs.is_none() && position > 0 {
                node.add_need(position - 1, nodes[position - 1], false);
            }
            for (index, need) in step.needs.iter().flatten().enumerate() {
                let path = format!("spec.steps[{position}].needs[{index}]");
                let needed = find_needed(steps, position, need).in_field(&path)?;
                if node.needs.contains(needed) {
                    return Err(FieldError::new(path, format!("repeats {}; name each step once", need.step())));
                }
                node.add_need(needed, nodes[needed], need.is_per_index());
            }
            nodes.push(node);
        }
        let is_line = nodes.iter().enumerate().all(|(position, node)| *node == Node::in_line(position));
        Ok(if is_line { Self::default() } else { Self { nodes } })
    }

    pub fn node(&self, position: usize) -> Node {
        self.nodes.get(position).copied().unwrap_or_else(|| Node::in_line(position))
    }

    pub fn is_line(&self) -> bool {
        self.nodes.is_empty()
    }

    /// Whether the step's needs differ from the default, which is only the previous step, without `perIndex`.
    pub fn is_out_of_line(&self, position: usize) -> bool {
        let node = self.node(position);
        node.needs != Node::in_line(position).needs || !node.per_index.is_empty()
    }

    /// Whether the two are the same step, or one is an ancestor of the other.
    pub fn are_related(&self, one: usize, other: usize) -> bool {
        one == other || self.node(one.max(other)).ancestors.contains(one.min(other))
    }

    /// Whether tasks of both can run at the same time. `earlier` must be before `later`.
    pub fn can_overlap(&self, earlier: usize, later: usize) -> bool {
        !self.node(later).awaited.contains(earlier)
    }
}

fn find_needed(steps: &[Step], position: usize, need: &Need) -> Result<usize, String> {
    let name = need.step();
    let step = &steps[position];
    let Some(needed) = steps.iter().position(|other| other.name == name) else {
        let earlier: Vec<&str> = steps[..position].iter().map(|earlier| earlier.name.as_str()).collect();
        let fix = if earlier.is_empty() { "remove it".into() } else { spelling::suggestion(name, &earlier) };
        return Err(format!("is {name:?}, which is no step; {fix}"));
    };
    if needed == position {
        return Err(format!("is {name}, the step itself; remove it"));
    }
    if needed > position {
        return Err(format!("is {name}, which comes later; move {name} before {}", step.name));
    }
    if need.is_per_index() {
        if let Some(plain) = [step, &steps[needed]].iter().find(|step| step.array.is_none()) {
            return Err(format!("has perIndex, but {} is no array; give it one, or remove perIndex", plain.name));
        }
        if step.when.unwrap_or_default() != When::Succeeded {
            return Err("has perIndex, which runs only the indexes that have succeeded; remove it, or when".into());
        }
    }
    Ok(needed)
}

/// A set of steps, with one bit for each position, so that many needs cost no more than few.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct StepSet(u128);

const _: () = assert!(MAX_STEPS < u128::BITS as usize);

impl StepSet {
    pub fn only(position: usize) -> Self {
        Self(1 << position)
    }

    pub fn before(position: usize) -> Self {
        Self((1 << position) - 1)
    }

    pub fn insert(&mut self, position: usize) {
        self.0 |= 1 << position;
    }

    pub fn contains(self, position: usize) -> bool {
        self.contains_all(Self::only(position))
    }

    pub fn contains_all(self, other: Self) -> bool {
        self.within(other) == other
    }

    pub fn within(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }

    pub fn is_empty(self) -> bool {
        self.0 == 0
    }

    pub fn first(self) -> Option<usize> {
        if self.is_empty() { None } else { Some(self.0.trailing_zeros() as usize) }
    }

    pub fn iter(mut self) -> impl Iterator<Item = usize> {
        std::iter::from_fn(move || {
            let position = self.first()?;
            self.0 &= !(1 << position);
            Some(position)
        })
    }
}

impl BitOr for StepSet {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}
