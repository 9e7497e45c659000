//! The core's errors, to and from those of `dinfer.errors`.

use std::sync::Arc;

use pyo3::prelude::*;

use crate::error::{Code, Error, Kind};

const CLASSES: [(Kind, &str); 2] = [(Kind::Transient, "TransientError"), (Kind::TooLarge, "TooLargeError")];

impl From<Error> for PyErr {
    fn from(error: Error) -> Self {
        Python::attach(|py| {
            if let Some(raised) = error.cause.as_ref().and_then(|cause| cause.downcast_ref::<PyErr>()) {
                return raised.clone_ref(py);
            }
            let made = py.import("dinfer.errors").and_then(|errors| {
                match CLASSES.iter().find(|row| row.0 == error.kind) {
                    Some((_, class)) => errors.call_method1(class, (error.text,)),
                    None => errors.call_method1("from_code", (error.code.name(), error.text)),
                }
            });
            made.map_or_else(|failure| failure, PyErr::from_value)
        })
    }
}

/// With `keep`, a caller in this process is given the very exception.
pub fn from_exception(py: Python<'_>, raised: PyErr, keep: bool) -> Error {
    let value = raised.value(py);
    let is_a = |class| {
        py.import("dinfer.errors")
            .and_then(|errors| value.is_instance(&errors.getattr(class)?))
            .unwrap_or(false)
    };
    let code = value.getattr("code").and_then(|code| code.extract::<String>()).ok().filter(|_| is_a("Error"));
    let text = match (&code, value.str()) {
        (Some(_), Ok(text)) => text.to_string_lossy().into_owned(),
        _ => raised.to_string(),
    };
    let kind = CLASSES.iter().find(|(_, class)| is_a(class)).map_or(Kind::Plain, |row| row.0);
    let code = code.map_or(Code::Internal, |name| Code::from_name(&name));
    Error { code, kind, text, cause: keep.then(|| Arc::new(raised) as _) }
}
