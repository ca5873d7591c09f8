//! What the flags of `gpujob import` ask for.

/// Without any of these, the output keeps the meaning that it has always had.
#[derive(Clone, Copy, Default)]
pub struct Options {
    /// Aurora's processes run side by side, as far as their constraints allow.
    pub parallel: bool,
    /// Marathon's apps and Aurora's services become GpuServices, and named ports carry over.
    pub service: bool,
}
