//! A request's JSON, and the binary tensors that follow it.

use bytes::Bytes;
use jiter::Peek;

use super::data::parse_data;
use super::reader::{Reader, whole_number};
use super::{MAX_JSON_BYTES, MAX_JSON_VALUES};
use crate::error::{Error, Result};
use crate::gateway::request::{Input, MAX_RANK, Output, Parameter, Parameters, REGION, Request};
use crate::wording::quoted;

pub fn parse_request(mut body: Bytes, json_length: usize, any_nesting: bool) -> Result<Request> {
    let buffer_bytes = if json_length < body.len() { body.len() } else { 0 };
    let text = body.split_to(json_length);
    check_size(&text)?;
    let (mut request, mut has_inputs) = (Request { buffer_bytes, ..Request::default() }, false);
    let mut reader = Reader::of_body(&text);
    reader.object("The body", |reader, key| match key {
        "id" | "parameters" | "outputs" if reader.is_null()? => Ok(()),
        "id" => reader.string("The id").map(|id| request.id = id),
        "parameters" => parse_parameters(reader, |key, value| request.parameters.set_any(key, value)),
        "outputs" => {
            request.outputs.clear();
            reader.list("'outputs'", |reader| parse_output(reader).map(|output| request.outputs.push(output)))
        }
        "inputs" if !std::mem::replace(&mut has_inputs, true) => reader.list("'inputs'", |reader| {
            let (input, data) = parse_input(reader, &mut body, any_nesting)?;
            request.inputs.push(input);
            request.raw.extend(data);
            Ok(())
        }),
        "inputs" => Err(Error::input("'inputs' is given twice.")),
        _ => reader.skip().map(drop),
    })?;
    reader.0.finish()?;
    match (has_inputs, body.len()) {
        (false, _) => Err(Error::input("'inputs' must be a list.")),
        (true, 0) => Ok(request),
        (true, left) => Err(Error::input(format!("The body has {left} bytes that belong to no input."))),
    }
}

pub(super) fn check_size(text: &[u8]) -> Result<()> {
    let advice = "send tensors as binary data";
    if text.len() > MAX_JSON_BYTES {
        return Err(Error::too_large(format!(
            "JSON may take {MAX_JSON_BYTES} bytes, not {}; {advice}.",
            text.len()
        )));
    }
    if text.len() > MAX_JSON_VALUES
        && text.iter().filter(|byte| b",[{".contains(byte)).count() > MAX_JSON_VALUES
    {
        return Err(Error::too_large(format!("JSON may hold {MAX_JSON_VALUES} values; {advice}.")));
    }
    Ok(())
}

/// Also gives its bytes, from its data or from the front of `binary`, unless it is in shared memory.
fn parse_input(
    reader: &mut Reader<'_>,
    binary: &mut Bytes,
    any_nesting: bool,
) -> Result<(Input, Option<Bytes>)> {
    let (mut name, mut shape, mut datatype, mut parameters) =
        (None::<String>, None, None, Parameters::default());
    // Data that come before their type and shape are passed over, and read when those are known.
    let (mut data, mut passed_over) = (None, None);
    let what = |name: &Option<String>| {
        name.as_ref().map_or("an input".into(), |name| format!("the input {}", quoted(name)))
    };
    reader.object("An input", |reader, key| {
        match (key, &datatype, &shape) {
            ("name", ..) => name = Some(reader.string("An input's name")?),
            ("shape", _, None) => shape = Some(parse_shape(reader, &what(&name))?),
            ("datatype", None, _) => {
                datatype = Some(reader.string(&format!("The datatype of {}", what(&name)))?)
            }
            ("parameters", ..) if !reader.is_null()? => {
                parse_parameters(reader, |key, value| parameters.set(key, value))?
            }
            ("parameters", ..) => {}
            ("data", Some(datatype), Some(shape)) => {
                data = Some(parse_data(reader, datatype, shape, any_nesting, &what(&name))?)
            }
            ("data", ..) => passed_over = Some(reader.skip()?),
            _ => drop(reader.skip()?),
        }
        Ok(())
    })?;
    let what = what(&name);
    let name = name.ok_or_else(|| Error::input("An input's name must be a string."))?;
    let shape = shape.ok_or_else(|| Error::input(format!("The shape of {what} must be a list.")))?;
    let datatype =
        datatype.ok_or_else(|| Error::input(format!("The datatype of {what} must be a string.")))?;
    if let Some(text) = passed_over {
        data = Some(parse_data(&mut Reader::new(text), &datatype, &shape, any_nesting, &what)?);
    }
    let data = match (data, parameters.get("binary_data_size"), parameters.get(REGION)) {
        (Some(data), None, None) => Some(data),
        (None, None, Some(_)) => None,
        (None, Some(Parameter::Whole(size)), None) if (0..=binary.len() as i128).contains(size) => {
            Some(binary.split_to(*size as usize))
        }
        (None, Some(Parameter::Whole(size)), None) => {
            return Err(Error::input(format!(
                "The body has {} bytes left for {what}, not {size}.",
                binary.len()
            )));
        }
        (None, Some(_), None) => {
            return Err(Error::input(format!("The binary_data_size of {what} must be a whole number.")));
        }
        _ => {
            return Err(Error::input(format!(
                "Exactly one of data, binary_data_size and {REGION} must be given for {what}."
            )));
        }
    };
    let shape = shape.iter().map(|size| *size as i64).collect();
    Ok((Input { name, datatype, shape, parameters, ..Input::default() }, data))
}

fn parse_shape(reader: &mut Reader<'_>, what: &str) -> Result<Vec<usize>> {
    let mut shape = Vec::new();
    reader.list(&format!("The shape of {what}"), |reader| {
        let size = whole_number(reader.skip()?)
            .filter(|size| (0..=i64::MAX.into()).contains(size) && shape.len() < MAX_RANK);
        let wrong = || {
            Error::input(format!("The shape of {what} must be up to {MAX_RANK} whole numbers of 0 or more."))
        };
        shape.push(size.ok_or_else(wrong)? as usize);
        Ok(())
    })?;
    Ok(shape)
}

fn parse_output(reader: &mut Reader<'_>) -> Result<Output> {
    let (mut name, mut parameters) = (None, Parameters::default());
    reader.object("An output", |reader, key| match key {
        "name" => reader.string("An output's name").map(|given| name = Some(given)),
        "parameters" if reader.is_null()? => Ok(()),
        "parameters" => parse_parameters(reader, |key, value| parameters.set(key, value)),
        _ => reader.skip().map(drop),
    })?;
    Ok(Output { name: name.ok_or_else(|| Error::input("An output's name must be a string."))?, parameters })
}

/// As a program gives them for a call.
pub fn parse_call_parameters(text: &str) -> Result<Parameters> {
    let mut parameters = Parameters::default();
    if !text.is_empty() {
        parse_parameters(&mut Reader::new(text.as_bytes()), |key, value| parameters.set_any(key, value))?;
    }
    Ok(parameters)
}

fn parse_parameters(reader: &mut Reader<'_>, mut set: impl FnMut(&str, Parameter)) -> Result<()> {
    reader.object("'parameters'", |reader, key| parse_parameter(reader, key).map(|value| set(key, value)))
}

pub(super) fn parse_parameter(reader: &mut Reader<'_>, key: &str) -> Result<Parameter> {
    let value = match reader.0.peek()? {
        Peek::String => Some(Parameter::Text(reader.0.known_str()?.into())),
        peek @ (Peek::True | Peek::False) => Some(Parameter::Bool(reader.0.known_bool(peek)?)),
        Peek::Null | Peek::Array | Peek::Object => None,
        _ => match reader.skip()? {
            text if text.iter().any(|byte| b".eEnN".contains(byte)) => {
                Some(Parameter::Real(Reader::new(text).0.next_float()?))
            }
            text => whole_number(text)
                .filter(|n| (i64::MIN.into()..=u64::MAX.into()).contains(n))
                .map(Parameter::Whole),
        },
    };
    let wrong = || format!("The parameter {} must be a string, a 64-bit number, true or false.", quoted(key));
    value.ok_or_else(|| Error::input(wrong()))
}
