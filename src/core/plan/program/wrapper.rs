//! The command line that runs `wrapper.sh`. That file says what each instruction does.

use std::collections::BTreeSet;

use base64::prelude::{BASE64_STANDARD, Engine as _};

const SOURCE: &str = include_str!("wrapper.sh");
/// Files of shell functions, by the instruction that needs each. A file is put before `SOURCE` only if needed.
const LIBRARIES: [(&str, &str); 2] = [("place", include_str!("placing.sh")), ("lender", include_str!("borrowing.sh"))];
/// Each instruction is a `case` branch in `SOURCE`, from its name at this indentation to the line `BRANCH_END`.
const BRANCH_INDENT: &str = "    ";
const BRANCH_END: &str = "      ;;";

#[derive(Default)]
pub struct Wrapper {
    /// The step's working directory, if that is a workspace.
    pub workspace: String,
    /// The file in the working directory with the step's script.
    pub script_file: String,
    /// The name of each instruction, followed by its arguments.
    instructions: Vec<String>,
    /// The names of the instructions whose branches of the source are needed.
    used: BTreeSet<&'static str>,
}

impl Wrapper {
    pub fn add(&mut self, instruction: &'static str, arguments: &[&str]) {
        self.used.insert(instruction);
        self.instructions.push(instruction.into());
        self.instructions.extend(arguments.iter().map(|argument| argument.to_string()));
    }

    /// Adds a file at the path `name` within the working directory. Text is passed as it is, unless base64 is smaller.
    pub fn add_file(&mut self, name: &str, content: &[u8]) {
        let path = format!("./{name}");
        let mode = if content.starts_with(b"#!") { "+x" } else { "" };
        match str::from_utf8(content) {
            Ok(text) if !text.contains('\0') && is_no_larger_than_base64(text) => {
                self.add("file", &[&path, mode, "", text]);
            }
            _ => self.add("file", &[&path, mode, "base64", &BASE64_STANDARD.encode(content)]),
        }
    }

    /// Adds the instructions of `later` after these, and takes over its workspace and script file.
    pub fn append(&mut self, later: Self) {
        self.instructions.extend(later.instructions);
        self.used.extend(later.used);
        self.workspace = later.workspace;
        self.script_file = later.script_file;
    }

    /// The instructions and their arguments so far. All text from the job is in these, and none in the source.
    pub fn instructions(&self) -> &[String] {
        &self.instructions
    }

    pub fn into_argv(self) -> Vec<String> {
        let text = compact_source(&self.used);
        let mut argv = vec!["/bin/sh".into(), "-c".into(), text, "gpujob".into(), self.workspace, self.script_file];
        argv.extend(self.instructions);
        argv
    }
}

/// The size of the text in the JSON that Mesos writes, after escaping and without the quotes.
pub fn json_size(text: &str) -> usize {
    let escaped_size = |byte| match byte {
        b'"' | b'\\' | b'/' | b'\n' | b'\r' | b'\t' => 2,
        // Other control characters are written as \u00XX.
        ..b' ' | 0x7f => 6,
        _ => 1,
    };
    text.bytes().map(escaped_size).sum()
}

fn is_no_larger_than_base64(text: &str) -> bool {
    let size = json_size(text);
    // Base64 is at least a third larger than its input, so most text passes without being encoded.
    size <= text.len() / 3 * 4 || size <= json_size(&BASE64_STANDARD.encode(text))
}

/// The source without comments, indentation and the branches of unused instructions.
fn compact_source(used: &BTreeSet<&str>) -> String {
    let mut kept = Vec::new();
    let mut is_in_unused_branch = false;
    let libraries = LIBRARIES.iter().filter(|(instruction, _)| used.contains(instruction));
    for line in libraries.flat_map(|(_, source)| source.lines()).chain(SOURCE.lines()) {
        if let Some(instruction) = branch_name(line) {
            is_in_unused_branch = !used.contains(instruction);
        }
        let code = line.trim();
        if !is_in_unused_branch && !code.is_empty() && !code.starts_with('#') {
            kept.push(code);
        }
        if line == BRANCH_END {
            is_in_unused_branch = false;
        }
    }
    kept.join("\n")
}

fn branch_name(line: &str) -> Option<&str> {
    let name = line.strip_prefix(BRANCH_INDENT)?.strip_suffix(')')?;
    name.bytes().all(|byte| byte.is_ascii_lowercase()).then_some(name)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::plan::program::size::{BORROWING_BYTES, PLACING_BYTES};

    #[test]
    fn a_file_is_passed_in_the_smaller_of_its_two_forms() {
        for (content, form) in [
            (&b"print(1)\n"[..], ""),
            (b"", ""),
            (b"\n", ""),
            (b"\n\n\n", "base64"),
            (b"a\0b", "base64"),
            (b"\xff", "base64"),
        ] {
            let mut wrapper = Wrapper::default();
            wrapper.add_file("a", content);
            assert_eq!(wrapper.instructions()[3], form, "{content:?}");
        }
    }

    /// A larger wrapper would use up `HOST_MARGIN`, the room for the variables that Mesos and the agent add.
    #[test]
    fn the_wrapper_stays_small() {
        let size = |used: BTreeSet<&str>| json_size(&compact_source(&used));
        let least = size(["defaults", "run"].into());
        // `size.rs` counts these instructions separately.
        let set_aside = ["unpack", "outputs", "heartbeat", "warning", "record", "place"];
        let only_in_preparation = ["adopt", "keptnone", "clear"];
        let borrowing = ["lender", "unlink", "unlinkall", "linkall"];
        let set_aside = [&set_aside[..], &only_in_preparation, &borrowing].concat();
        assert!(size(["defaults", "run"].into_iter().chain(borrowing).collect()) - least < BORROWING_BYTES);
        assert!(size(["defaults", "run", "record", "place"].into()) - least < PLACING_BYTES);
        let most = size(SOURCE.lines().filter_map(branch_name).filter(|name| !set_aside.contains(name)).collect());
        assert!(least < 3250 && most > least && most < 5100, "{least} to {most} bytes");
    }
}
