//! The protocol's gRPC messages.
//!
//! A request is walked field by field, and not decoded whole. Its tensors then stay where they came, and it
//! takes memory only for what is within the limits: decoded, two bytes of it could take two hundred.

use bytes::{Buf, Bytes};
use prost::Message;
use prost::encoding::{WireType, decode_key, decode_varint, encode_key, encode_varint};

use super::request::{Input, MAX_RANK, MAX_TENSORS, Output, Parameter, REGION, Reply, Request};
use crate::error::{Error, Result};
use crate::proto::inference::infer_parameter::ParameterChoice;
use crate::proto::inference::model_infer_response::InferOutputTensor;
use crate::proto::inference::{InferParameter, ModelInferResponse, ModelStreamInferResponse};
use crate::tensor::{DType, element_count, push_string};
use crate::wording::{brief, format_shape};

const RAW_OUTPUT_CONTENTS: u32 = 6;
const INFER_RESPONSE: u32 = 2;

enum Field {
    Varint(u64),
    /// Of a fixed size, or with its length before it.
    Bytes(Bytes),
}

/// None if the message is damaged.
fn each_field(mut message: Bytes, mut visit: impl FnMut(u32, Field) -> Option<()>) -> Option<()> {
    while message.has_remaining() {
        let (number, wire_type) = decode_key(&mut message).ok()?;
        let length = match wire_type {
            WireType::Varint => {
                visit(number, Field::Varint(decode_varint(&mut message).ok()?))?;
                continue;
            }
            WireType::ThirtyTwoBit => 4,
            WireType::SixtyFourBit => 8,
            WireType::LengthDelimited => usize::try_from(decode_varint(&mut message).ok()?).ok()?,
            WireType::StartGroup | WireType::EndGroup => return None,
        };
        visit(number, Field::Bytes((length <= message.len()).then(|| message.split_to(length))?))?;
    }
    Some(())
}

impl Field {
    fn bytes(self) -> Option<Bytes> {
        if let Self::Bytes(bytes) = self { Some(bytes) } else { None }
    }

    fn text(self) -> Option<String> {
        std::str::from_utf8(&self.bytes()?).ok().map(String::from)
    }

    /// Of a repeated field, which may be packed or not.
    fn each_varint(self, mut visit: impl FnMut(u64)) -> Option<()> {
        match self {
            Self::Varint(value) => visit(value),
            Self::Bytes(packed) => {
                let mut rest = &packed[..];
                while !rest.is_empty() {
                    visit(decode_varint(&mut rest).ok()?);
                }
            }
        }
        Some(())
    }
}

pub fn parse_request(message: Bytes) -> Result<Request> {
    let (mut request, length) = (Request::default(), message.len());
    let parsed = each_field(message, |number, field| {
        let most = request.inputs.len().max(request.outputs.len()).max(request.raw.len());
        match number {
            1 => request.model = field.text()?,
            2 => request.version = field.text()?,
            3 => request.id = field.text()?,
            4 => parse_parameter(field, |key, value| request.parameters.set_any(key, value))?,
            5..=7 if most > MAX_TENSORS => {}
            5 => request.inputs.push(parse_input(field)?),
            6 => request.outputs.push(parse_output(field)?),
            7 => request.raw.push(field.bytes()?),
            _ => {}
        }
        Some(())
    });
    request.buffer_bytes = if request.raw.is_empty() { 0 } else { length };
    parsed.map(|()| request).ok_or_else(|| Error::input("The request is not a valid message for this call."))
}

fn parse_input(field: Field) -> Option<Input> {
    let mut input = Input::default();
    each_field(field.bytes()?, |number, field| {
        match number {
            1 => input.name = field.text()?,
            2 => input.datatype = field.text()?,
            3 => field.each_varint(|size| {
                input.shape.extend((input.shape.len() <= MAX_RANK).then_some(size as i64))
            })?,
            4 => parse_parameter(field, |key, value| input.parameters.set(key, value))?,
            5 if input.contents.is_empty() => input.contents = field.bytes()?,
            5 => return None, // no encoder writes a message in two parts
            _ => {}
        }
        Some(())
    })?;
    Some(input)
}

fn parse_output(field: Field) -> Option<Output> {
    let mut output = Output::default();
    each_field(field.bytes()?, |number, field| {
        match number {
            1 => output.name = field.text()?,
            2 => parse_parameter(field, |key, value| output.parameters.set(key, value))?,
            _ => {}
        }
        Some(())
    })?;
    Some(output)
}

fn parse_parameter(entry: Field, set: impl FnOnce(&str, Parameter)) -> Option<()> {
    let (mut key, mut choice) = (String::new(), None);
    each_field(entry.bytes()?, |number, field| {
        match number {
            1 => key = field.text()?,
            2 => choice = InferParameter::decode(field.bytes()?).ok()?.parameter_choice,
            _ => {}
        }
        Some(())
    })?;
    let value = match choice {
        Some(ParameterChoice::BoolParam(flag)) => Parameter::Bool(flag),
        Some(ParameterChoice::Int64Param(number)) => Parameter::Whole(number.into()),
        Some(ParameterChoice::Uint64Param(number)) => Parameter::Whole(number.into()),
        Some(ParameterChoice::StringParam(text)) => Parameter::Text(text),
        Some(ParameterChoice::DoubleParam(number)) => Parameter::Real(number),
        None => Parameter::Other,
    };
    set(&key, value);
    Some(())
}

/// The bytes of a tensor that came as typed contents. It fails with a clause for a sentence.
pub fn parse_contents(contents: Bytes, dtype: DType, shape: &[usize]) -> std::result::Result<Bytes, String> {
    let expected = element_count(shape);
    let (own_number, name) = match dtype {
        DType::Bool => (1, "bool"),
        DType::Int8 | DType::Int16 | DType::Int32 => (2, "int"),
        DType::Int64 => (3, "int64"),
        DType::UInt8 | DType::UInt16 | DType::UInt32 => (4, "uint"),
        DType::UInt64 => (5, "uint64"),
        DType::Float32 => (6, "fp32"),
        DType::Float64 => (7, "fp64"),
        DType::String => (8, "bytes"),
        _ if expected == 0 => return Ok(Bytes::new()),
        _ => return Err(format!("{} can travel only in raw_input_contents", dtype.datatype())),
    };
    let (mut data, mut count, mut outlier, size) = (Vec::new(), 0, None, dtype.size());
    let parsed = each_field(contents, |number, field| {
        match dtype {
            _ if number != own_number => {}
            DType::String => {
                let text = field.bytes()?;
                count += 1;
                (count <= expected).then(|| push_string(&mut data, &text));
            }
            DType::Float32 | DType::Float64 => {
                let values = field.bytes().filter(|values| values.len() % size == 0)?;
                count += values.len() / size;
                data.extend_from_slice(&values);
            }
            _ => field.each_varint(|raw| {
                let value = match own_number {
                    1 => i128::from(raw != 0),
                    2 => (raw as i32).into(),
                    3 => (raw as i64).into(),
                    4 => (raw as u32).into(),
                    _ => raw.into(),
                };
                outlier = outlier.or((!dtype.holds(value)).then_some(value));
                count += 1;
                (count <= expected).then(|| data.extend_from_slice(&value.to_le_bytes()[..size]));
            })?,
        }
        Some(())
    });
    match (parsed, outlier) {
        (None, _) => Err("its contents are not a valid message".into()),
        _ if count != expected => Err(format!(
            "expected {expected} values in {name}_contents for {}, but got {count}",
            format_shape(shape)
        )),
        (_, Some(value)) => Err(format!("{value} is outside the range of {}", dtype.datatype())),
        _ => Ok(data.into()),
    }
}

/// As parts, among which are its tensors' own bytes. Those are always raw, as Triton's are.
pub fn write_reply(reply: Reply<'_>, on_stream: bool) -> Vec<Bytes> {
    let (wiring, mut blobs) = (&reply.model.plan.wiring, Vec::new());
    let mut response = if on_stream { on_a_stream(reply.is_last) } else { ModelInferResponse::default() };
    (response.model_name, response.model_version) = (wiring.model.to_string(), wiring.version.to_string());
    response.id = reply.id.into();
    if !reply.model.sequence_models.is_empty() {
        let names = serde_json::Value::from_iter(reply.model.sequence_models.iter().map(|name| &**name));
        response
            .parameters
            .extend([parameter("sequence_models", ParameterChoice::StringParam(names.to_string()))]);
    }
    for output in reply.outputs {
        let mut data = output.tensor.data().clone();
        let mut described = InferOutputTensor {
            name: output.name.to_string(),
            datatype: output.tensor.dtype().datatype().into(),
            shape: output.tensor.shape().iter().map(|size| *size as i64).collect(),
            ..InferOutputTensor::default()
        };
        if let Some(region) = output.region {
            let size = ParameterChoice::Int64Param(std::mem::take(&mut data).len() as i64); // clients count the blobs
            described.parameters.extend([parameter(REGION, ParameterChoice::StringParam(region))]);
            described.parameters.extend([parameter("shared_memory_byte_size", size)]);
        }
        response.outputs.push(described);
        blobs.extend([field_start(RAW_OUTPUT_CONTENTS, data.len()), data]);
    }
    blobs.insert(0, response.encode_to_vec().into());
    if on_stream {
        blobs.insert(0, field_start(INFER_RESPONSE, blobs.iter().map(Bytes::len).sum()));
    }
    blobs
}

/// An error does not end a stream.
pub fn write_stream_failure(error: &Error, model_name: String, id: String) -> Vec<Bytes> {
    let infer_response = Some(ModelInferResponse { model_name, id, ..on_a_stream(true) });
    vec![
        ModelStreamInferResponse { error_message: brief(&error.text), infer_response }.encode_to_vec().into(),
    ]
}

fn on_a_stream(is_last: bool) -> ModelInferResponse {
    let parameters = [parameter("triton_final_response", ParameterChoice::BoolParam(is_last))].into();
    ModelInferResponse { parameters, ..ModelInferResponse::default() }
}

fn parameter(key: &str, choice: ParameterChoice) -> (String, InferParameter) {
    (key.into(), InferParameter { parameter_choice: Some(choice) })
}

fn field_start(number: u32, length: usize) -> Bytes {
    let mut start = Vec::with_capacity(11);
    encode_key(number, WireType::LengthDelimited, &mut start);
    encode_varint(length as u64, &mut start);
    start.into()
}
