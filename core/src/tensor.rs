//! Tensors as row-major, little-endian bytes. Each string has its length in four bytes before it.

use std::any::Any;
use std::sync::Arc;

use bytes::Bytes;

use crate::proto::link::KeptTensor;
use crate::wording::format_shape;

pub type Name = Arc<str>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum DType {
    Bool,
    Int8,
    Int16,
    Int32,
    Int64,
    UInt8,
    UInt16,
    UInt32,
    UInt64,
    Float16,
    Float32,
    Float64,
    BFloat16,
    String,
    /// One that only dinfer's own links carry, with NumPy's name for it and its size.
    Other(&'static str, usize),
}

/// Each with its name in NumPy and in the Open Inference Protocol, and its size.
const DATATYPES: [(DType, &str, &str, usize); 14] = [
    (DType::Bool, "bool", "BOOL", 1),
    (DType::Int8, "int8", "INT8", 1),
    (DType::Int16, "int16", "INT16", 2),
    (DType::Int32, "int32", "INT32", 4),
    (DType::Int64, "int64", "INT64", 8),
    (DType::UInt8, "uint8", "UINT8", 1),
    (DType::UInt16, "uint16", "UINT16", 2),
    (DType::UInt32, "uint32", "UINT32", 4),
    (DType::UInt64, "uint64", "UINT64", 8),
    (DType::Float16, "float16", "FP16", 2),
    (DType::Float32, "float32", "FP32", 4),
    (DType::Float64, "float64", "FP64", 8),
    (DType::BFloat16, "bfloat16", "BF16", 2),
    (DType::String, "string", "BYTES", 4),
];
const OTHERS: [(&str, usize); 14] = [
    ("complex64", 8),
    ("complex128", 16),
    ("float4_e2m1fn", 1),
    ("float6_e2m3fn", 1),
    ("float6_e3m2fn", 1),
    ("float8_e4m3fn", 1),
    ("float8_e4m3fnuz", 1),
    ("float8_e5m2", 1),
    ("float8_e5m2fnuz", 1),
    ("float8_e8m0fnu", 1),
    ("int2", 1),
    ("int4", 1),
    ("uint2", 1),
    ("uint4", 1),
];

impl DType {
    pub fn from_name(name: &str) -> Option<Self> {
        let other = || OTHERS.iter().find(|row| row.0 == name).map(|row| Self::Other(row.0, row.1));
        DATATYPES.iter().find(|row| row.1 == name).map(|row| row.0).or_else(other)
    }

    pub fn from_datatype(datatype: &str) -> Option<Self> {
        DATATYPES.iter().find(|row| row.2 == datatype).map(|row| row.0)
    }

    pub fn datatypes() -> impl Iterator<Item = &'static str> {
        DATATYPES.iter().map(|row| row.2)
    }

    pub fn name(self) -> &'static str {
        self.row().0
    }

    pub fn datatype(self) -> &'static str {
        self.row().1
    }

    /// Of one element. For a string it is the least.
    pub fn size(self) -> usize {
        self.row().2
    }

    /// For a boolean or an integer type.
    pub fn holds(self, value: i128) -> bool {
        let bits = 8 * self.size() as u32;
        match self {
            Self::Int8 | Self::Int16 | Self::Int32 | Self::Int64 => matches!(value >> (bits - 1), -1 | 0),
            _ => value >> bits == 0,
        }
    }

    fn row(self) -> (&'static str, &'static str, usize) {
        if let Self::Other(name, size) = self {
            return (name, "", size);
        }
        DATATYPES.iter().find(|row| row.0 == self).map(|row| (row.1, row.2, row.3)).expect("it has a row")
    }
}

/// One element of a tensor.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Scalar {
    Bool(bool),
    Whole(i128),
    Real(f64),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Tensor {
    dtype: DType,
    shape: Vec<usize>,
    data: Bytes,
}

/// It stops at the largest number, which no data has.
pub fn element_count(shape: &[usize]) -> usize {
    shape.iter().fold(1, |count, size| count.saturating_mul(*size))
}

impl Tensor {
    /// Fails, with a clause for a sentence, unless `data` is exactly what the type and shape imply.
    pub fn new(dtype: DType, shape: Vec<usize>, data: Bytes) -> Result<Self, String> {
        let (count, length) = (element_count(&shape), data.len());
        let tensor = Self { dtype, shape, data };
        if dtype == DType::String {
            let (found, end) = tensor.strings().fold((0, 0), |(n, end), text| (n + 1, end + 4 + text.len()));
            if (found, end) != (count, length) {
                return Err(format!(
                    "expected {count} length-prefixed strings, which its {length} bytes are not"
                ));
            }
        } else if count.checked_mul(dtype.size()) != Some(length) {
            let (expected, shape) = (count.saturating_mul(dtype.size()), format_shape(&tensor.shape));
            return Err(format!("expected {expected} bytes for {} {shape}, but got {length}", dtype.name()));
        }
        Ok(tensor)
    }

    pub fn dtype(&self) -> DType {
        self.dtype
    }

    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    pub fn data(&self) -> &Bytes {
        &self.data
    }

    pub fn reshaped(self, shape: Vec<usize>) -> Self {
        assert_eq!(element_count(&shape), element_count(&self.shape), "a reshape changes a tensor's size");
        Self { shape, ..self }
    }

    /// With bytes of its own, so that it holds no lease and no larger buffer.
    pub fn copied(&self) -> Self {
        Self { data: Bytes::copy_from_slice(&self.data), ..self.clone() }
    }

    pub fn strings(&self) -> impl Iterator<Item = &[u8]> {
        let mut rest = &self.data[..];
        std::iter::from_fn(move || {
            let (length, after) = rest.split_first_chunk()?;
            let (text, after) = after.split_at_checked(u32::from_le_bytes(*length) as usize)?;
            rest = after;
            Some(text)
        })
    }

    /// Of a tensor whose type the protocol has, and which holds no strings.
    pub fn scalars(&self) -> impl Iterator<Item = Scalar> {
        macro_rules! read {
            ($type:ty, $bytes:expr) => {
                <$type>::from_le_bytes($bytes.try_into().expect("each chunk is one element"))
            };
        }
        let dtype = self.dtype;
        self.data.chunks_exact(dtype.size()).map(move |bytes| match dtype {
            DType::Bool => Scalar::Bool(bytes[0] != 0),
            DType::Int8 => Scalar::Whole(read!(i8, bytes).into()),
            DType::Int16 => Scalar::Whole(read!(i16, bytes).into()),
            DType::Int32 => Scalar::Whole(read!(i32, bytes).into()),
            DType::Int64 => Scalar::Whole(read!(i64, bytes).into()),
            DType::UInt8 => Scalar::Whole(read!(u8, bytes).into()),
            DType::UInt16 => Scalar::Whole(read!(u16, bytes).into()),
            DType::UInt32 => Scalar::Whole(read!(u32, bytes).into()),
            DType::UInt64 => Scalar::Whole(read!(u64, bytes).into()),
            DType::Float16 => Scalar::Real(read!(half::f16, bytes).into()),
            DType::Float32 => Scalar::Real(read!(f32, bytes).into()),
            DType::Float64 => Scalar::Real(read!(f64, bytes)),
            DType::BFloat16 => Scalar::Real(read!(half::bf16, bytes).into()),
            DType::String | DType::Other(..) => unreachable!("it holds no numbers of the protocol"),
        })
    }

    /// Cuts off its first rows, without a copy.
    pub fn take_rows(&mut self, rows: usize) -> Self {
        let shape = [&[rows], &self.shape[1..]].concat();
        let length = match self.dtype {
            DType::String => self.strings().take(element_count(&shape)).map(|text| 4 + text.len()).sum(),
            dtype => element_count(&shape) * dtype.size(),
        };
        self.shape[0] -= rows;
        Self { dtype: self.dtype, shape, data: self.data.split_to(length) }
    }

    /// Joins them along their first axis, unless they differ in another.
    pub fn concatenate(parts: &[&Self]) -> Option<Self> {
        let first = parts.first()?;
        let row = first.shape.get(1..)?;
        if parts.iter().any(|part| part.dtype != first.dtype || part.shape.get(1..) != Some(row)) {
            return None;
        }
        let rows = parts.iter().map(|part| part.shape[0]).sum();
        let data = parts.iter().map(|part| &part.data[..]).collect::<Vec<_>>().concat();
        Some(Self { dtype: first.dtype, shape: [&[rows], row].concat(), data: data.into() })
    }
}

pub fn push_string(data: &mut Vec<u8>, text: &[u8]) {
    data.extend((text.len() as u32).to_le_bytes());
    data.extend(text);
}

/// A tensor whose bytes stay on the worker that computed it.
#[derive(Clone, Debug)]
pub struct Kept {
    pub dtype: DType,
    pub shape: Vec<usize>,
    pub place: KeptTensor,
    /// The worker is told to free the bytes when the last of these is dropped.
    pub claim: Option<Arc<dyn Any + Send + Sync>>,
}

/// What one partition hands to another.
#[derive(Clone, Debug)]
pub enum Value {
    Tensor(Tensor),
    Kept(Box<Kept>),
    /// An optional input that was left out.
    Absent,
    /// Anything at all, with its size. It passes as it is between the workloads of one process.
    Object(Arc<dyn Any + Send + Sync>, usize),
}

impl Value {
    pub fn tensor(&self) -> Option<&Tensor> {
        if let Self::Tensor(tensor) = self { Some(tensor) } else { None }
    }

    /// Of a tensor, wherever its bytes are.
    pub fn form(&self) -> Option<(DType, &[usize])> {
        match self {
            Self::Tensor(tensor) => Some((tensor.dtype, &tensor.shape)),
            Self::Kept(kept) => Some((kept.dtype, &kept.shape)),
            Self::Absent | Self::Object(..) => None,
        }
    }

    pub fn reshaped(self, shape: Vec<usize>) -> Self {
        match self {
            Self::Tensor(tensor) => Self::Tensor(tensor.reshaped(shape)),
            Self::Kept(kept) => Self::Kept(Box::new(Kept { shape, ..*kept })),
            other => other,
        }
    }

    pub fn size(&self) -> usize {
        match self {
            Self::Tensor(tensor) => tensor.data.len(),
            Self::Kept(kept) => kept.place.length as usize,
            Self::Absent => 0,
            Self::Object(_, size) => *size,
        }
    }

    pub fn copied(&self) -> Self {
        self.tensor().map_or_else(|| self.clone(), |tensor| Self::Tensor(tensor.copied()))
    }
}

/// Values by name. There are few, so a list is quicker than a map.
pub type Values = Vec<(Name, Value)>;

pub fn find<'a>(values: &'a Values, name: &str) -> Option<&'a Value> {
    values.iter().find(|(own, _)| **own == *name).map(|(_, value)| value)
}

pub fn total_size(values: &Values) -> usize {
    values.iter().map(|(_, value)| value.size()).sum()
}

/// Whether they have the same names, and differ at most in their first dimension. Those in `ragged` may in any.
pub fn have_like_rows(one: &Values, other: &Values, ragged: &[Name]) -> bool {
    fn row(value: &Value) -> Option<&[usize]> {
        value.form()?.1.get(1..)
    }
    let has_twin = |(name, value): &(Name, Value)| {
        find(other, name).is_some_and(|twin| row(twin) == row(value) || ragged.contains(name))
    };
    one.len() == other.len() && one.iter().all(has_twin)
}

/// 0 unless every one has the same first dimension.
pub fn rows_of(values: &Values) -> usize {
    let mut rows = values.iter().map(|(_, value)| value.form()?.1.first().copied());
    let first = rows.next().flatten();
    first.filter(|_| rows.all(|other| other == first)).unwrap_or(0)
}
