//! Reads `#SBATCH` lines by the rules of sbatch.

use std::collections::{BTreeMap, VecDeque};
use std::fmt::{self, Display};

use super::option_table::{self, Takes};

/// Where an option was written. Later places win, so the command line wins over the script.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Place {
    WholeScript,
    Line(usize),
    CommandLine,
}

impl Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::WholeScript => Ok(()),
            Self::Line(number) => write!(f, "line {number}: "),
            Self::CommandLine => write!(f, "--sbatch: "),
        }
    }
}

/// One option, under its long name.
#[derive(Clone)]
pub struct Directive {
    pub name: &'static str,
    pub value: String,
    pub place: Place,
}

impl Directive {
    pub fn error(&self, problem: impl Display) -> String {
        format!("{}--{} {problem}", self.place, self.name)
    }

    /// `expected` completes the error "must be ...".
    pub fn parse<T>(&self, parse: impl Fn(&str) -> Option<T>, expected: &str) -> Result<T, String> {
        parse(&self.value).ok_or_else(|| self.error(format!("must be {expected}, not {:?}", excerpt(&self.value))))
    }
}

/// The options of a script. Each option that is never taken gets a note that it is not carried over.
#[derive(Default)]
pub struct Directives {
    by_name: BTreeMap<&'static str, Directive>,
    notes: Vec<(Place, String)>,
}

struct Word {
    text: String,
    place: Place,
}

impl Directives {
    pub fn read(script: &str, command_line: &[String]) -> Result<Self, String> {
        let mut directives = Self::default();
        let mut words = VecDeque::new();
        let mut first_command = None;
        for (number, line) in (1..).zip(script.lines()) {
            let place = Place::Line(number);
            let text = line.trim_start();
            match (line.strip_prefix("#SBATCH").or(line.strip_prefix("#SLURM ")), first_command) {
                (Some(options), None) => words.extend(split(options, place)?),
                (Some(_), Some(command)) => {
                    directives.note_at(place, format!("ignored, as by sbatch, since line {command} has a command"));
                }
                (None, None) if text.starts_with("#SBATCH") => {
                    directives.note_at(place, "ignored, as by sbatch, since #SBATCH does not start the line");
                }
                (None, None) if text.starts_with("#PBS") || text.starts_with("#BSUB") => {
                    directives.note_at(place, "not carried over: only #SBATCH lines are read");
                }
                (None, None) if !text.is_empty() && !text.starts_with('#') => first_command = Some(number),
                (None, _) => {}
            }
        }
        directives.add_all(words)?;
        for options in command_line {
            directives.add_all(split(options, Place::CommandLine)?.into())?;
        }
        Ok(directives)
    }

    fn add_all(&mut self, mut words: VecDeque<Word>) -> Result<(), String> {
        while let Some(Word { text, place }) = words.pop_front() {
            if let Some(long) = text.strip_prefix("--").filter(|long| !long.is_empty()) {
                self.add_long(long, place, &mut words)?;
            } else if let Some(letters) = text.strip_prefix('-').filter(|letters| !matches!(*letters, "" | "-")) {
                self.add_short(letters, place, &mut words)?;
            } else if text.eq_ignore_ascii_case("hetjob") || text.eq_ignore_ascii_case("packjob") {
                return Err(format!(
                    "{place}a heterogeneous job cannot be imported; write its parts as a step's groups"
                ));
            } else {
                let hint = if text.is_ascii() { "start a comment with #" } else { "type the dashes as -" };
                return Err(format!("{place}{:?} is no option; {hint}, or quote the value before it", excerpt(&text)));
            }
        }
        Ok(())
    }

    fn add_long(&mut self, long: &str, place: Place, rest: &mut VecDeque<Word>) -> Result<(), String> {
        let (written, attached) = match long.split_once('=') {
            Some((written, value)) => (written, Some(value)),
            None => (long, None),
        };
        let shown = excerpt(written);
        match option_table::find_long(written).map_err(|problem| format!("{place}--{shown} {problem}"))? {
            Some(name) => self.add(name, attached, place, rest),
            None => {
                if attached.is_none() {
                    rest.pop_front_if(|next| next.place == place && !next.text.starts_with('-'));
                }
                self.note_at(place, format!("--{shown}: not carried over: sbatch itself has no such option"));
                Ok(())
            }
        }
    }

    /// Several letters may share a dash, up to the first that takes a value.
    fn add_short(&mut self, letters: &str, place: Place, rest: &mut VecDeque<Word>) -> Result<(), String> {
        for (position, letter) in letters.char_indices() {
            let name = option_table::find_short(letter)
                .ok_or_else(|| format!("{place}-{letter} is no option of sbatch; remove it, or write a long name"))?;
            if option_table::takes(name) != Takes::Nothing {
                let attached = Some(&letters[position + letter.len_utf8()..]).filter(|value| !value.is_empty());
                return self.add(name, attached, place, rest);
            }
            self.add(name, None, place, rest)?;
        }
        Ok(())
    }

    fn add(
        &mut self,
        name: &'static str,
        attached: Option<&str>,
        place: Place,
        rest: &mut VecDeque<Word>,
    ) -> Result<(), String> {
        let value = match (option_table::takes(name), attached) {
            (Takes::Nothing, Some(_)) => return Err(format!("{place}--{name} takes no value; remove it")),
            (_, Some(value)) => value.into(),
            (Takes::Value, None) => rest.pop_front().ok_or(format!("{place}--{name} needs a value; add one"))?.text,
            (_, None) => String::new(),
        };
        self.by_name.insert(name, Directive { name, value, place });
        Ok(())
    }

    pub fn take(&mut self, name: &str) -> Option<Directive> {
        self.by_name.remove(name)
    }

    pub fn take_parsed<T>(
        &mut self,
        name: &str,
        parse: fn(&str) -> Option<T>,
        expected: &str,
    ) -> Result<Option<T>, String> {
        self.take(name).map(|directive| directive.parse(parse, expected)).transpose()
    }

    /// Takes one of several options that exclude each other. An option on the command line replaces those in the
    /// script.
    pub fn take_one_of(&mut self, names: &[&str]) -> Result<Option<Directive>, String> {
        let mut given: Vec<Directive> = names.iter().filter_map(|name| self.take(name)).collect();
        if given.iter().any(|directive| directive.place == Place::CommandLine) {
            given.retain(|directive| directive.place == Place::CommandLine);
        }
        given.sort_by_key(|directive| directive.place);
        match &given[..] {
            [first, second, ..] => Err(second.error(format!("does not go with --{}; remove one", first.name))),
            _ => Ok(given.pop()),
        }
    }

    pub fn note(&mut self, directive: &Directive, text: impl Display) {
        self.note_at(directive.place, format!("--{}: {text}", directive.name));
    }

    pub fn note_on_script(&mut self, text: impl Display) {
        self.note_at(Place::WholeScript, text);
    }

    pub fn note_at(&mut self, place: Place, text: impl Display) {
        self.notes.push((place, text.to_string()));
    }

    /// Returns the notes in the order of the script. `advice` says what to do in place of an option that was not taken.
    pub fn into_notes(mut self, advice: impl Fn(&str) -> Option<&'static str>) -> Vec<String> {
        // Values are not shown, since one may be a password.
        for directive in std::mem::take(&mut self.by_name).into_values() {
            match advice(directive.name) {
                Some(advice) => self.note(&directive, format!("not carried over: {advice}")),
                None => self.note(&directive, "not carried over"),
            }
        }
        self.notes.sort_by_key(|(place, _)| *place);
        self.notes.into_iter().map(|(place, text)| format!("{place}{text}")).collect()
    }
}

pub fn excerpt(text: &str) -> String {
    format!("{text:.60}")
}

/// Splits a line as sbatch does. Unlike in a shell, `#` starts a comment within a word, and `\` works in single quotes.
fn split(line: &str, place: Place) -> Result<Vec<Word>, String> {
    let mut words = Vec::new();
    let mut text = String::new();
    let mut quote = None;
    let mut characters = line.chars();
    while let Some(character) = characters.next() {
        match (character, quote) {
            ('\\', _) => text.extend(characters.next()),
            (_, Some(open)) if character == open => quote = None,
            (_, Some(_)) => text.push(character),
            ('"' | '\'', None) => quote = Some(character),
            ('#', None) => break,
            // No-break spaces separate words too, since text that is copied from a web page often has them.
            _ if character.is_whitespace() => words.push(Word { text: std::mem::take(&mut text), place }),
            _ => text.push(character),
        }
    }
    if let Some(open) = quote {
        return Err(format!("{place}a {open} is not closed; add the other"));
    }
    words.push(Word { text, place });
    words.retain(|word| !word.text.is_empty());
    Ok(words)
}
