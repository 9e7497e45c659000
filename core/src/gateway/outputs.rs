//! The outputs that a request asks for, as its client is to see them.

use super::classification::classify;
use super::models::{Model, Port, admits, filled};
use super::regions::{Regions, Window};
use super::request::{Answered, Output};
use crate::error::{Error, Result};
use crate::tasks::in_proportion;
use crate::tensor::{Name, Value, Values, find};
use crate::wording::{format_shape, quoted};

/// Protobuf stops at 2 GiB.
const MAX_REPLY_BYTES: usize = (1 << 31) - (1 << 20);

pub struct Wanted {
    /// As it was asked for, which may be by an alias.
    name: Name,
    /// Its place among the model's outputs.
    port: usize,
    classes: usize,
    window: Option<Window>,
}

/// In the request's order, or under a contract in that of their names, as from Triton. None means all.
pub fn wanted_outputs(asked: &[Output], model: &Model, regions: &Regions) -> Result<Vec<Wanted>> {
    let plain =
        |(port, own): (usize, &Port)| Wanted { name: own.name.clone(), port, classes: 0, window: None };
    let mut wanted: Vec<_> =
        model.outputs.iter().enumerate().filter(|_| asked.is_empty()).map(plain).collect();
    for Output { name, parameters } in asked {
        let own = model.output(name)?;
        let output = Wanted {
            name: name.as_str().into(),
            port: model.outputs.iter().position(|port| std::ptr::eq(port, own)).expect("it is one of them"),
            window: regions.window(name, parameters)?,
            classes: parameters.whole_number("classification")? as usize,
        };
        match wanted.iter_mut().find(|earlier| earlier.name == output.name) {
            Some(earlier) => *earlier = output,
            None => wanted.push(output),
        }
    }
    if model.policy.has_contract {
        wanted.sort_by(|one, other| one.name.cmp(&other.name));
    }
    Ok(wanted)
}

/// The model's own names for them.
pub fn tensors_of(wanted: &[Wanted], model: &Model) -> Vec<Name> {
    wanted.iter().map(|output| model.outputs[output.port].tensor.clone()).collect()
}

pub fn answer(wanted: &[Wanted], results: &Values, model: &Model) -> Result<Vec<Answered>> {
    let (mut answered, mut total) = (Vec::with_capacity(wanted.len()), 0);
    for Wanted { name, port, classes, window } in given(wanted, results, model) {
        let port = &model.outputs[*port];
        let Value::Tensor(mut tensor) = for_clients(port, results)? else {
            unreachable!("only a step's outputs are kept")
        };
        if *classes > 0 {
            let size = 16 * tensor.data().len();
            tensor = in_proportion(size, || classify(name, &tensor, *classes, port, model.policy.max_batch))?;
        }
        match window {
            Some(window) => window.write(name, tensor.data())?,
            None => total += tensor.data().len(),
        }
        if total > MAX_REPLY_BYTES {
            return Err(Error::too_large(
                "The outputs take over 2 GiB, which one response cannot hold; ask for less.",
            ));
        }
        let region = window.as_ref().map(|window| window.region.clone());
        answered.push(Answered { name: name.clone(), tensor, region });
    }
    Ok(answered)
}

/// For another model, which takes them wherever they are.
pub fn values_of(wanted: &[Wanted], results: &Values, model: &Model) -> Result<Values> {
    let value =
        |output: &Wanted| Ok((output.name.clone(), for_clients(&model.outputs[output.port], results)?));
    given(wanted, results, model).into_iter().map(value).collect()
}

/// A program may leave any out, and so may an ensemble. As from Triton, a program's come in its own order.
fn given<'a>(wanted: &'a [Wanted], results: &Values, model: &Model) -> Vec<&'a Wanted> {
    let place =
        |output: &Wanted| results.iter().position(|(name, _)| *name == model.outputs[output.port].tensor);
    let mut given: Vec<_> =
        wanted.iter().filter(|output| model.is_graph() || place(output).is_some()).collect();
    if model.plan.wiring.is_program {
        given.sort_by_key(|output| place(output));
    }
    given
}

fn for_clients(port: &Port, results: &Values) -> Result<Value> {
    let name = || quoted(&port.name);
    let found = find(results, &port.tensor).and_then(|value| Some((value, value.form()?)));
    let found = found.filter(|(_, (dtype, _))| !dtype.datatype().is_empty());
    let (value, (_, shape)) =
        found.ok_or_else(|| Error::internal(format!("The model gave no tensor for {}.", name())))?;
    let Some((own, seen)) = port.reshape.as_ref().zip(port.shape.as_ref()) else { return Ok(value.clone()) };
    if !admits(own, shape) {
        let sizes: Vec<_> = own.iter().map(|size| size.map_or("?".into(), |size| size.to_string())).collect();
        let (given, expected) = (format_shape(shape), format_shape(&sizes));
        let text =
            format!("The output {} has the shape {given}; its configuration expects {expected}.", name());
        return Err(Error::internal(text));
    }
    Ok(value.clone().reshaped(filled(seen, shape, own)))
}
