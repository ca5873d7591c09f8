//! Turns the artifact that `array.valuesFrom` names into an array's values.
//!
//! A refusal's detail follows "STEP cannot run: array.valuesFrom".

use std::sync::Arc;

use super::refusal::Refusal;
use crate::api::Reason;
use crate::model::outputs::MAX_OUTPUT_BYTES;
use crate::model::results::{MAX_BYTES_OF_LINES, MAX_LINES};
use gpujob_contract::tree::Shape;

/// A value becomes a variable, and may be as long as a value that comes from an output.
const MAX_LINE_BYTES: usize = MAX_OUTPUT_BYTES;

fn refusal(detail: impl Into<String>) -> Refusal {
    Refusal { reason: Reason::ExpressionFailed, detail: detail.into() }
}

/// Checks what is known before the file is read.
pub fn check_tree(shape: Shape, bytes: u64) -> Result<(), Refusal> {
    match shape {
        Shape::Folder => {
            Err(refusal("names an artifact that is a folder; name one that is a file with one value a line"))
        }
        Shape::Indexes => Err(refusal(
            "names an array's artifact, which is a folder for each index; add a step that joins those into one file",
        )),
        Shape::File if bytes > MAX_BYTES_OF_LINES => Err(refusal(format!(
            "names a file of over {} MiB; list short keys or paths there, and pass the data itself with uses",
            MAX_BYTES_OF_LINES >> 20
        ))),
        Shape::File => Ok(()),
    }
}

/// The lines that are not blank, without a byte order mark and without the lines' ends.
pub fn values_of(file: &[u8]) -> Result<Arc<[String]>, Refusal> {
    if file.starts_with(b"\xff\xfe") || file.starts_with(b"\xfe\xff") {
        return Err(refusal("names a file in UTF-16; write that file in UTF-8"));
    }
    let file = file.strip_prefix("\u{feff}".as_bytes()).unwrap_or(file);
    let text = str::from_utf8(file).map_err(|error| {
        let number = 1 + file[..error.valid_up_to()].iter().filter(|byte| **byte == b'\n').count();
        refusal(format!("names a file whose line {number} is not text in UTF-8; write that file in UTF-8"))
    })?;
    let lines = || (1usize..).zip(text.lines()).filter(|(_, line)| !line.trim().is_empty());
    for (number, line) in lines() {
        if line.contains('\0') {
            return Err(refusal(format!(
                "names a file with a NUL character in line {number}, which no program can be given; write that file \
                 in UTF-8, with a newline after each value"
            )));
        }
        if line.len() > MAX_LINE_BYTES {
            return Err(refusal(format!(
                "names a file whose line {number} is over {} KiB, too long for a variable; list short keys or paths \
                 there, and pass the data itself with uses",
                MAX_LINE_BYTES >> 10
            )));
        }
    }
    let count = lines().count();
    if count > MAX_LINES {
        return Err(refusal(format!("gives {count} lines, of at most {MAX_LINES}; let each index do several")));
    }
    Ok(lines().map(|(_, line)| line.to_owned()).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_values_are_the_lines_that_are_not_blank() {
        for (file, expected) in [
            ("", &[][..]),
            ("a\nb", &["a", "b"]),
            ("\u{feff}a\r\n\r\n \t\n b \r\n", &["a", " b "]),
            ("a\na\n", &["a", "a"]),
        ] {
            assert_eq!(*values_of(file.as_bytes()).unwrap(), *expected, "{file:?}");
        }
        assert_eq!(values_of("x\n\n".repeat(MAX_LINES).as_bytes()).unwrap().len(), MAX_LINES);
    }

    #[test]
    fn a_refusal_names_the_cause() {
        for (refused, cause) in [
            (values_of(b"\xff\xfea\0\n\0").err(), "UTF-16"),
            (values_of(b"a\n\nb\xe9\n").err(), "line 3 is not text"),
            (values_of(b"a\nb\0c\0").err(), "NUL character in line 2"),
            (values_of(&[b'x'; MAX_LINE_BYTES + 1]).err(), "line 1 is over 32 KiB"),
            (values_of("x\n".repeat(MAX_LINES + 1).as_bytes()).err(), "gives 100001 lines"),
            (check_tree(Shape::Folder, 1).err(), "is a folder"),
            (check_tree(Shape::Indexes, 0).err(), "an array's artifact"),
            (check_tree(Shape::File, MAX_BYTES_OF_LINES + 1).err(), "over 16 MiB"),
        ] {
            let Refusal { reason, detail } = refused.unwrap();
            assert!(reason == Reason::ExpressionFailed && detail.contains(cause), "{detail}");
        }
        assert_eq!(check_tree(Shape::File, MAX_BYTES_OF_LINES), Ok(()));
    }
}
