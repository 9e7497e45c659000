//! One thread that takes the GIL on behalf of those that must never wait for it.

use std::sync::LazyLock;
use std::sync::mpsc::{Sender, channel};

use pyo3::prelude::*;

use crate::error::Result;
use crate::tasks;

type Callback = Box<dyn FnOnce(Python<'_>) -> PyResult<()> + Send>;

static QUEUE: LazyLock<Sender<Callback>> = LazyLock::new(|| {
    let (queue, callbacks) = channel::<Callback>();
    let serve = move || {
        for callback in callbacks {
            Python::try_attach(|py| callback(py).unwrap_or_else(|error| error.write_unraisable(py, None)));
        }
    };
    std::thread::Builder::new()
        .name("dinfer-callbacks".into())
        .spawn(serve)
        .expect("no thread could be started");
    queue
});

pub fn soon(callback: impl FnOnce(Python<'_>) -> PyResult<()> + Send + 'static) {
    let _ = QUEUE.send(Box::new(callback));
}

/// Runs the future on the core's threads, and gives a `concurrent.futures.Future` of its result.
pub fn promise<'py, T: for<'any> IntoPyObject<'any> + Send + 'static>(
    py: Python<'py>,
    future: impl Future<Output = Result<T>> + Send + 'static,
) -> PyResult<Bound<'py, PyAny>> {
    let promised = py.import("concurrent.futures")?.call_method0("Future")?;
    let own = promised.clone().unbind();
    tasks::detach(async move {
        let outcome = future.await;
        soon(move |py| {
            if own.call_method0(py, "set_running_or_notify_cancel")?.is_truthy(py)? {
                match outcome {
                    Ok(value) => own.call_method1(py, "set_result", (value,))?,
                    Err(error) => {
                        own.call_method1(py, "set_exception", (PyErr::from(error).into_value(py),))?
                    }
                };
            }
            Ok(())
        });
    });
    Ok(promised)
}
