//! The JSON of Triton's generate extension, in which each tensor is a plain value under its own name.

use std::io::Write;

use serde_json::json;

use super::data::parse_values;
use super::reader::Reader;
use super::reply::write_values;
use super::request::{check_size, parse_parameter};
use crate::error::{Error, Result};
use crate::gateway::models::{Model, Port};
use crate::gateway::request::{Input, Parameter, Reply, Request};
use crate::tensor::element_count;
use crate::wording::quoted;

/// A key that names no input is a parameter. Those under `parameters` are read in the same way.
pub fn parse_request(body: &[u8], model: &Model) -> Result<Request> {
    check_size(body)?;
    let (mut reader, mut request) = (Reader::of_body(body), Request::default());
    reader.object("The body", |reader, key| match key {
        "parameters" if model.input(key).is_err() => {
            reader.object("'parameters'", |reader, key| parse_member(reader, key, model, &mut request))
        }
        _ => parse_member(reader, key, model, &mut request),
    })?;
    reader.0.finish()?;
    Ok(request)
}

fn parse_member(reader: &mut Reader<'_>, key: &str, model: &Model, request: &mut Request) -> Result<()> {
    // Triton refuses a null, but clients of language models send one for each setting that they leave out.
    if model.policy.generates && reader.is_null()? {
        return Ok(());
    }
    let Ok(port) = model.input(key) else {
        let value = parse_parameter(reader, key)?;
        if let ("id", Parameter::Text(id)) = (key, &value) {
            request.id.clone_from(id);
        }
        request.parameters.set_any(key, value);
        return Ok(());
    };
    let (data, count) = parse_values(reader, port.dtype, &[], true, &format!("the input {}", quoted(key)))?;
    let (datatype, shape) = (port.dtype.datatype().into(), shape_for(port, count)?);
    request.inputs.push(Input { name: key.into(), datatype, shape, ..Input::default() });
    request.raw.push(data);
    Ok(())
}

/// The last free dimension takes whatever the fixed ones leave, and any others are 1.
fn shape_for(port: &Port, count: usize) -> Result<Vec<i64>> {
    let sizes = port.shape.clone().unwrap_or(vec![None]);
    let mut shape: Vec<_> = sizes.iter().map(|size| size.unwrap_or(1)).collect();
    if let Some(free) = sizes.iter().rposition(Option::is_none) {
        shape[free] = count / element_count(&shape).max(1);
    }
    if element_count(&shape) != count {
        let (name, expected) = (quoted(&port.name), &port.shape_text);
        return Err(Error::input(format!(
            "The input {name} has {count} values, which do not make the shape {expected}."
        )));
    }
    Ok(shape.into_iter().map(|size| size as i64).collect())
}

/// A tensor of one element is that value, and any other is a flat list.
pub fn write_reply(reply: &Reply<'_>, mut reserve: impl FnMut(usize) -> Result<()>) -> Result<Vec<u8>> {
    let (wiring, mut count) = (&reply.model.plan.wiring, 0);
    let id = if reply.id.is_empty() { String::new() } else { format!(r#""id":{},"#, json!(reply.id)) };
    let (name, version) = (json!(*wiring.model), json!(*wiring.version));
    let mut text = format!(r#"{{{id}"model_name":{name},"model_version":{version}"#).into_bytes();
    for output in &reply.outputs {
        let (open, close) = if element_count(output.tensor.shape()) == 1 { ("", "") } else { ("[", "]") };
        let _ = write!(text, ",{}:{open}", json!(*output.name));
        write_values(output, &mut text, &mut count, &mut reserve)?;
        text.extend(close.as_bytes());
    }
    text.push(b'}');
    Ok(text)
}
