//! Makes a script run even if it has Windows line endings, a leading blank line, or options on its `#!` line.

use std::borrow::Cow;

use super::attempt::Task;
use gpujob_contract::instructions::{Script, ScriptPlace};

const BYTE_ORDER_MARK: char = '\u{feff}';
const SHELLS: [&str; 7] = ["sh", "bash", "dash", "ash", "ksh", "zsh", "busybox"];
/// The words with which a script in a shell or in Python asks where it is.
const OWN_PATH_IN_SHELL: [&str; 4] = ["$0", "${0", "BASH_SOURCE", "BASH_ARGV0"];
const OWN_PATH_IN_PYTHON: [&str; 4] = ["__file__", "argv[0]", "sys.path[0]", "inspect"];
/// These libraries look beside the script that calls them.
const PYTHON_LIBRARIES: [&str; 4] = ["hydra", "dotenv", "flask", "decouple"];

pub(super) fn for_task(written: &str, step_name: &str, task: &Task) -> Script {
    let mut file_name = format!(".gpujob-{step_name}");
    if let Some(index) = task.index {
        file_name += &format!("_{index}");
    }
    if let Some(uid) = &task.borrower {
        file_name += &format!("_{uid}");
    }
    let text = clean(written);
    let interpreter = interpreter(&text).unwrap_or_default();
    Script { place: place(&text, &interpreter), text, interpreter, file_name }
}

/// A script is kept out of the working directory, where `git clone URL .` or a loop over all files would meet it. The
/// exception is a script that may look for files beside itself, as after `cd "$(dirname "$0")"`. In other languages
/// than the shell and Python, every import may do that.
fn place(text: &str, interpreter: &[String]) -> ScriptPlace {
    let mut words = interpreter.iter().flat_map(|argument| argument.split_whitespace());
    let program = words.find(|word| !is_env(word) && !word.starts_with('-')).unwrap_or("sh");
    let name = program.rsplit('/').next().unwrap_or_default();
    let mentions = |words: [&str; 4]| words.iter().any(|word| text.contains(word));
    // With -E, Python ignores PYTHONPATH.
    let ignores_variables = words.any(|word| word.starts_with('-') && word.contains('E'));
    if SHELLS.contains(&name) && !mentions(OWN_PATH_IN_SHELL) {
        ScriptPlace::Aside
    } else if name.starts_with("python")
        && !mentions(OWN_PATH_IN_PYTHON)
        && !mentions(PYTHON_LIBRARIES)
        && !ignores_variables
    {
        ScriptPlace::AsideWithPythonPath
    } else {
        ScriptPlace::WorkingDirectory
    }
}

/// The script with Unix line endings, and with any `#!` line at its very start. Bash would otherwise read `set -e\r` as
/// a bad option, and carry on past failures.
pub fn clean(script: &str) -> String {
    let text = script.trim_start_matches(BYTE_ORDER_MARK);
    let text = if text.contains('\n') { text.replace("\r\n", "\n") } else { text.replace('\r', "\n") };
    if text.trim_start().starts_with("#!") { text.trim_start().into() } else { text }
}

/// The interpreter and its options, from the `#!` line of a clean script. Linux would pass all options as one argument,
/// which few authors mean.
pub fn interpreter(script: &str) -> Option<Vec<String>> {
    let line = script.strip_prefix("#!")?.lines().next()?.trim();
    let program = line.split_whitespace().next()?;
    let options = line[program.len()..].trim_start();
    // With -S, env splits the options itself, and it understands quotes.
    if options.starts_with("-S") && is_env(program) {
        return Some(vec![program.into(), options.into()]);
    }
    let words_before_comment = line.split_whitespace().take_while(|word| !word.starts_with('#'));
    let words: Vec<String> = words_before_comment.map(String::from).collect();
    if words.is_empty() { None } else { Some(words) }
}

/// Applies `clean` to a file that is a script. Any other file is unchanged.
pub fn clean_file<'a>(name: &str, content: &'a [u8]) -> Cow<'a, [u8]> {
    let Ok(text) = str::from_utf8(content) else { return content.into() };
    let has_interpreter = text.trim_start_matches(BYTE_ORDER_MARK).trim_start().starts_with("#!");
    let is_script = has_interpreter || name.ends_with(".sh") || name.ends_with(".bash");
    if !is_script || text.contains('\0') {
        return content.into();
    }
    with_env_split(clean(text)).into_bytes().into()
}

/// Turns `#!/usr/bin/env python3 -u` into `#!/usr/bin/env -S python3 -u`. The kernel passes the words of a file's `#!`
/// line as one argument, and `-S` makes env split them.
fn with_env_split(script: String) -> String {
    if let Some([program, arguments @ ..]) = interpreter(&script).as_deref()
        && is_env(program)
        && arguments.len() > 1
        && !arguments[0].starts_with('-')
    {
        return script.replacen(program, &format!("{program} -S"), 1);
    }
    script
}

fn is_env(program: &str) -> bool {
    program.ends_with("/env")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_script_as_people_save_it_is_the_clean_one() {
        let clean_script = "#!/bin/bash\nset -e\n";
        for saved in [
            clean_script,
            "#!/bin/bash\r\nset -e\r\n",
            "#!/bin/bash\nset -e\r\n",
            "#!/bin/bash\rset -e\r",
            "\u{feff}#!/bin/bash\r\nset -e\r\n",
            "\r\n  #!/bin/bash\nset -e\n",
        ] {
            assert_eq!(clean(saved), clean_script);
            assert_eq!(clean_file("run", saved.as_bytes()), clean_script.as_bytes());
        }
        assert_eq!(clean("\ntr -d '\r'\n"), "\ntr -d '\r'\n");
    }

    #[test]
    fn options_on_the_first_line_are_words() {
        for (script, words) in [
            ("#!/usr/bin/env python3 -u\n", &["/usr/bin/env", "python3", "-u"][..]),
            ("#! /bin/bash\t-eo pipefail # strict\n", &["/bin/bash", "-eo", "pipefail"]),
            ("#!/usr/bin/env -S sh -c 'a b'\n", &["/usr/bin/env", "-S sh -c 'a b'"]),
        ] {
            assert_eq!(interpreter(script).unwrap(), words);
        }
        for script in ["#!\nls", "#! \n", "#! # nothing\n", "ls"] {
            assert_eq!(interpreter(script), None);
        }
    }

    #[test]
    fn a_script_is_in_the_working_directory_only_if_it_may_look_beside_itself() {
        use ScriptPlace::{Aside, AsideWithPythonPath, WorkingDirectory};
        for (script, place) in [
            ("git clone URL .", Aside),
            ("#!/usr/bin/env -S bash -l\nls", Aside),
            ("cd \"$(dirname \"$0\")\"", WorkingDirectory),
            ("#!/usr/bin/env python3 -u\nimport model", AsideWithPythonPath),
            ("#!/opt/ml/bin/python3.12\nprint(__file__)", WorkingDirectory),
            ("#!/usr/bin/python3\nfrom dotenv import load_dotenv", WorkingDirectory),
            ("#!/usr/bin/python3 -Es\nimport model", WorkingDirectory),
            ("#!/usr/bin/env julia\ninclude(\"model.jl\")", WorkingDirectory),
        ] {
            assert_eq!(for_task(script, "a", &Task::default()).place, place, "{script}");
        }
    }

    #[test]
    fn only_scripts_among_files_are_changed() {
        for (name, saved, written) in [
            ("table.csv", "a,b\r\n", "a,b\r\n"),
            ("settings.sh", "A=b\r\n", "A=b\n"),
            ("installer.sh", "#!/bin/sh\n\0\r\n", "#!/bin/sh\n\0\r\n"),
            ("train", "#!/usr/bin/env python3 -u\n", "#!/usr/bin/env -S python3 -u\n"),
            ("train", "#!/usr/bin/env python3\n", "#!/usr/bin/env python3\n"),
        ] {
            assert_eq!(clean_file(name, saved.as_bytes()), written.as_bytes());
        }
    }
}
