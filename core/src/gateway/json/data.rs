//! An input's `data`, as the bytes of its tensor.

use bytes::Bytes;
use half::{bf16, f16};
use jiter::Peek;

use super::reader::{Reader, whole_number};
use crate::error::{Error, Result};
use crate::tensor::{DType, element_count, push_string};
use crate::wording::{format_shape, quoted};

/// Of the memory that is taken before the values have come.
const RESERVED_BYTES: usize = 1 << 20;

/// The values are flat, or nested as the shape is. With `any_nesting` they are taken in order, as Triton does.
pub fn parse_data(
    reader: &mut Reader<'_>,
    datatype: &str,
    shape: &[usize],
    any_nesting: bool,
    what: &str,
) -> Result<Bytes> {
    let dtype = DType::from_datatype(datatype).ok_or_else(|| {
        let known = DType::datatypes().collect::<Vec<_>>().join(", ");
        Error::input(format!("The datatype {} of {what} is none of {known}.", quoted(datatype)))
    })?;
    let (data, count) = parse_values(reader, dtype, shape, any_nesting, what)?;
    let expected = element_count(shape);
    if count != expected {
        return Err(Error::input(format!(
            "{} takes {expected} values, but {what} has {count}.",
            format_shape(shape)
        )));
    }
    Ok(data)
}

/// Also gives how many there are.
pub fn parse_values(
    reader: &mut Reader<'_>,
    dtype: DType,
    shape: &[usize],
    any_nesting: bool,
    what: &str,
) -> Result<(Bytes, usize)> {
    let misnested = || {
        Error::input(format!("The data of {what} is neither flat nor nested as {} is.", format_shape(shape)))
    };
    let expected = element_count(shape);
    let mut data = Vec::with_capacity(expected.saturating_mul(dtype.size()).min(RESERVED_BYTES));
    // How many items each open list has had, and how deep the values lie.
    let (mut open, mut depth, mut count) = (Vec::<usize>::new(), None, 0);
    let mut next = Some(reader.0.peek()?);
    loop {
        match next {
            Some(Peek::Array) if any_nesting || open.len() < depth.unwrap_or(shape.len().max(1)) => {
                open.push(0);
                next = reader.0.known_array()?;
                continue;
            }
            Some(peek) => {
                let is_in_place = *depth.get_or_insert(open.len()) == open.len()
                    && (open.len() < 2 || open.len() == shape.len());
                if !any_nesting && !is_in_place {
                    return Err(misnested());
                }
                push_value(reader, peek, dtype, &mut data, what)?;
                count += 1;
            }
            None => {
                let items = open.pop();
                if !any_nesting && !open.is_empty() && items.as_ref() != shape.get(open.len()) {
                    return Err(misnested());
                }
            }
        }
        let Some(items) = open.last_mut() else { break };
        *items += 1;
        next = reader.0.array_step()?;
    }
    Ok((data.into(), count))
}

#[inline]
fn push_value(
    reader: &mut Reader<'_>,
    peek: Peek,
    dtype: DType,
    data: &mut Vec<u8>,
    what: &str,
) -> Result<()> {
    let out_of_range =
        || Error::input(format!("The data of {what} holds a value that {} cannot.", dtype.datatype()));
    let wrong_kind = |example: &[u8]| {
        let example: String = String::from_utf8_lossy(example).chars().take(40).collect();
        Err(Error::input(format!(
            "The data of {what} holds {example}, which is no {} value.",
            dtype.datatype()
        )))
    };
    match (dtype, peek) {
        (DType::Float16 | DType::Float32 | DType::Float64 | DType::BFloat16, _) if peek.is_num() => {
            let start = reader.0.current_index();
            let value = reader.0.known_float(peek)?;
            macro_rules! push {
                ($narrow:expr) => {{
                    let narrow = $narrow;
                    data.extend_from_slice(&narrow.to_le_bytes());
                    narrow.is_infinite()
                }};
            }
            let is_infinite = match dtype {
                DType::Float32 => push!(value as f32),
                DType::Float16 => push!(f16::from_f64(value)),
                DType::BFloat16 => push!(bf16::from_f64(value)),
                _ => push!(value),
            };
            if is_infinite && !reader.0.slice_to_current(start).ends_with(b"Infinity") {
                return Err(out_of_range());
            }
        }
        (DType::String, Peek::String) => push_string(data, reader.0.known_str()?.as_bytes()),
        (DType::Bool, Peek::True | Peek::False) => data.push(reader.0.known_bool(peek)?.into()),
        (_, Peek::Array) => return wrong_kind(b"a list"),
        (_, Peek::Object) => return wrong_kind(b"an object"),
        (DType::String | DType::Bool, _) => return wrong_kind(reader.skip()?),
        _ if peek.is_num() => {
            let text = reader.0.known_number_bytes(peek)?;
            match whole_number(text) {
                Some(value) if dtype.holds(value) => {
                    data.extend_from_slice(&value.to_le_bytes()[..dtype.size()])
                }
                None if text.iter().any(|byte| b".eEnN".contains(byte)) => return wrong_kind(text),
                _ => return Err(out_of_range()),
            }
        }
        _ => return wrong_kind(reader.skip()?),
    }
    Ok(())
}
