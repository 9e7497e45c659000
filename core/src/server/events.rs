//! Server-sent events.

use std::future::ready;

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http::HeaderValue;
use http::header::{CACHE_CONTROL, CONTENT_TYPE};
use tokio::sync::mpsc;

use super::http::{Request, Response};
use super::listener::once_overdue;
use crate::error::{Error, Result};
use crate::tasks;

/// An event's data, which is one line. None is no event.
pub type Event = Option<Bytes>;

/// `work` sends its events but the last, which it gives. It is dropped if the client hangs up.
///
/// An error before the first event has its status. A later one is an event, and the last.
pub async fn respond<F>(
    request: Request,
    work: impl FnOnce(mpsc::Sender<Event>) -> F,
    error_json: fn(&Error) -> Bytes,
) -> Result<Response>
where
    F: Future<Output = Result<Event>> + Send + 'static,
{
    let (sender, mut receiver) = mpsc::channel(1);
    let (work, overdue) = (work(sender), request.server.overdue.clone());
    let task = tasks::spawn(async move {
        tokio::select! {
            biased;
            last = work => last,
            error = once_overdue(&overdue) => Err(error),
        }
    });
    let last =
        stream::once(async { task.await.unwrap_or_else(|failed| Err(Error::internal(failed.to_string()))) });
    let all = stream::poll_fn(move |context| receiver.poll_recv(context)).map(Ok).chain(last);
    let mut events = all.filter_map(|event| ready(event.transpose())).boxed().fuse();
    let first = events.next().await.transpose()?;
    let data =
        stream::iter(first).chain(events.map(move |event| event.unwrap_or_else(|error| error_json(&error))));
    let framed = data.flat_map(|data| stream::iter([Bytes::from("data: "), data, Bytes::from("\n\n")]));
    let mut response = Response { rest: Some(framed.boxed()), ..Response::default() };
    response.headers.insert(CONTENT_TYPE, HeaderValue::from_static("text/event-stream; charset=utf-8"));
    response.headers.insert(CACHE_CONTROL, HeaderValue::from_static("no-cache"));
    Ok(response)
}
