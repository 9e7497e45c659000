//! OpenAI's completions. The model is given the body as its text, and each of its answers is JSON to send as it is.

use std::sync::Arc;

use bytes::Bytes;
use tokio::sync::mpsc;

use super::inference::Gateway;
use super::json::{MAX_JSON_BYTES, openai::parse_head};
use super::request::{Input, Parameter, Reply, Request};
use crate::error::{Code, Error, Result};
use crate::server::budget::Budget;
use crate::server::events;
use crate::server::http::{self as port, Response, openai_error_json};
use crate::tasks::in_proportion;
use crate::tensor::{DType, push_string};
use crate::wording::quoted;

const TEXT: &str = "text_input";
/// It tells the model which kind of completion its text asks for.
const KIND: &str = "dinfer_openai";

pub async fn complete(
    gateway: &Arc<Gateway>,
    mut http: port::Request,
    limit: usize,
    kind: &str,
) -> Result<Response> {
    let (body, read) = http.read(limit.min(MAX_JSON_BYTES), "JSON").await?;
    let (model, streams) = in_proportion(body.len(), || parse_head(&body))?;
    if gateway.find(&model, "").is_ok_and(|found| !found.policy.generates) {
        let text = format!(
            "{} does not generate text; a language model does if it is served with --generate.",
            quoted(&model)
        );
        return Err(Error::new(Code::NotFound, text));
    }
    let mut data = Vec::new();
    push_string(&mut data, &body);
    let input = Input {
        name: TEXT.into(),
        datatype: DType::String.datatype().into(),
        shape: vec![1],
        ..Input::default()
    };
    let mut request = Request { model, inputs: vec![input], raw: vec![data.into()], ..Request::default() };
    request.parameters.set_reserved(KIND, Parameter::Text(kind.into()));
    let (inference, budget) = (gateway.begin(request, None, &http.head.headers), http.budget.clone());
    drop((body, read));

    let work = |parts: mpsc::Sender<_>| async move {
        inference.stream(&parts, |reply| json_of(&reply, &budget)).await
    };
    if streams {
        return events::respond(http, work, openai_error_json).await;
    }
    let answer = work(mpsc::channel(1).0).await?;
    Ok(Response::json(answer.ok_or_else(|| Error::internal("The model gave no answer."))?))
}

fn json_of(reply: &Reply<'_>, budget: &Arc<Budget>) -> Result<Option<Bytes>> {
    let text = reply.outputs.first().and_then(|output| output.tensor.strings().next());
    text.map(|text| Ok(budget.for_answer(text.len())?.attach(Bytes::copy_from_slice(text)))).transpose()
}
