//! An inference request and its reply, apart from how they travel.

use bytes::Bytes;

use super::models::Model;
use crate::error::{Error, Result};
use crate::execution::sequences::{SequenceId, Start, Step};
use crate::tensor::{Name, Tensor};
use crate::wording::quoted;

/// NumPy's.
pub const MAX_RANK: usize = 64;
pub const MAX_TENSORS: usize = 4096;
/// Each becomes an object of its own in a backend.
pub const MAX_STRINGS: usize = 1 << 20;
pub const REGION: &str = "shared_memory_region";
const LONGEST_SEQUENCE_ID: usize = 256;

/// Others change no answer, and clients send some unasked.
const KNOWN: [&str; 12] = [
    "priority",
    "timeout",
    "sequence_id",
    "sequence_start",
    "sequence_end",
    "classification",
    REGION,
    "shared_memory_byte_size",
    "shared_memory_offset",
    "binary_data",
    "binary_data_size",
    "binary_data_output",
];

#[derive(Clone, Debug, PartialEq)]
pub enum Parameter {
    Bool(bool),
    Whole(i128),
    Text(String),
    Other,
}

#[derive(Clone, Debug, Default)]
pub struct Parameters(Vec<(&'static str, Parameter)>);

impl Parameters {
    pub fn set(&mut self, key: &str, value: Parameter) {
        if let Some(key) = KNOWN.into_iter().find(|known| *known == key) {
            self.0.retain(|(other, _)| *other != key);
            self.0.push((key, value));
        }
    }

    pub fn get(&self, key: &str) -> Option<&Parameter> {
        self.0.iter().find(|(own, _)| *own == key).map(|(_, value)| value)
    }

    /// 0 if it is absent.
    pub fn whole_number(&self, key: &str) -> Result<u64> {
        match self.get(key) {
            None => Ok(0),
            Some(Parameter::Whole(number @ 0..)) => Ok(*number as u64),
            Some(_) => Err(Error::input(format!(
                "The parameter {} must be a whole number of 0 or more.",
                quoted(key)
            ))),
        }
    }

    pub fn flag(&self, key: &str) -> Result<bool> {
        match self.get(key) {
            None => Ok(false),
            Some(Parameter::Bool(flag)) => Ok(*flag),
            Some(_) => Err(Error::input(format!("The parameter {} must be true or false.", quoted(key)))),
        }
    }

    pub fn step(&self) -> Result<Option<Step>> {
        let id = match self.get("sequence_id") {
            Some(Parameter::Text(text)) if text.chars().count() > LONGEST_SEQUENCE_ID => {
                return Err(Error::input(format!(
                    "A sequence_id may have at most {LONGEST_SEQUENCE_ID} characters."
                )));
            }
            Some(Parameter::Text(text)) => (!text.is_empty()).then(|| SequenceId::Text(text.clone())),
            _ => Some(self.whole_number("sequence_id")?).filter(|number| *number > 0).map(SequenceId::Number),
        };
        let (starts, ends) = (self.flag("sequence_start")?, self.flag("sequence_end")?);
        if id.is_none() && (starts || ends) {
            return Err(Error::input(
                "sequence_start and sequence_end need a sequence_id other than 0 or an empty string.",
            ));
        }
        Ok(id.map(|id| Step { id, start: if starts { Start::Yes } else { Start::No }, ends }))
    }
}

#[derive(Debug, Default)]
pub struct Input {
    pub name: String,
    pub datatype: String,
    /// With at most one size more than a tensor may have.
    pub shape: Vec<i64>,
    pub parameters: Parameters,
    /// A serialized InferTensorContents. It is read only once its shape has been checked.
    pub contents: Bytes,
}

#[derive(Debug, Default)]
pub struct Output {
    pub name: String,
    pub parameters: Parameters,
}

#[derive(Debug, Default)]
pub struct Request {
    pub model: String,
    pub version: String,
    pub id: String,
    pub parameters: Parameters,
    pub inputs: Vec<Input>,
    pub outputs: Vec<Output>,
    /// One for each input that is not in shared memory, unless the inputs have typed contents.
    pub raw: Vec<Bytes>,
    /// Of the message that those are parts of. All of it stays in memory for as long as they do.
    pub buffer_bytes: usize,
}

pub struct Answered {
    pub name: Name,
    pub tensor: Tensor,
    /// The client's region that it was written to, in place of the reply.
    pub region: Option<String>,
}

pub struct Reply<'a> {
    pub model: &'a Model,
    pub id: &'a str,
    pub outputs: Vec<Answered>,
}
