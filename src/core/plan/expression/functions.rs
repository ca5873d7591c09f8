//! The types, functions and operators that an expression may use.

use std::fmt;
use std::sync::{Arc, LazyLock};

use cel::common::ast::operators;
use cel::{Context, Env, Value, extensions};

use crate::model::spelling;

/// Functions are called as `int(x)`, and methods as `x.trim()`. `size` is both.
const FUNCTIONS: [&str; 4] = ["double", "int", "size", "string"];
const METHODS: [&str; 8] = ["contains", "endsWith", "join", "lowerAscii", "size", "split", "startsWith", "trim"];
const COMPARISONS: [&str; 6] = [
    operators::EQUALS,
    operators::NOT_EQUALS,
    operators::LESS,
    operators::LESS_EQUALS,
    operators::GREATER,
    operators::GREATER_EQUALS,
];

static ENVIRONMENT: LazyLock<Arc<Env>> = LazyLock::new(|| {
    let mut environment = Env::stdlib();
    // This fails only if a name is taken, which the tests would show since they call each function.
    environment.add_extension(extensions::strings).ok();
    Arc::new(environment)
});

#[derive(Clone, Debug, PartialEq)]
pub enum Type {
    Bool,
    Int,
    Double,
    Text,
    List(Box<Type>),
    /// The item type of an empty list, which is compatible with every type.
    Nothing,
}

impl Type {
    pub fn list_of(item: Self) -> Self {
        Self::List(Box::new(item))
    }

    pub fn is_number(&self) -> bool {
        matches!(self, Self::Int | Self::Double)
    }

    /// The type that fits values of both types, if there is one.
    pub fn common(&self, other: &Self) -> Option<Self> {
        match (self, other) {
            (Self::Nothing, any) | (any, Self::Nothing) => Some(any.clone()),
            (Self::List(one), Self::List(other)) => one.common(other).map(Self::list_of),
            _ if self == other => Some(self.clone()),
            _ => None,
        }
    }
}

impl fmt::Display for Type {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::Bool => "true or false",
            Self::Int => "a whole number",
            Self::Double => "a decimal number",
            Self::Text => "text",
            Self::List(_) => "a list",
            Self::Nothing => "nothing",
        })
    }
}

pub fn check_name(name: &str, is_method: bool) -> Result<(), String> {
    let is_operator = !name.starts_with(|first: char| first.is_ascii_alphabetic());
    let known: &[&str] = if is_method { &METHODS } else { &FUNCTIONS };
    if is_operator || known.contains(&name) {
        return Ok(());
    }
    let fix = if METHODS.contains(&name) {
        format!("write VALUE.{name}(...)")
    } else if FUNCTIONS.contains(&name) {
        format!("write {name}(VALUE)")
    } else {
        spelling::suggestion(name, known)
    };
    Err(format!("calls {name}, which is no such function; {fix}"))
}

/// The type of a call's result. For a method, the first operand is the receiver.
///
/// Mismatched types are refused, since `cel` would silently evaluate `"true" == true` to false.
pub fn result_type(name: &str, operands: &[&Type]) -> Result<Type, String> {
    use Type::{Bool, Double, Int, List, Text};
    let result = match (name, operands) {
        (_, [Int | Double, Int | Double]) if COMPARISONS.contains(&name) => Some(Bool),
        (operators::EQUALS | operators::NOT_EQUALS, [one, other]) => one.common(other).and(Some(Bool)),
        (operators::LOGICAL_AND | operators::LOGICAL_OR, [Bool, Bool]) => Some(Bool),
        (operators::LOGICAL_NOT | operators::NOT_STRICTLY_FALSE, [Bool]) => Some(Bool),
        (operators::CONDITIONAL, [Bool, one, other]) => one.common(other),
        (operators::ADD, [one @ (Text | List(_)), other]) => one.common(other),
        (
            operators::ADD | operators::SUBSTRACT | operators::MULTIPLY | operators::DIVIDE,
            [one @ (Int | Double), other],
        ) => one.common(other),
        (operators::MODULO, [Int, Int]) => Some(Int),
        (operators::NEGATE, [number @ (Int | Double)]) => Some(Type::clone(number)),
        (operators::IN, [one, List(item)]) => one.common(item).and(Some(Bool)),
        (operators::INDEX, [List(item), Int]) => Some(Type::clone(item)),
        ("contains" | "startsWith" | "endsWith", [Text, Text]) => Some(Bool),
        ("size", [Text | List(_)]) | ("int", [Text | Int | Double]) => Some(Int),
        ("double", [Text | Int | Double]) => Some(Double),
        ("string", [Text | Int | Double | Bool]) | ("trim" | "lowerAscii", [Text]) => Some(Text),
        ("split", [Text, Text]) => Some(Type::list_of(Text)),
        ("join", [List(item), Text]) => item.common(&Text),
        _ => None,
    };
    result.ok_or_else(|| misuse(name, operands))
}

fn misuse(name: &str, operands: &[&Type]) -> String {
    let is_function = name.starts_with(|first: char| first.is_ascii_alphabetic());
    let has_text = operands.contains(&&Type::Text);
    let fix = if operands == [&Type::Text, &Type::Text] && COMPARISONS.contains(&name) {
        "as text, 120 would come before 50, so convert both with int(...) or double(...)"
    } else if has_text && operands.iter().any(|operand| operand.is_number()) {
        "parameters and outputs are text, so convert with int(...), double(...) or string(...)"
    } else if has_text && !is_function {
        "parameters and outputs are text, so compare them with text, as in parameters.publish == \"true\""
    } else if operands.contains(&&Type::Int) && operands.contains(&&Type::Double) {
        "write 2.0 for 2, or convert with double(...)"
    } else {
        "give it other operands"
    };
    let operands: Vec<String> = operands.iter().map(ToString::to_string).collect();
    let shown = if name == operators::CONDITIONAL { "?:".into() } else { name.replace(['_', '@'], "") };
    format!(
        "applies {shown} to {}, which it does not take; {fix}",
        if operands.is_empty() { "nothing".into() } else { operands.join(" and ") }
    )
}

pub fn context() -> Context<'static, 'static> {
    Context::with_env(ENVIRONMENT.clone())
}

/// A value as the text of an environment variable. The checker lets no other type get here.
pub fn text_of(value: &Value) -> String {
    match value {
        Value::String(text) => text.to_string(),
        Value::Int(number) => number.to_string(),
        Value::Float(number) => number.to_string(),
        Value::Bool(truth) => truth.to_string(),
        _ => String::new(),
    }
}
