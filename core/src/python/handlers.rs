//! Calls that are no inference, which go to Python's handlers.

use std::sync::Arc;
use std::time::Instant;

use http::{HeaderName, HeaderValue, StatusCode};
use parking_lot::Mutex;
use pyo3::prelude::*;
use tokio::sync::{Semaphore, mpsc, oneshot};
use tokio_util::sync::CancellationToken;

use super::callbacks::{promise, soon};
use super::errors::from_exception;
use crate::error::{Code, Error, Result};
use crate::server::budget::Charge;
use crate::server::grpc::Call;
use crate::server::http::{Request, Response};

const MOST_AT_ONCE: usize = 4096;
const MOST_OPTION_BYTES: usize = 64 << 10;

type Answer<T> = oneshot::Sender<Result<T>>;

/// Whether the call takes exactly one message, and where the next is to go.
type Read = (bool, Answer<Option<Vec<u8>>>);

enum Write {
    Message(Vec<u8>, Answer<()>),
    Finish(Result<()>),
}

/// A callable that is given each call. It must return at once.
pub struct Handlers {
    on_call: Arc<Py<PyAny>>,
    places: Semaphore,
}

impl Handlers {
    pub fn new(on_call: Py<PyAny>) -> Self {
        Self { on_call: Arc::new(on_call), places: Semaphore::new(MOST_AT_ONCE) }
    }

    pub async fn grpc(&self, Call { head, deadline, budget, incoming, outgoing }: &mut Call) -> Result<()> {
        let ((reads, mut asked), (writes, mut written)) =
            (mpsc::unbounded_channel(), mpsc::unbounded_channel());
        let ended = CancellationToken::new();
        let _ends = ended.clone().drop_guard();
        let _place = self.hand_over(PyCall {
            method: head.uri.path().into(),
            deadline: *deadline,
            reads,
            writes,
            ended,
        })?;
        let read = async {
            let mut _latest: Option<Charge> = None;
            while let Some((is_only, answer)) = incoming.reading_ahead(asked.recv()).await? {
                let message =
                    if is_only { incoming.only_message().await.map(Some) } else { incoming.message().await };
                let _ = answer.send(message.map(|message| {
                    let message = message?;
                    _latest = message.charge;
                    Some(message.data.into())
                }));
            }
            incoming.discard().await;
            std::future::pending().await
        };
        let write = async {
            loop {
                let next = tokio::select! {
                    next = written.recv() => next,
                    () = outgoing.reset() => None,
                };
                match next {
                    Some(Write::Message(message, sent)) => {
                        let charge = budget.for_answer(message.len())?;
                        outgoing.send(vec![message.into()], Some(charge)).await?;
                        // A client that takes no answers must not be given more and more.
                        budget.caught_up().await;
                        let _ = sent.send(Ok(()));
                    }
                    Some(Write::Finish(outcome)) => return outcome,
                    None => return Err(gone()),
                }
            }
        };
        tokio::select! {
            outcome = write => outcome,
            failed = read => failed,
        }
    }

    pub async fn http(&self, mut request: Request) -> Result<Response> {
        let (body, _charge) = request.read(MOST_OPTION_BYTES, "options").await?;
        let (answer, answered) = oneshot::channel();
        let (route, arguments, answer) = (request.route, request.arguments, Mutex::new(Some(answer)));
        let _place = self.hand_over(PyHttpCall { route, arguments, body: body.into(), answer })?;
        answered.await.map_err(|_| gone())?
    }

    fn hand_over(&self, call: impl for<'py> IntoPyObject<'py> + Send + 'static) -> Result<impl Sized> {
        let busy = |_| {
            Error::limit(format!(
                "The server is overloaded: it has {MOST_AT_ONCE} calls other than inferences."
            ))
        };
        let (place, on_call) = (self.places.try_acquire().map_err(busy)?, self.on_call.clone());
        soon(move |py| on_call.call1(py, (call,)).map(drop));
        Ok(place)
    }
}

#[pyclass(name = "Call", frozen)]
pub struct PyCall {
    #[pyo3(get)]
    method: String,
    deadline: Option<Instant>,
    reads: mpsc::UnboundedSender<Read>,
    writes: mpsc::UnboundedSender<Write>,
    ended: CancellationToken,
}

#[pymethods]
impl PyCall {
    #[getter]
    fn seconds_left(&self) -> Option<f64> {
        self.deadline.map(|deadline| (deadline - Instant::now()).as_secs_f64())
    }

    #[pyo3(signature = (only = false))]
    fn read<'py>(&self, py: Python<'py>, only: bool) -> PyResult<Bound<'py, PyAny>> {
        let (answer, answered) = oneshot::channel();
        let _ = self.reads.send((only, answer));
        promise(py, async { answered.await.map_err(|_| gone())? })
    }

    fn write<'py>(&self, py: Python<'py>, message: &[u8]) -> PyResult<Bound<'py, PyAny>> {
        let (answer, answered) = oneshot::channel();
        let _ = self.writes.send(Write::Message(message.into(), answer));
        promise(py, async { answered.await.map_err(|_| gone())? })
    }

    fn finish(&self, error: Option<Bound<'_, PyAny>>) {
        let _ = self.writes.send(Write::Finish(error.map_or(Ok(()), |error| Err(to_error(error)))));
    }

    fn ended<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let ended = self.ended.clone();
        promise(py, async move {
            ended.cancelled().await;
            Ok(())
        })
    }
}

#[pyclass(name = "HttpCall", frozen)]
pub struct PyHttpCall {
    #[pyo3(get)]
    route: usize,
    #[pyo3(get)]
    arguments: Vec<String>,
    #[pyo3(get)]
    body: Vec<u8>,
    answer: Mutex<Option<Answer<Response>>>,
}

#[pymethods]
impl PyHttpCall {
    fn respond(&self, status: u16, headers: Vec<(String, String)>, body: &[u8]) {
        let header = |(name, value): (String, String)| {
            Some((HeaderName::try_from(name).ok()?, HeaderValue::try_from(value).ok()?))
        };
        let head = StatusCode::from_u16(status).ok().zip(headers.into_iter().map(header).collect());
        let response = head.map(|(status, headers)| Response {
            status,
            headers,
            body: vec![body.to_vec().into()],
            rest: None,
        });
        self.send(response.ok_or_else(|| Error::internal("A handler gave an invalid status or header.")));
    }

    fn fail(&self, error: Bound<'_, PyAny>) {
        self.send(Err(to_error(error)));
    }
}

impl PyHttpCall {
    fn send(&self, outcome: Result<Response>) {
        let _ = self.answer.lock().take().map(|answer| answer.send(outcome));
    }
}

fn to_error(exception: Bound<'_, PyAny>) -> Error {
    from_exception(exception.py(), PyErr::from_value(exception), false)
}

fn gone() -> Error {
    Error::new(Code::Cancelled, "The call has ended.")
}
