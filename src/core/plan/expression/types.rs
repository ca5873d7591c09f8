//! The types of an expression's values.

use std::fmt;

#[derive(Clone, Debug, PartialEq)]
pub enum Type {
    Bool,
    Int,
    Double,
    Text,
    List(Box<Type>),
    /// The items of an empty list, which go with any type.
    Nothing,
}

impl Type {
    pub fn list_of(item: Self) -> Self {
        Self::List(Box::new(item))
    }

    pub fn is_number(&self) -> bool {
        matches!(self, Self::Int | Self::Double)
    }

    /// The one type that values of both have.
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
