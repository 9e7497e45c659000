//! A reply's JSON, and the binary tensors that follow it.

use std::collections::HashMap;
use std::io::Write;

use bytes::Bytes;
use serde_json::json;

use super::MAX_JSON_VALUES;
use crate::error::{Error, Result};
use crate::gateway::request::{Answered, Parameter, Reply, Request};
use crate::tasks::in_proportion;
use crate::tensor::{DType, Scalar, Tensor, element_count};
use crate::wording::quoted;

const MAX_REPLY_TEXT_BYTES: usize = 2 << 30;
/// As -2.2250738585072014e-308 is, with its comma.
const LONGEST_NUMBER: usize = 25;

/// Gives whether an output is wanted as binary data. An output's own choice wins.
pub fn binary_choices(request: &Request) -> Result<impl Fn(&str) -> bool + use<>> {
    let all = request.parameters.get("binary_data_output") == Some(&Parameter::Bool(true));
    let mut choices = HashMap::new();
    for output in &request.outputs {
        match output.parameters.get("binary_data") {
            None => {}
            Some(Parameter::Bool(choice)) => drop(choices.insert(output.name.clone(), *choice)),
            Some(_) => return Err(Error::input("binary_data must be true or false.")),
        }
    }
    Ok(move |name: &str| choices.get(name).copied().unwrap_or(all))
}

/// Text may be many times its tensor, so `reserve` is first told the most that each can take, and may refuse.
pub fn write_reply(
    reply: Reply<'_>,
    is_binary: impl Fn(&str) -> bool,
    mut reserve: impl FnMut(usize) -> Result<()>,
) -> Result<(Vec<u8>, Vec<Bytes>)> {
    let (wiring, mut blobs, mut values) = (&reply.model.plan.wiring, Vec::new(), 0);
    let id = if reply.id.is_empty() { String::new() } else { format!(r#""id":{},"#, json!(reply.id)) };
    let (name, version) = (json!(*wiring.model), json!(*wiring.version));
    let mut text = format!(r#"{{{id}"model_name":{name},"model_version":{version},"outputs":["#).into_bytes();
    for (place, output) in reply.outputs.iter().enumerate() {
        let (tensor, comma) = (&output.tensor, if place > 0 { "," } else { "" });
        let (name, datatype, shape) = (json!(*output.name), tensor.dtype().datatype(), json!(tensor.shape()));
        let _ = write!(text, r#"{comma}{{"name":{name},"datatype":"{datatype}","shape":{shape}"#);
        if output.region.is_some() {
            // Triton's C++ client takes any parameter to mean that a blob follows.
        } else if is_binary(&output.name) {
            let _ = write!(text, r#","parameters":{{"binary_data_size":{}}}"#, tensor.data().len());
            blobs.push(tensor.data().clone());
        } else {
            text.extend(br#","data":["#);
            write_values(output, &mut text, &mut values, &mut reserve)?;
            text.push(b']');
        }
        text.push(b'}');
    }
    text.extend(b"]}");
    Ok((text, blobs))
}

/// With commas between them. `count` is of the values that the text has so far.
pub(super) fn write_values(
    output: &Answered,
    text: &mut Vec<u8>,
    count: &mut usize,
    mut reserve: impl FnMut(usize) -> Result<()>,
) -> Result<()> {
    *count += element_count(output.tensor.shape());
    let too_large = |limit, unit| {
        let name = quoted(&output.name);
        Error::too_large(format!("JSON may hold {limit} {unit}; ask for {name} as binary data."))
    };
    if *count > MAX_JSON_VALUES {
        return Err(too_large(MAX_JSON_VALUES, "values"));
    }
    in_proportion(4 * output.tensor.data().len(), || {
        let most = most_text_bytes(&output.tensor);
        if text.len() + most > MAX_REPLY_TEXT_BYTES {
            return Err(too_large(MAX_REPLY_TEXT_BYTES, "bytes"));
        }
        reserve(most)?;
        write_data(output, text)
    })
}

fn most_text_bytes(tensor: &Tensor) -> usize {
    if tensor.dtype() != DType::String {
        return LONGEST_NUMBER * element_count(tensor.shape());
    }
    let escaped = |byte: &u8| match byte {
        b'"' | b'\\' | b'\n' | b'\r' | b'\t' => 2,
        ..0x20 => r"\u0000".len(),
        _ => 1,
    };
    tensor.strings().map(|string| r#""","#.len() + string.iter().map(escaped).sum::<usize>()).sum()
}

fn write_data(Answered { name, tensor, .. }: &Answered, text: &mut Vec<u8>) -> Result<()> {
    if tensor.dtype() == DType::String {
        let not_text = |_| {
            Error::input(format!("The output {} is not UTF-8 text; ask for it as binary data.", quoted(name)))
        };
        for string in tensor.strings() {
            let _ = serde_json::to_writer(&mut *text, std::str::from_utf8(string).map_err(not_text)?);
            text.push(b',');
        }
    } else {
        for value in tensor.scalars() {
            match value {
                Scalar::Bool(flag) => drop(serde_json::to_writer(&mut *text, &flag)),
                Scalar::Whole(number) => drop(serde_json::to_writer(&mut *text, &number)),
                Scalar::Real(number) if number.is_finite() => {
                    drop(serde_json::to_writer(&mut *text, &number))
                }
                Scalar::Real(f64::INFINITY) => text.extend(b"Infinity"),
                Scalar::Real(f64::NEG_INFINITY) => text.extend(b"-Infinity"),
                Scalar::Real(_) => text.extend(b"NaN"),
            }
            text.push(b',');
        }
    }
    text.pop_if(|last| *last == b',');
    Ok(())
}
