//! Triton's generate extension: an inference as plain JSON, with one answer or with each as a server-sent event.

use std::sync::Arc;

use bytes::Bytes;
use tokio::sync::mpsc;

use super::inference::{Gateway, Inference, with_parts};
use super::json::{MAX_JSON_BYTES, generate as json};
use super::request::{Parameter, Reply};
use crate::error::{Error, Result};
use crate::server::budget::Budget;
use crate::server::events;
use crate::server::http::{self as port, Response, error_json};
use crate::tasks::in_proportion;
use crate::wording::quoted;

/// It tells text generation to give one answer.
const WHOLE: &str = "dinfer_whole";

pub async fn generate(gateway: &Arc<Gateway>, mut http: port::Request, limit: usize) -> Result<Response> {
    let inference = begin(gateway, &mut http, limit, false).await?;
    let ((name, _), (sender, receiver), mut only) = (inference.names(), mpsc::channel(1), None);
    let not_one = |how| {
        Error::input(format!(
            "{} gave {how}, but generate takes exactly one; use generate_stream.",
            quoted(&name)
        ))
    };
    let mut keep = |text: Option<Bytes>| match text.and_then(|text| only.replace(text)) {
        Some(_) => Err(not_one("several answers")),
        None => Ok(()),
    };
    let work = inference.stream(&sender, |reply| write(&reply, &http.budget));
    let last = with_parts(work, receiver, |part| std::future::ready(keep(part))).await?;
    keep(last)?;
    Ok(Response::json(only.ok_or_else(|| not_one("no answer"))?))
}

pub async fn generate_stream(
    gateway: &Arc<Gateway>,
    mut http: port::Request,
    limit: usize,
) -> Result<Response> {
    let (inference, budget) = (begin(gateway, &mut http, limit, true).await?, http.budget.clone());
    let work = |parts: mpsc::Sender<_>| async move {
        inference.stream(&parts, |reply| write(&reply, &budget)).await
    };
    events::respond(http, work, error_json).await
}

async fn begin(
    gateway: &Arc<Gateway>,
    http: &mut port::Request,
    limit: usize,
    streams: bool,
) -> Result<Inference> {
    let (body, _read) = http.read(limit.min(MAX_JSON_BYTES), "JSON").await?;
    let mut path = std::mem::take(&mut http.arguments).into_iter();
    let (name, version) = (path.next().unwrap_or_default(), path.next().unwrap_or_default());
    in_proportion(body.len(), || {
        // A model that is not there is left for the request to meet.
        let parsed = gateway.find(&name, &version).map(|model| {
            let mut request = json::parse_request(&body, &model)?;
            if model.policy.generates && !streams {
                request.parameters.set_reserved(WHOLE, Parameter::Bool(true));
            }
            Ok::<_, Error>(request)
        });
        let mut request = parsed.unwrap_or_else(|_| Ok(Default::default()))?;
        (request.model, request.version) = (name, version);
        Ok(gateway.begin(request, None, &http.head.headers).tying(&http.budget))
    })
}

/// None for the end of a decoupled answer.
fn write(reply: &Reply<'_>, budget: &Arc<Budget>) -> Result<Option<Bytes>> {
    if reply.is_last && reply.outputs.is_empty() && reply.model.policy.is_decoupled {
        return Ok(None);
    }
    let mut charges = Vec::new(); // they last while the answer is made
    let text = json::write_reply(reply, |bytes| budget.for_answer(bytes).map(|charge| charges.push(charge)))?;
    Ok(Some(budget.for_answer(text.len())?.attach(text.into())))
}
