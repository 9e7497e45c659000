//! The inputs that the gateway makes for each step of a sequence.

use bytes::Bytes;

use crate::error::{Error, Result};
use crate::execution::sequences::{SequenceId, Start, Step};
use crate::tensor::{DType, Name, Tensor, Value, push_string};

#[derive(Clone, Copy, Debug)]
pub enum Signal {
    Start,
    End,
    Ready,
    Id,
}

#[derive(Clone, Debug)]
pub struct Control {
    pub tensor: Name,
    pub signal: Signal,
    pub dtype: DType,
    /// It has one element.
    pub shape: Vec<usize>,
    /// That element for false and for true, unless it is the sequence's id.
    pub values: [Bytes; 2],
}

impl Control {
    /// A request outside any sequence is one from start to end.
    pub fn value_for(&self, step: Option<&Step>) -> Result<Value> {
        let flag = |is_set: bool| self.values[usize::from(is_set)].clone();
        let data = match self.signal {
            Signal::Start => flag(step.is_none_or(|step| step.start == Start::Yes)),
            Signal::End => flag(step.is_none_or(|step| step.ends)),
            Signal::Ready => flag(true),
            Signal::Id => self.bytes_of(step.map_or(&SequenceId::Number(0), |step| &step.id))?.into(),
        };
        Tensor::new(self.dtype, self.shape.clone(), data).map(Value::Tensor).map_err(Error::internal)
    }

    fn bytes_of(&self, id: &SequenceId) -> Result<Vec<u8>> {
        let mut data = Vec::new();
        match (id, self.dtype) {
            (SequenceId::Text(text), DType::String) => push_string(&mut data, text.as_bytes()),
            (SequenceId::Number(number), dtype)
                if dtype != DType::String && dtype.holds((*number).into()) =>
            {
                data.extend(&number.to_le_bytes()[..dtype.size()]);
            }
            _ => {
                let expected = self.dtype.datatype();
                return Err(Error::input(format!(
                    "The model takes its sequence_id as {expected}, which cannot hold {id}."
                )));
            }
        }
        Ok(data)
    }
}
