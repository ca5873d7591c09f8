//! The protobuf messages, generated from `wire.proto`.
#![allow(clippy::enum_variant_names)]

include!(concat!(env!("OUT_DIR"), "/wire.rs"));

impl From<&str> for Id {
    fn from(value: &str) -> Self {
        Self { value: value.into() }
    }
}

impl agent_call::Kind {
    pub fn call(self) -> AgentCall {
        AgentCall { kind: self.into(), ..Default::default() }
    }
}

impl operation::Kind {
    pub fn operation(self) -> Operation {
        Operation { kind: self.into(), ..Default::default() }
    }
}
