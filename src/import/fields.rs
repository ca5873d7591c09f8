//! A JSON object that fields are taken out of. When it is dropped, it names those that are left.

use std::cell::RefCell;
use std::fmt::Display;
use std::rc::Rc;

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

pub type Notes = Rc<RefCell<Vec<String>>>;

pub struct Fields {
    path: String,
    left: Map<String, Value>,
    notes: Notes,
}

impl Fields {
    pub fn new(path: String, value: Value, notes: &Notes) -> Result<Self, String> {
        match value {
            Value::Object(left) => Ok(Self { path, left, notes: notes.clone() }),
            _ if path.is_empty() => Err("the input must be a JSON object, or a list of them".into()),
            _ => Err(format!("{path}: must be an object")),
        }
    }

    pub fn list(path: &str, items: Vec<Value>, notes: &Notes) -> Result<Vec<Self>, String> {
        items.into_iter().enumerate().map(|(index, item)| Self::new(format!("{path}[{index}]"), item, notes)).collect()
    }

    pub fn path_of(&self, key: &str) -> String {
        let is_plain = !key.is_empty() && key.chars().all(|c| c.is_ascii_alphanumeric() || "_-".contains(c));
        match (is_plain, self.path.as_str()) {
            (true, "") => key.into(),
            (true, path) => format!("{path}.{key}"),
            (false, path) => format!("{path}[{key:?}]"),
        }
    }

    pub fn has(&self, key: &str) -> bool {
        self.left.get(key).is_some_and(|value| !value.is_null())
    }

    pub fn has_object(&self, key: &str) -> bool {
        self.left.get(key).is_some_and(Value::is_object)
    }

    pub fn keys(&self) -> Vec<String> {
        self.left.keys().cloned().collect()
    }

    /// Not for structs, whose unknown fields would be lost: use [`Self::object`].
    pub fn take<T: DeserializeOwned>(&mut self, key: &str) -> Result<Option<T>, String> {
        let value = self.left.remove(key).unwrap_or_default();
        // Some tools write every number with a fraction.
        let whole = value.as_f64().filter(|real| value.is_f64() && real.fract() == 0.0 && real.abs() < 1e15);
        serde_json::from_value(whole.map_or(value, |whole| (whole as i64).into()))
            .map_err(|error| self.about(key, error))
    }

    pub fn require<T: DeserializeOwned>(&mut self, key: &str) -> Result<T, String> {
        self.take(key)?.ok_or_else(|| self.about(key, "is missing"))
    }

    /// These systems write an empty string for one that is not set.
    pub fn text(&mut self, key: &str) -> Result<Option<String>, String> {
        Ok(self.take::<String>(key)?.filter(|text| !text.is_empty()))
    }

    pub fn flag(&mut self, key: &str) -> Result<bool, String> {
        Ok(self.take(key)?.unwrap_or(false))
    }

    pub fn amount(&mut self, key: &str) -> Result<Option<f64>, String> {
        match self.take::<f64>(key)? {
            Some(amount) if amount < 0.0 => Err(self.about(key, "must not be negative")),
            amount => Ok(amount),
        }
    }

    /// What the word in the field stands for.
    pub fn choice<T: Copy>(&mut self, key: &str, choices: &[(&str, T)]) -> Result<Option<T>, String> {
        let Some(word) = self.text(key)? else { return Ok(None) };
        match choices.iter().find(|(name, _)| name.eq_ignore_ascii_case(&word)) {
            Some((_, meaning)) => Ok(Some(*meaning)),
            None => {
                let names: Vec<_> = choices.iter().map(|(name, _)| *name).collect();
                Err(self.about(key, format!("must be one of {}", names.join(", "))))
            }
        }
    }

    /// An absent object reads as an empty one.
    pub fn object(&mut self, key: &str) -> Result<Self, String> {
        let value = self.take(key)?.unwrap_or_else(|| Map::new().into());
        Self::new(self.path_of(key), value, &self.notes)
    }

    pub fn objects(&mut self, key: &str) -> Result<Vec<Self>, String> {
        let items = self.take(key)?.unwrap_or_default();
        Self::list(&self.path_of(key), items, &self.notes)
    }

    /// Takes out the fields that say no more than the system would have assumed.
    pub fn skip_defaults(&mut self, defaults: &Value) {
        self.left.retain(|key, value| !defaults.get(key).is_some_and(|default| is_default(value, default)));
    }

    /// Takes out what the system's API adds to a definition, with one note for all of it.
    pub fn skip_state(&mut self, keys: &[&str]) {
        let present: Vec<_> =
            keys.iter().filter(|key| self.left.remove(**key).is_some_and(|value| !is_empty(&value))).collect();
        if !present.is_empty() {
            let paths: Vec<_> = present.iter().map(|key| self.path_of(key)).collect();
            self.note_at(&paths.join(", "), "not carried over: the system's own records, not part of the job");
        }
    }

    /// Leaves out the whole object, with one note.
    pub fn abandon(mut self, why: impl Display) {
        self.left.clear();
        self.note_at(&self.path, format!("not carried over: {why}"));
    }

    pub fn about(&self, key: &str, text: impl Display) -> String {
        format!("{}: {text}", self.path_of(key))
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
        for (key, _) in self.left.iter().filter(|(_, value)| !is_empty(value)) {
            self.note(key, "not carried over");
        }
    }
}

/// One line that cannot steer a terminal.
pub fn printable(text: &str) -> String {
    text.replace(char::is_control, " ")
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
