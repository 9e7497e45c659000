//! An inference request and its reply, apart from how they travel.

use bytes::Bytes;
use serde_json::json;

use super::models::Model;
use crate::error::{Error, Result};
use crate::execution::sequences::{SequenceId, Start, Step};
use crate::tensor::{Name, Tensor, Value};
use crate::wording::quoted;

/// NumPy's.
pub const MAX_RANK: usize = 64;
pub const MAX_TENSORS: usize = 4096;
/// Each becomes an object of its own in a backend.
pub const MAX_STRINGS: usize = 1 << 20;
pub const REGION: &str = "shared_memory_region";
pub const EMPTY_FINAL: &str = "triton_enable_empty_final_response";
const LONGEST_SEQUENCE_ID: usize = 256;

/// Of a request's own parameters, which only a program can use.
const MOST_CUSTOM: usize = 256;

/// A client's parameters whose names begin so reach no program.
const RESERVED: [&str; 2] = ["triton_", "dinfer_"];

/// Others are for programs, and clients send some unasked.
const KNOWN: [&str; 13] = [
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
    EMPTY_FINAL,
];

#[derive(Clone, Debug, PartialEq)]
pub enum Parameter {
    Bool(bool),
    Whole(i128),
    Real(f64),
    Text(String),
    Other,
}

#[derive(Clone, Debug, Default)]
pub struct Parameters {
    known: Vec<(&'static str, Parameter)>,
    /// With at most one more than a program may be given.
    custom: Vec<(String, Parameter)>,
}

impl Parameters {
    pub fn set(&mut self, key: &str, value: Parameter) {
        if let Some(key) = KNOWN.into_iter().find(|known| *known == key) {
            self.known.retain(|(other, _)| *other != key);
            self.known.push((key, value));
        }
    }

    /// For a request as a whole, whose other parameters are kept too.
    pub fn set_any(&mut self, key: &str, value: Parameter) {
        if KNOWN.contains(&key) {
            self.set(key, value);
        } else if self.custom.len() <= MOST_CUSTOM && !RESERVED.iter().any(|start| key.starts_with(start)) {
            self.custom.push((key.into(), value));
        }
    }

    /// For the gateway's own word to a program, which no client can give.
    pub fn set_reserved(&mut self, key: &'static str, value: Parameter) {
        self.custom.push((key.into(), value));
    }

    /// Those that the protocol gives no meaning, as a JSON object.
    pub fn custom_json(&self) -> Result<String> {
        if self.custom.len() > MOST_CUSTOM {
            return Err(Error::input(format!("A request may have at most {MOST_CUSTOM} parameters.")));
        }
        let json = |value: &Parameter| match value {
            Parameter::Bool(flag) => json!(flag),
            Parameter::Whole(number) => json!(number),
            Parameter::Real(number) => json!(number),
            Parameter::Text(text) => json!(text),
            Parameter::Other => json!(null),
        };
        Ok(serde_json::Value::Object(
            self.custom.iter().map(|(key, value)| (key.clone(), json(value))).collect(),
        )
        .to_string())
    }

    /// About the bytes that they hold.
    pub fn size(&self) -> usize {
        let text = |value: &Parameter| if let Parameter::Text(text) = value { text.len() } else { 0 };
        let known = self.known.iter().map(|(_, value)| text(value));
        known.chain(self.custom.iter().map(|(key, value)| key.len() + text(value))).sum()
    }

    pub fn get(&self, key: &str) -> Option<&Parameter> {
        self.known.iter().find(|(own, _)| *own == key).map(|(_, value)| value)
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
    /// From another model, in place of any data.
    pub value: Option<Value>,
}

impl Input {
    /// None for a value that is no tensor.
    pub fn of(name: &str, value: Value) -> Option<Self> {
        let (dtype, shape) = value.form()?;
        let (datatype, shape) = (dtype.datatype().into(), shape.iter().map(|size| *size as i64).collect());
        Some(Self { name: name.into(), datatype, shape, value: Some(value), ..Self::default() })
    }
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
    /// Only a decoupled model gives others before it. Its last may have no outputs.
    pub is_last: bool,
}
