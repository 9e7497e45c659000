//! The protocol's JSON. Numbers are read straight into their tensor, and written straight from it.

mod data;
pub mod generate;
pub mod openai;
mod reader;
mod reply;
mod request;

pub use self::reply::{binary_choices, write_reply};
pub use self::request::{parse_call_parameters, parse_request};

pub const MAX_JSON_BYTES: usize = 64 << 20;
pub const MAX_JSON_VALUES: usize = 8 << 20;
