//! An inference over REST, as JSON with or without binary tensors.

use std::sync::Arc;

use bytes::Bytes;
use http::HeaderValue;
use http::header::{ACCEPT_ENCODING, CONTENT_ENCODING, CONTENT_TYPE};

use super::inference::Gateway;
use super::json::{self, MAX_JSON_BYTES};
use super::models::{Model, Port};
use super::request::{Input, Parameter, Request};
use crate::error::{Error, Result};
use crate::server::compression::Coding;
use crate::server::http::{self as port, Response};
use crate::tasks::in_proportion;
use crate::tensor::{DType, push_string};
use crate::wording::quoted;

const JSON_LENGTH: &str = "Inference-Header-Content-Length";

pub async fn infer(gateway: &Arc<Gateway>, mut http: port::Request, limit: usize) -> Result<Response> {
    let stated = http
        .head
        .headers
        .get(JSON_LENGTH)
        .map(|length| String::from_utf8_lossy(length.as_bytes()).into_owned());
    let (body, read) = match stated {
        None => http.read(limit.min(MAX_JSON_BYTES), "JSON").await?,
        Some(_) => http.read(limit, "binary data").await?,
    };
    let json_length = stated.as_ref().map_or(Ok(body.len()), |stated| {
        let wrong = || {
            Error::input(format!(
                "{JSON_LENGTH} is {}, but the body has {} bytes.",
                quoted(stated),
                body.len()
            ))
        };
        stated.parse().ok().filter(|length| *length <= body.len()).ok_or_else(wrong)
    })?;
    let mut path = std::mem::take(&mut http.arguments).into_iter();
    let (name, version) = (path.next().unwrap_or_default(), path.next().unwrap_or_default());
    let model = gateway.find(&name, &version);
    let mut request = if stated.is_some() && json_length == 0 {
        whole_body_as_input(body, &*model?)?
    } else {
        // A model that is not there is left for the request to meet.
        let any_nesting = model.map_or(true, |model| model.policy.has_contract);
        in_proportion(json_length, || json::parse_request(body, json_length, any_nesting))?
    };
    (request.model, request.version) = (name, version);

    let is_binary = json::binary_choices(&request)?;
    // Only for a client that asks for just one. HTTP libraries offer a list unasked, and tensors compress slowly.
    let accepted = http.head.headers.get(ACCEPT_ENCODING).cloned();
    let coding = accepted.as_ref().and_then(|name| Coding::from_name(name.as_bytes()));
    let size = request.raw.iter().map(Bytes::len).sum::<usize>() / 16;
    let inference =
        in_proportion(size, || gateway.begin(request, None, &http.head.headers)).tying(&http.budget);
    drop(read);
    let written = inference.run(|reply| {
        // These last while the answer is made. The port then charges for it as it is sent.
        let mut charges = Vec::new();
        let mut reserve = |bytes| http.budget.for_answer(bytes).map(|charge| charges.push(charge));
        let (head, blobs) = json::write_reply(reply, &is_binary, &mut reserve)?;
        let (length, mut response) = (head.len(), Response::json(head));
        if !blobs.is_empty() {
            response.headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/octet-stream"));
            response.headers.insert("inference-header-content-length", length.into());
            response.body.extend(blobs);
        }
        if let Some((coding, name)) = coding.zip(accepted.clone()) {
            let size: usize = response.body.iter().map(Bytes::len).sum();
            reserve(size)?;
            let packed = in_proportion(16 * size, || coding.pack(&response.body));
            response.body = vec![packed.map_err(|error| Error::internal(error.to_string()))?.into()];
            response.headers.insert(CONTENT_ENCODING, name);
        }
        Ok(response)
    });
    written.await
}

/// A body with no JSON is the model's one input. It is one row of that, if the model takes batches.
fn whole_body_as_input(mut body: Bytes, model: &Model) -> Result<Request> {
    let required: Vec<&Port> =
        model.inputs.iter().filter(|port| !port.optional || model.inputs.len() == 1).collect();
    let mut sizes = required.first().and_then(|port| port.shape.clone()).unwrap_or(vec![None]);
    let has_rows = |port: &Port| port.shape.as_ref().is_none_or(|shape| shape.first() == Some(&None));
    if model.policy.max_batch > Some(0) && model.inputs.iter().chain(&model.outputs).all(has_rows) {
        sizes.splice(..usize::from(required.first().is_some_and(|port| port.shape.is_some())), [Some(1)]);
    }
    let ([port], 0 | 1) = (&required[..], sizes.iter().filter(|size| size.is_none()).count()) else {
        return Err(Error::input(format!(
            "A body with no JSON suits only a model that has one input with at most one free size, and {} has not.",
            quoted(&model.plan.wiring.model)
        )));
    };
    let mut free = body.len() / (sizes.iter().flatten().product::<usize>() * port.dtype.size()).max(1);
    if port.dtype == DType::String {
        let mut string = Vec::new(); // it is one, such as an image's file
        push_string(&mut string, &body);
        (body, free) = (string.into(), 1);
    }
    let shape = sizes.iter().map(|size| size.unwrap_or(free) as i64).collect();
    let input = Input {
        name: port.name.to_string(),
        datatype: port.dtype.datatype().into(),
        shape,
        ..Input::default()
    };
    let mut request = Request { inputs: vec![input], raw: vec![body], ..Request::default() };
    request.parameters.set("binary_data_output", Parameter::Bool(true));
    Ok(request)
}
