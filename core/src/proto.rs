//! The generated messages.

#[allow(clippy::all)]
pub mod inference {
    include!(concat!(env!("OUT_DIR"), "/inference.rs"));
}

#[allow(clippy::all)]
pub mod link {
    include!(concat!(env!("OUT_DIR"), "/dinfer.v1.rs"));
}
