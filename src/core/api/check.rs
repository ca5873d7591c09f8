//! A step's `readiness` and `liveness`.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

pub const MAX_CHECK_SECONDS: u32 = 86_400;
pub const MAX_THRESHOLD: u32 = 1000;

#[skip_serializing_none]
#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [{
    "rule": "has(self.command) ? !has(self.http) && !has(self.tcp) : has(self.http) != has(self.tcp)",
    "message": "set exactly one of http, tcp and command",
}]))]
pub struct Check {
    /// Passes if a GET of 127.0.0.1 gives a status from 200 to 399. The agent needs curl.
    pub http: Option<HttpCheck>,
    /// Passes if 127.0.0.1 accepts a connection.
    pub tcp: Option<TcpCheck>,
    /// Passes if this program exits with 0. It runs in the task's directory, with the task's variables. Not with an entrypoint.
    #[schemars(length(min = 1, max = 64), inner(length(max = 4096)))]
    pub command: Option<Vec<String>>,
    /// The time from the task's start to the first check. Defaults to 0.
    #[schemars(range(min = 0, max = MAX_CHECK_SECONDS))]
    pub initial_delay_seconds: Option<u32>,
    /// The pause between checks. Defaults to 10.
    #[schemars(range(min = 1, max = MAX_CHECK_SECONDS))]
    pub period_seconds: Option<u32>,
    /// A check that takes longer has failed. Defaults to 1.
    #[schemars(range(min = 1, max = MAX_CHECK_SECONDS))]
    pub timeout_seconds: Option<u32>,
    /// How many checks in a row must fail before that counts. Defaults to 3.
    #[schemars(range(min = 1, max = MAX_THRESHOLD))]
    pub failure_threshold: Option<u32>,
    /// For readiness, how many checks in a row must pass before that counts. Defaults to 1.
    #[schemars(range(min = 1, max = MAX_THRESHOLD))]
    pub success_threshold: Option<u32>,
    /// For liveness, the time that the task has to pass its first check. Failures until then do not count. Defaults to 300.
    #[schemars(range(min = 0, max = MAX_CHECK_SECONDS))]
    pub startup_seconds: Option<u32>,
}

#[skip_serializing_none]
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
pub struct HttpCheck {
    /// One of the names in ports.
    #[schemars(length(min = 1, max = 63))]
    pub port: String,
    /// It starts with a slash. Defaults to /.
    #[schemars(length(max = 1024), pattern("^/[!-~]*$"))]
    pub path: Option<String>,
}

#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
pub struct TcpCheck {
    /// One of the names in ports.
    #[schemars(length(min = 1, max = 63))]
    pub port: String,
}
