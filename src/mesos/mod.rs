//! The Mesos side: moves the engine's calls to a master, and its events back. Protobuf types stay in here.

mod calls;
pub mod discovery;
mod events;
pub mod http;
pub mod operator;
mod recordio;
mod resources;
pub mod sandbox;
pub mod session;

#[allow(clippy::enum_variant_names)]
mod wire {
    include!(concat!(env!("OUT_DIR"), "/wire.rs"));

    impl From<&str> for Id {
        fn from(value: &str) -> Self {
            Self { value: value.into() }
        }
    }
}
