//! Checks a request's tensors against its model. Names, types, shapes and sizes come before any data.

use super::models::{Model, Port, admits, filled};
use super::protobuf::parse_contents;
use super::regions::Regions;
use super::request::{Input, MAX_RANK, MAX_STRINGS, MAX_TENSORS, REGION, Request};
use crate::error::{Error, Result};
use crate::tensor::{DType, Tensor, Value, Values, element_count, find};
use crate::wording::{format_shape, quoted};

/// Gives them under the model's own names, and in its own shapes.
pub fn check_inputs(request: &mut Request, model: &Model, regions: &Regions, limit: usize) -> Result<Values> {
    if request.inputs.len().max(request.outputs.len()) > MAX_TENSORS {
        return Err(Error::input(format!(
            "A request may name at most {MAX_TENSORS} inputs, and as many outputs."
        )));
    }
    let inline = request.inputs.iter().filter(|input| input.parameters.get(REGION).is_none()).count();
    let count = request.raw.len();
    if count != 0 && count != inline {
        let text =
            format!("A raw request has one blob for each input; this has {count} for {inline} inputs.");
        return Err(Error::input(text));
    }
    let (mut values, mut blobs) = (Values::new(), std::mem::take(&mut request.raw).into_iter());
    let (mut total, mut strings, mut rows) = (0usize, 0usize, None);
    for mut input in std::mem::take(&mut request.inputs) {
        let (port, name) = (model.input(&input.name)?, || quoted(&input.name));
        let shape = check_shape(&input, port, limit)?;
        if let Some(most) = model.strict_batch() {
            check_rows(&input.name, shape.first().copied().unwrap_or_default(), &mut rows, most)?;
        }
        let window = regions.window(&input.name, &input.parameters)?;
        let elements = element_count(&shape);
        strings = strings.saturating_add(if port.dtype == DType::String { elements } else { 0 });
        if strings > MAX_STRINGS {
            let text = format!("A request may hold {MAX_STRINGS} strings; this has {strings} or more.");
            return Err(Error::too_large(text));
        }
        let size = elements.saturating_mul(port.dtype.size());
        total = total.saturating_add(window.as_ref().map_or(size, |window| window.size.max(size)));
        if total > limit {
            let text =
                format!("The request's tensors take {total} bytes or more; this server's limit is {limit}.");
            return Err(Error::too_large(text));
        }
        if find(&values, &port.tensor).is_some() {
            return Err(Error::input(format!("The input {} is given twice.", quoted(&port.name))));
        }
        if (count != 0 || window.is_some()) && !input.contents.is_empty() {
            let text =
                format!("The input {} is raw or in shared memory, so it takes no typed contents.", name());
            return Err(Error::input(text));
        }
        let tensor_of = |data| parse_tensor(port, shape.clone(), data);
        let value = match (input.value.take(), window) {
            (Some(value), _) => Ok(value),
            (None, Some(window)) => tensor_of(window.read()?),
            (None, None) => blobs
                .next()
                .map_or_else(|| parse_contents(input.contents.clone(), port.dtype, &shape), Ok)
                .and_then(tensor_of),
        };
        let wrong = |reason| Error::input(format!("The input {} has the wrong data: {reason}.", name()));
        values.push((port.tensor.clone(), for_model(port, &shape, value.map_err(wrong)?)));
    }
    let missing = model.inputs.iter().filter(|port| !port.optional && find(&values, &port.tensor).is_none());
    let describe =
        |port: &Port| format!("the input {} ({} {})", quoted(&port.name), port.dtype.name(), port.shape_text);
    match missing.take(12).map(describe).collect::<Vec<_>>() {
        lacking if lacking.is_empty() => Ok(values),
        lacking => Err(Error::input(format!("The request lacks {}.", lacking.join("; ")))),
    }
}

/// `earlier` are the rows of the inputs before it.
fn check_rows(name: &str, rows: usize, earlier: &mut Option<usize>, most: usize) -> Result<()> {
    let problem = match *earlier.get_or_insert(rows) {
        others if others != rows => format!("the others have {others}"),
        _ if rows > most => format!("the model's batch size must be at most {most}"),
        _ => return Ok(()),
    };
    Err(Error::input(format!("The input {} has a batch size of {rows}, but {problem}.", quoted(name))))
}

fn check_shape(input: &Input, port: &Port, limit: usize) -> Result<Vec<usize>> {
    let (name, expected) = (|| quoted(&input.name), port.dtype.datatype());
    if input.datatype != expected {
        let given = quoted(&input.datatype);
        return Err(Error::input(format!(
            "The input {} has the datatype {given}; expected {expected}.",
            name()
        )));
    }
    let shape: Vec<_> =
        input.shape.iter().take(MAX_RANK).map_while(|size| usize::try_from(*size).ok()).collect();
    let given = || format_shape(&input.shape[..input.shape.len().min(MAX_RANK)]);
    if shape.len() < input.shape.len() {
        return Err(Error::input(format!(
            "The input {} has the shape {}, which is invalid.",
            name(),
            given()
        )));
    }
    if port.shape.as_ref().is_some_and(|sizes| !admits(sizes, &shape)) {
        let (name, expected) = (quoted(&port.name), &port.shape_text);
        return Err(Error::input(format!(
            "The input {name} has the shape {}; expected {expected}.",
            given()
        )));
    }
    // Its other sizes cost nothing to claim, but a sum over the empty axis would be as large as they are.
    let most = limit / port.dtype.size();
    if shape.contains(&0)
        && shape.iter().fold(1usize, |count, size| count.saturating_mul((*size).max(1))) > most
    {
        return Err(Error::too_large(format!(
            "The input {} is empty, but the other sizes in {} are over this server's limit of {most} values.",
            name(),
            given(),
        )));
    }
    Ok(shape)
}

fn parse_tensor(
    port: &Port,
    shape: Vec<usize>,
    mut data: bytes::Bytes,
) -> std::result::Result<Value, String> {
    // Any byte but 0 is true, while engines count on 0 and 1.
    if port.dtype == DType::Bool && data.iter().any(|byte| *byte > 1) {
        data = data.iter().map(|byte| u8::from(*byte != 0)).collect();
    }
    Tensor::new(port.dtype, shape, data).map(Value::Tensor)
}

fn for_model(port: &Port, shape: &[usize], value: Value) -> Value {
    match port.reshape.as_ref().zip(port.shape.as_ref()) {
        Some((own, seen)) => value.reshaped(filled(own, shape, seen)),
        None => value,
    }
}
