//! Mesos's streaming APIs in JSON. It shares no code with the product, so that each checks the other.

use std::io::{BufRead, BufReader, Read};

use serde_json::Value;

type Answer = Result<ureq::http::Response<ureq::Body>, ureq::Error>;

pub fn post(url: &str, stream_id: Option<&str>, call: &Value) -> Answer {
    post_with_header(url, stream_id.map(|id| ("Mesos-Stream-Id", id)), call)
}

pub fn post_with_header(url: &str, header: Option<(&str, &str)>, call: &Value) -> Answer {
    let agent = ureq::Agent::config_builder().proxy(None).build().new_agent();
    let request = agent.post(url).content_type("application/json").header("Accept", "application/json");
    header.into_iter().fold(request, |request, (name, value)| request.header(name, value)).send(call.to_string())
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
