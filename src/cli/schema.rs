//! `gpujob schema`

use super::shared::output::Format;

pub fn run() -> anyhow::Result<()> {
    Format::Json.print(&gpujob_core::api::editor_schema())
}
