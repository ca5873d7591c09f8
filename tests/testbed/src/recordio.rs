//! Mesos's streaming APIs in JSON. It shares no code with the product, so that each checks the other.

use std::io::{BufRead, BufReader, Read};

use serde_json::Value;

pub fn post(url: &str, stream_id: Option<&str>, call: &Value) -> Result<ureq::http::Response<ureq::Body>, ureq::Error> {
    let agent = ureq::Agent::config_builder().proxy(None).build().new_agent();
    let request = agent.post(url).content_type("application/json").header("Accept", "application/json");
    stream_id.into_iter().fold(request, |request, id| request.header("Mesos-Stream-Id", id)).send(call.to_string())
}

/// Ends when the stream does.
pub fn events(body: ureq::Body) -> impl Iterator<Item = Value> {
    let mut stream = BufReader::new(body.into_reader());
    std::iter::from_fn(move || {
        let mut length = String::new();
        stream.read_line(&mut length).ok()?;
        let mut record = vec![0; length.trim().parse().ok()?];
        stream.read_exact(&mut record).ok()?;
        serde_json::from_slice(&record).ok()
    })
}
