//! What the controller and the server both need as programs that run until they are stopped.

use clap::Args;
use tokio::signal::unix::{SignalKind, signal};
use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

#[derive(Args)]
pub struct LogFlags {
    /// error, warn, info or debug
    #[arg(long, env = "GPUJOB_LOG_LEVEL", default_value = "info", value_name = "LEVEL")]
    log_level: Level,
    /// One line of text, or one JSON object, for each entry
    #[arg(long, env = "GPUJOB_LOG_FORMAT", default_value = "text", value_parser = ["text", "json"], value_name = "FORMAT")]
    log_format: String,
}

impl LogFlags {
    pub fn start_logging(&self) {
        // Only this program logs, because libraries' logs can quote whole responses, Secrets included.
        let filter = Targets::new().with_target("gpujob", self.log_level);
        let layer = tracing_subscriber::fmt::layer().with_writer(std::io::stderr);
        let layer = if self.log_format == "json" { layer.json().flatten_event(true).boxed() } else { layer.boxed() };
        tracing_subscriber::registry().with(layer).with(filter).init();
    }
}

/// Ends at the first SIGTERM or SIGINT after this call.
pub fn stop_signal() -> std::io::Result<impl Future<Output = ()>> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}
