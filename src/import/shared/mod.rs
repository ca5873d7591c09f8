//! Code that several importers share.

pub mod cron;
pub mod draft;
pub mod fields;
pub mod names;
pub mod settings;

/// The flags of `gpujob import`.
#[derive(Clone, Copy, Default)]
pub struct Options {
    /// Aurora's processes run side by side, as far as their constraints allow.
    pub parallel: bool,
    /// Marathon's apps and Aurora's services become GpuServices, and named ports carry over.
    pub service: bool,
}
