//! The little of an OpenAI request that the core needs.

use super::reader::Reader;
use super::request::check_size;
use crate::error::{Error, Result};

/// Its model, and whether it asks for a stream.
pub fn parse_head(body: &[u8]) -> Result<(String, bool)> {
    check_size(body)?;
    let (mut reader, mut model, mut streams) = (Reader::of_body(body), None, false);
    reader.object("The body", |reader, key| match key {
        "model" => reader.string("'model'").map(|name| model = Some(name)),
        "stream" => reader.skip().map(|value| streams = value == b"true"),
        _ => reader.skip().map(drop),
    })?;
    reader.0.finish()?;
    Ok((model.ok_or_else(|| Error::input("'model' must be a string."))?, streams))
}
