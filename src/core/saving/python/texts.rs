//! Reads as much of Python's packaging files as is needed to see what they refer to. uv alone judges their syntax.

use std::borrow::Cow;
use std::collections::BTreeMap;

/// No file that these tables name has a part in a build.
const UNRELATED_TABLES: [&str; 13] = [
    "options.package_data",
    "options.exclude_package_data",
    "tool.setuptools.package-data",
    "tool.setuptools.exclude-package-data",
    "tool.black",
    "tool.coverage",
    "tool.isort",
    "tool.mypy",
    "tool.pylint",
    "tool.pyright",
    "tool.pytest",
    "tool.ruff",
    "tool.tox",
];
const PROJECT_TABLES: [&str; 3] = ["project", "tool.uv.workspace", "tool.poetry"];

/// Takes UTF-8, and also UTF-16 with a byte-order mark, which is what a redirection in Windows PowerShell writes.
pub fn decode(bytes: &[u8]) -> Cow<'_, str> {
    let utf16 = |rest: &[u8], unit_of: fn([u8; 2]) -> u16| {
        String::from_utf16_lossy(&Vec::from_iter(rest.as_chunks().0.iter().copied().map(unit_of))).into()
    };
    match bytes {
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => String::from_utf8_lossy(rest),
    }
}

/// A script's PEP 723 block, with its fences and without the comment signs. It is empty if the script has none.
///
/// A block that is not closed, and a second block, are taken too, so that uv gets to say what is wrong with those.
pub fn script_block(script: &str) -> String {
    let mut block = String::new();
    let mut lines = script.lines().map(str::trim_end);
    while lines.any(|line| line == "# /// script") {
        let comments = Vec::from_iter(lines.by_ref().map_while(|line| line.strip_prefix('#')));
        let length = comments.iter().rposition(|line| *line == " ///").map_or(comments.len(), |fence| fence + 1);
        block += " /// script\n";
        block.extend(comments[..length].iter().flat_map(|line| [line, "\n"]));
    }
    block
}

/// Whether a pyproject.toml has more than the settings of tools.
pub fn declares_project(pyproject: &str) -> bool {
    lines_by_table(pyproject).any(|Line { table, text }| {
        let name = if table.is_empty() { text.split('=').next().unwrap_or_default().trim() } else { table };
        PROJECT_TABLES.iter().any(|outer| is_within(name, outer))
    })
}

/// The lines of a pyproject.toml that uv obeys even when it installs something other than that project.
pub(super) fn uv_settings(pyproject: &str) -> String {
    let of_uv = lines_by_table(pyproject).filter(|line| is_within(line.table, "tool.uv"));
    of_uv.flat_map(|line| [line.text, "\n"]).collect()
}

struct Line<'a> {
    /// The TOML table or INI section, which is empty before the first heading.
    table: &'a str,
    text: &'a str,
}

fn lines_by_table(text: &str) -> impl Iterator<Item = Line<'_>> {
    let mut table = "";
    text.lines().map(move |text| {
        let before_comment = text.split('#').next().unwrap_or_default().trim();
        if before_comment.starts_with('[') && before_comment.ends_with(']') && !before_comment.contains(',') {
            table = before_comment.trim_matches(['[', ']', ' ']);
        }
        Line { table, text }
    })
}

fn is_within(table: &str, outer: &str) -> bool {
    table.strip_prefix(outer).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
}

/// A word of a text, which may be the name of a file.
pub(super) struct Mention<'a> {
    pub word: &'a str,
    /// The word is on a line with `-r` or `-c`, so a file of that name lists requirements.
    pub is_included: bool,
}

/// Calls `visit` with each word, except those of comment lines, of package data and of the settings of linters.
pub(super) fn visit_mentions(text: &str, mut visit: impl FnMut(Mention)) {
    let text = without_package_data(text).replace("%20", " ").replace("%2B", "+").replace("%2b", "+");
    let mut continues_inclusion = false;
    for Line { table, text } in lines_by_table(&text) {
        let line = text.trim();
        if line.starts_with("# ") || UNRELATED_TABLES.iter().any(|outer| is_within(table, outer)) {
            continue;
        }
        let is_included = continues_inclusion
            || ["-r", "-c", "--requirement", "--constraint"].iter().any(|option| line.starts_with(option));
        continues_inclusion = is_included && line.ends_with('\\');
        let before_comment = if is_included { line.split(" #").next().unwrap_or_default() } else { line };
        for word in words(before_comment) {
            visit(Mention { word, is_included });
            if let Some(word) = word.strip_prefix("-r").or(word.strip_prefix("-c")) {
                visit(Mention { word, is_included });
            }
        }
    }
}

pub(super) fn words(text: &str) -> impl DoubleEndedIterator<Item = &str> {
    text.split(|sign: char| !sign.is_alphanumeric() && !matches!(sign, '.' | '_' | '-' | '+'))
        .filter(|word| !word.is_empty())
}

/// The path, without its ending, of each module that a program's `import` lines could mean.
pub(super) fn imported_modules(program: &str) -> Vec<String> {
    let mut modules = Vec::new();
    for line in program.lines() {
        let paths = Vec::from_iter(words(line).map(|word| word.replace('.', "/")));
        match &paths[..] {
            [import, names @ ..] if import == "import" => modules.extend_from_slice(names),
            [from, package, import, names @ ..] if from == "from" && import == "import" => {
                modules.push(package.clone());
                modules.extend(names.iter().map(|name| format!("{package}/{name}")));
            }
            _ => {}
        }
    }
    modules
}

/// Removes the braces that follow `package_data =`, with all that is in them.
fn without_package_data(mut text: &str) -> String {
    let mut kept = String::new();
    while let Some((before, after)) = text.split_once('{') {
        let key = before.trim_end().strip_suffix('=').unwrap_or_default().trim_end();
        kept += before;
        kept.push('{');
        text = after;
        if key.ends_with("package_data") || key.ends_with("package-data") {
            let Some(end) = after.find('}') else { break };
            text = &after[end..];
        }
    }
    kept + text
}

/// Replaces each `${NAME}` that is among `variables`, and calls `note` with that name. Gives `None` if the result would
/// have over `max_bytes`.
pub(super) fn expand<'a>(
    text: &str,
    variables: &'a BTreeMap<String, String>,
    max_bytes: usize,
    mut note: impl FnMut(&'a str),
) -> Option<String> {
    let mut parts = text.split("${");
    let mut expanded = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        let known = part.split_once('}').and_then(|(name, rest)| Some((variables.get_key_value(name)?, rest)));
        match known {
            Some(((name, value), rest)) => {
                note(name);
                expanded.extend([value, rest]);
            }
            None => expanded.extend(["${", part]),
        }
        if expanded.len() > max_bytes {
            return None;
        }
    }
    Some(expanded)
}
