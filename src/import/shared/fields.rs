//! Reads a JSON object by taking its fields out one by one.
//!
//! When a [`Fields`] is dropped, it writes a note (a warning) on each field that is left. So the order of the notes
//! depends on where each `Fields` goes out of scope.

use std::cell::RefCell;
use std::fmt::Display;
use std::rc::Rc;

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use gpujob_core::api::FieldError;

/// The warnings of one import, which all its [`Fields`] add to.
pub type Notes = Rc<RefCell<Vec<String>>>;

pub struct Fields {
    /// The path of this object in the input. It is empty for the root.
    path: String,
    remaining: Map<String, Value>,
    notes: Notes,
}

impl Fields {
    pub fn new(path: String, value: Value, notes: &Notes) -> Result<Self, FieldError> {
        match value {
            Value::Object(remaining) => Ok(Self { path, remaining, notes: notes.clone() }),
            _ if path.is_empty() => Err(FieldError::without_path("the input must be a JSON object, or a list of them")),
            _ => Err(FieldError::with_colon(path, "must be an object")),
        }
    }

    pub fn list(path: &str, items: Vec<Value>, notes: &Notes) -> Result<Vec<Self>, FieldError> {
        items.into_iter().enumerate().map(|(index, item)| Self::new(format!("{path}[{index}]"), item, notes)).collect()
    }

    pub fn path_of(&self, key: &str) -> String {
        let is_plain = !key.is_empty() && key.chars().all(|c| c.is_ascii_alphanumeric() || "_-".contains(c));
        if !is_plain {
            format!("{}[{key:?}]", self.path)
        } else if self.path.is_empty() {
            key.into()
        } else {
            format!("{}.{key}", self.path)
        }
    }

    pub fn path_of_item(&self, key: &str, index: usize) -> String {
        format!("{}[{index}]", self.path_of(key))
    }

    pub fn has(&self, key: &str) -> bool {
        self.remaining.get(key).is_some_and(|value| !value.is_null())
    }

    pub fn has_object(&self, key: &str) -> bool {
        self.remaining.get(key).is_some_and(Value::is_object)
    }

    pub fn keys(&self) -> Vec<String> {
        self.remaining.keys().cloned().collect()
    }

    /// `T` must not be a struct, whose unknown fields would be lost without a note. Use [`Self::object`] instead.
    pub fn take<T: DeserializeOwned>(&mut self, key: &str) -> Result<Option<T>, FieldError> {
        let value = self.remaining.remove(key).unwrap_or_default();
        serde_json::from_value(without_zero_fraction(value)).map_err(|error| self.error(key, error))
    }

    pub fn require<T: DeserializeOwned>(&mut self, key: &str) -> Result<T, FieldError> {
        self.take(key)?.ok_or_else(|| self.error(key, "is missing"))
    }

    /// An empty string counts as absent, since the source systems write unset strings that way.
    pub fn text(&mut self, key: &str) -> Result<Option<String>, FieldError> {
        Ok(self.take::<String>(key)?.filter(|text| !text.is_empty()))
    }

    pub fn flag(&mut self, key: &str) -> Result<bool, FieldError> {
        Ok(self.take(key)?.unwrap_or(false))
    }

    pub fn amount(&mut self, key: &str) -> Result<Option<f64>, FieldError> {
        match self.take::<f64>(key)? {
            Some(amount) if amount < 0.0 => Err(self.error(key, "must not be negative")),
            amount => Ok(amount),
        }
    }

    /// Looks the field's word up in `choices`, ignoring case.
    pub fn choice<T: Copy>(&mut self, key: &str, choices: &[(&str, T)]) -> Result<Option<T>, FieldError> {
        let Some(word) = self.text(key)? else { return Ok(None) };
        match choices.iter().find(|(name, _)| name.eq_ignore_ascii_case(&word)) {
            Some((_, meaning)) => Ok(Some(*meaning)),
            None => {
                let names: Vec<_> = choices.iter().map(|(name, _)| *name).collect();
                Err(self.error(key, format!("must be one of {}", names.join(", "))))
            }
        }
    }

    /// An absent object reads as an empty one.
    pub fn object(&mut self, key: &str) -> Result<Self, FieldError> {
        let value = self.take(key)?.unwrap_or_else(|| Map::new().into());
        Self::new(self.path_of(key), value, &self.notes)
    }

    pub fn objects(&mut self, key: &str) -> Result<Vec<Self>, FieldError> {
        let items = self.take(key)?.unwrap_or_default();
        Self::list(&self.path_of(key), items, &self.notes)
    }

    /// Takes out, without a note, the fields that only repeat the system's own defaults.
    pub fn skip_defaults(&mut self, defaults: &Value) {
        self.remaining.retain(|key, value| !defaults.get(key).is_some_and(|default| is_default(value, default)));
    }

    /// Takes out the fields of run-time state that the system's API adds to a definition, with one note for all.
    pub fn skip_state(&mut self, keys: &[&str]) {
        let mut paths = Vec::new();
        for &key in keys {
            let removed = self.remaining.remove(key);
            if removed.is_some_and(|value| !is_empty(&value)) {
                paths.push(self.path_of(key));
            }
        }
        if !paths.is_empty() {
            self.note_at(&paths.join(", "), "not carried over: the system's own records, not part of the job");
        }
    }

    /// Leaves out the whole object, with one note.
    pub fn leave_out(mut self, why: impl Display) {
        self.remaining.clear();
        self.note_at(&self.path, format!("not carried over: {why}"));
    }

    pub fn error(&self, key: &str, message: impl Display) -> FieldError {
        FieldError::with_colon(self.path_of(key), message)
    }

    pub fn note(&self, key: &str, text: impl Display) {
        self.note_at(&self.path_of(key), text);
    }

    pub fn note_at(&self, path: &str, text: impl Display) {
        self.notes.borrow_mut().push(printable(&format!("{path}: {text}")));
    }
}

impl Drop for Fields {
    fn drop(&mut self) {
        // Values are not shown, since one may be a password.
        for (key, value) in &self.remaining {
            if !is_empty(value) {
                self.note(key, "not carried over");
            }
        }
    }
}

/// Replaces control characters, so that the text is one line without escape sequences for a terminal.
pub fn printable(text: &str) -> String {
    text.replace(char::is_control, " ")
}

/// Turns 2.0 into 2, since some tools write every number with a fraction.
fn without_zero_fraction(value: Value) -> Value {
    match value.as_f64() {
        Some(real) if value.is_f64() && real.fract() == 0.0 && real.abs() < 1e15 => (real as i64).into(),
        _ => value,
    }
}

fn is_empty(value: &Value) -> bool {
    match value {
        Value::Null => true,
        Value::String(text) => text.is_empty(),
        Value::Array(items) => items.is_empty(),
        Value::Object(fields) => fields.values().all(is_empty),
        Value::Bool(_) | Value::Number(_) => false,
    }
}

fn is_default(value: &Value, default: &Value) -> bool {
    match (value, default) {
        (Value::Number(value), Value::Number(default)) => value.as_f64() == default.as_f64(),
        (Value::Object(fields), Value::Object(defaults)) => fields
            .iter()
            .all(|(key, value)| is_empty(value) || defaults.get(key).is_some_and(|default| is_default(value, default))),
        (Value::Array(items), Value::Array(defaults)) => {
            items.len() == defaults.len() && items.iter().zip(defaults).all(|(item, default)| is_default(item, default))
        }
        _ => value == default,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn what_is_neither_taken_nor_empty_nor_a_default_is_named() {
        let notes = Notes::default();
        let input = json!({
            "used": 1, "empty": {"list": []}, "usual": {"wait": 5.0}, "unusual": {"wait": 6}, "off": false,
            "items": [{"a.b\n": 0}],
        });
        let mut fields = Fields::new("job".into(), input, &notes).unwrap();
        assert_eq!(fields.take("used"), Ok(Some(1)));
        fields.skip_defaults(&json!({"usual": {"wait": 5, "other": 1}, "unusual": {"wait": 5}}));
        drop(fields.objects("items"));
        drop(fields);
        let paths = [r#"job.items[0]["a.b\n"]"#, "job.off", "job.unusual"];
        assert_eq!(notes.take(), paths.map(|path| format!("{path}: not carried over")));
    }
}
