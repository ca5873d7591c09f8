//! Finds what a misspelt name was meant to be.

/// The known name nearest to `written`, if the edit distance is at most a quarter of that name's length.
pub fn similar_name<'a>(written: &str, known: &[&'a str]) -> Option<&'a str> {
    let written = format!("{written:.64}").to_lowercase();
    let (distance, name) =
        known.iter().map(|name| (strsim::osa_distance(&name.to_lowercase(), &written), *name)).min()?;
    if distance <= name.len().div_ceil(4) { Some(name) } else { None }
}

/// Says what to write in place of an unknown name. `known` must not be empty.
pub fn suggestion(written: &str, known: &[&str]) -> String {
    match similar_name(written, known) {
        Some(name) => format!("did you mean {name}?"),
        None => format!("use one of {}", known.join(", ")),
    }
}
