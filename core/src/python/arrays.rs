//! NumPy's arrays as tensors and back, with no copy where that can be.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;
use std::sync::Arc;

use bytes::Bytes;
use numpy::npyffi::{_PyArray_GET_ITEM_DATA, NpyTypes, PY_ARRAY_API, get_type_object, npy_intp};
use numpy::{PyArrayDescr, PyArrayDescrMethods, PyUntypedArray, PyUntypedArrayMethods};
use parking_lot::Mutex;
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict, PyTuple};

use crate::tensor::{DType, Name, Tensor, Value, Values};

/// Engines take any buffer that `malloc` could have given.
const ALIGNMENT: usize = 16;

static DTYPES: Mutex<Vec<(DType, Py<PyArrayDescr>)>> = Mutex::new(Vec::new());

/// How the values of one side of a link are held.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Passing {
    /// As the objects that they are, since they stay in this process.
    Objects,
    Tensors,
}

/// Keeps an array's bytes, and with them any lease, for as long as the array lives.
#[pyclass(frozen)]
struct Buffer(Bytes);

/// Keeps an array alive while its bytes are on their way.
struct Borrowed {
    _array: Py<PyUntypedArray>,
    address: usize,
    length: usize,
}

impl AsRef<[u8]> for Borrowed {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: These are the bytes of a contiguous array that is not empty. NumPy does not resize an array that
        // has another reference, and neither a workload nor a caller may change one that it has handed over.
        unsafe { std::slice::from_raw_parts(self.address as *const u8, self.length) }
    }
}

pub fn to_value(object: Bound<'_, PyAny>, passing: Passing) -> PyResult<Value> {
    let py = object.py();
    if object.is_none() {
        return Ok(Value::Absent);
    }
    if passing == Passing::Objects {
        let size = match object.cast::<PyUntypedArray>() {
            Ok(array) if array.dtype().has_object() => helper(py, "size_of")?.call1((array,))?.extract()?,
            Ok(array) => array.len() * array.dtype().itemsize(),
            Err(_) => 0, // ONNX's sequences and maps are not counted
        };
        return Ok(Value::Object(Arc::new(object.unbind()), size));
    }
    let array = match object.cast::<PyUntypedArray>() {
        Ok(array) if array.is_c_contiguous() => array.clone(),
        _ => helper(py, "contiguous")?.call1((object,))?.cast_into::<PyUntypedArray>()?,
    };
    let (dtype, length) = (dtype_of(&array.dtype())?, array.len() * array.dtype().itemsize());
    let data = match dtype {
        DType::String => Bytes::copy_from_slice(
            helper(py, "pack_strings")?.call1((&array,))?.cast::<PyBytes>()?.as_bytes(),
        ),
        _ if length == 0 => Bytes::new(),
        _ => {
            // SAFETY: The pointer is that of a live array.
            let address = unsafe { (*_PyArray_GET_ITEM_DATA(array.as_array_ptr())).data } as usize;
            Bytes::from_owner(Borrowed { _array: array.clone().unbind(), address, length })
        }
    };
    Tensor::new(dtype, array.shape().to_vec(), data).map(Value::Tensor).map_err(PyTypeError::new_err)
}

pub fn to_values(mapping: &Bound<'_, PyDict>, passing: Passing) -> PyResult<Values> {
    mapping
        .iter()
        .map(|(name, object)| Ok((Name::from(name.extract::<&str>()?), to_value(object, passing)?)))
        .collect()
}

/// A tensor becomes a read-only view.
pub fn to_object<'py>(py: Python<'py>, value: &Value) -> PyResult<Bound<'py, PyAny>> {
    let tensor = match value {
        Value::Absent => return Ok(py.None().into_bound(py)),
        Value::Kept(_) => unreachable!("a worker fetches it before it runs"),
        Value::Object(object, _) => {
            return Ok(object
                .downcast_ref::<Py<PyAny>>()
                .expect("only this module makes objects")
                .bind(py)
                .clone());
        }
        Value::Tensor(tensor) => tensor,
    };
    if tensor.dtype() == DType::String {
        return helper(py, "unpack_strings")?
            .call1((PyBytes::new(py, tensor.data()), PyTuple::new(py, tensor.shape())?));
    }
    let (descriptor, buffer) =
        (descriptor_of(py, tensor.dtype())?, Bound::new(py, Buffer(aligned(tensor.data())))?);
    let mut shape: Vec<_> = tensor.shape().iter().map(|size| *size as npy_intp).collect();
    // SAFETY: A tensor's data are exactly what its type and shape imply. The array is not writeable, and its base
    // owns them. Both calls take over the references that they are given.
    unsafe {
        let (kind, data) =
            (get_type_object(py, NpyTypes::PyArray_Type), buffer.get().0.as_ptr() as *mut c_void);
        let (descriptor, rank) = (descriptor.into_dtype_ptr(), shape.len() as c_int);
        let array = PY_ARRAY_API.PyArray_NewFromDescr(
            py,
            kind,
            descriptor,
            rank,
            shape.as_mut_ptr(),
            null_mut(),
            data,
            0,
            null_mut(),
        );
        let array = Bound::from_owned_ptr_or_err(py, array)?;
        match PY_ARRAY_API.PyArray_SetBaseObject(py, array.as_ptr().cast(), buffer.into_ptr()) {
            0 => Ok(array),
            _ => Err(PyErr::fetch(py)),
        }
    }
}

/// Those that came inside a frame may begin anywhere.
fn aligned(data: &Bytes) -> Bytes {
    if data.as_ptr().addr().is_multiple_of(ALIGNMENT) {
        return data.clone();
    }
    let mut copy = Vec::<u8>::with_capacity(data.len() + ALIGNMENT);
    let padding = copy.as_ptr().addr().wrapping_neg() % ALIGNMENT;
    copy.resize(padding, 0);
    copy.extend_from_slice(data);
    Bytes::from(copy).slice(padding..)
}

fn dtype_of(descriptor: &Bound<'_, PyArrayDescr>) -> PyResult<DType> {
    if let Some((dtype, _)) = DTYPES.lock().iter().find(|(_, known)| known.is(descriptor)) {
        return Ok(*dtype);
    }
    let name: String = helper(descriptor.py(), "dtype_name")?.call1((descriptor,))?.extract()?;
    let dtype = DType::from_name(&name).filter(|_| descriptor.is_native_byteorder() != Some(false));
    let dtype = dtype
        .ok_or_else(|| PyTypeError::new_err(format!("the type {descriptor} cannot leave its process")))?;
    descriptor_of(descriptor.py(), dtype).map(|_| dtype)
}

fn descriptor_of(py: Python<'_>, dtype: DType) -> PyResult<Bound<'_, PyArrayDescr>> {
    if let Some((_, descriptor)) = DTYPES.lock().iter().find(|(known, _)| *known == dtype) {
        return Ok(descriptor.bind(py).clone());
    }
    let descriptor = helper(py, "parse_dtype")?.call1((dtype.name(),))?.cast_into::<PyArrayDescr>()?;
    assert!(
        dtype == DType::String || descriptor.itemsize() == dtype.size(),
        "NumPy has another size for {dtype:?}"
    );
    DTYPES.lock().push((dtype, descriptor.clone().unbind()));
    Ok(descriptor)
}

fn helper<'py>(py: Python<'py>, name: &str) -> PyResult<Bound<'py, PyAny>> {
    py.import("dinfer.runtime.wire.arrays")?.getattr(name)
}
