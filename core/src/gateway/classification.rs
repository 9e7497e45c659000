//! Triton's classification extension: the best of each row, as `value:index` or `value:index:label`.

use std::cmp::Ordering;

use super::models::Port;
use crate::error::{Error, Result};
use crate::tensor::{DType, Scalar, Tensor, element_count, push_string};
use crate::wording::quoted;

/// In one output.
const MAX_CLASSES: usize = 1 << 18;

pub fn classify(
    name: &str,
    tensor: &Tensor,
    count: usize,
    port: &Port,
    max_batch: Option<usize>,
) -> Result<Tensor> {
    if tensor.dtype() == DType::String {
        return Err(Error::input(format!(
            "The output {} holds strings, so it has no best classes.",
            quoted(name)
        )));
    }
    let shape = tensor.shape();
    let has_rows = max_batch.map_or(shape.len() > 1, |most| most > 0 && !shape.is_empty());
    let (rows, width) =
        if has_rows { (shape[0], element_count(&shape[1..])) } else { (1, element_count(shape)) };
    let count = count.min(width);
    if rows.saturating_mul(count) > MAX_CLASSES {
        let text = format!(
            "At most {MAX_CLASSES} classes of {} can be given; ask for the tensor itself.",
            quoted(name)
        );
        return Err(Error::too_large(text));
    }
    let (mut values, mut data) = (tensor.scalars(), Vec::new());
    for _ in 0..if count > 0 { rows } else { 0 } {
        for (value, index) in best(values.by_ref().take(width), count) {
            let label = port.labels.get(index).map(|label| format!(":{label}")).unwrap_or_default();
            push_string(&mut data, format!("{}:{index}{label}", text(value)).as_bytes());
        }
    }
    let shape = if has_rows { vec![rows, count] } else { vec![count] };
    Tensor::new(DType::String, shape, data.into()).map_err(Error::internal)
}

/// The largest first. Equal values keep their order, and NaN comes last. It holds few more than it gives.
fn best(row: impl Iterator<Item = Scalar>, count: usize) -> Vec<(Scalar, usize)> {
    let order = |(one, first): &(Scalar, usize), (other, second): &(Scalar, usize)| {
        let by_value = match (one, other) {
            (Scalar::Real(a), Scalar::Real(b)) => b.partial_cmp(a).unwrap_or(a.is_nan().cmp(&b.is_nan())),
            (Scalar::Whole(a), Scalar::Whole(b)) => b.cmp(a),
            (Scalar::Bool(a), Scalar::Bool(b)) => b.cmp(a),
            _ => Ordering::Equal,
        };
        by_value.then(first.cmp(second))
    };
    let mut kept = Vec::new();
    for candidate in row.zip(0..) {
        kept.push(candidate);
        if kept.len() == 2 * count + 1024 {
            kept.select_nth_unstable_by(count, order);
            kept.truncate(count);
        }
    }
    kept.sort_unstable_by(order);
    kept.truncate(count);
    kept
}

fn text(value: Scalar) -> String {
    match value {
        Scalar::Bool(flag) => u8::from(flag).to_string(),
        Scalar::Whole(number) => number.to_string(),
        Scalar::Real(number) if number.is_nan() => "nan".into(),
        Scalar::Real(number) => format!("{number:.6}"),
    }
}
