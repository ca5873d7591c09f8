//! The protobuf messages, generated from `wire.proto`.
#![allow(clippy::enum_variant_names)]

include!(concat!(env!("OUT_DIR"), "/wire.rs"));

impl From<&str> for Id {
    fn from(value: &str) -> Self {
        Self { value: value.into() }
    }
}
