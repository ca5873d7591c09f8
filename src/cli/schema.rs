//! `gpujob schema`

use super::shared::output::Format;

pub fn run() -> anyhow::Result<()> {
    Format::Json.print(&crate::api::editor_schema())
}
