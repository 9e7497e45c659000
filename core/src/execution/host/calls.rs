//! A program's calls to other models. Each goes to a gateway, which runs it as it would a client's request.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};
use std::time::Instant;

use parking_lot::{Condvar, Mutex};
use rustc_hash::{FxHashMap, FxHashSet};

use super::{Exchange, Host};
use crate::error::{Error, Result};
use crate::execution::message::{Call, Dependency, Message, Payload, RequestId};
use crate::execution::span::{Span, Trace};
use crate::tensor::{Name, Values};

/// A program may take the names of the models to call from its clients.
const MOST_DEPENDENCIES: usize = 256;

#[derive(Default)]
pub(super) struct Calls {
    next_number: u64,
    open: FxHashMap<u64, Arc<Open>>,
    /// Each caller, with each model that it has called.
    dependencies: FxHashSet<(Name, String)>,
}

enum Answer {
    Part(Values),
    Last(Result<Values>),
}

struct Open {
    id: RequestId,
    gateway: Name,
    lane: Name,
    callers: Vec<(RequestId, Weak<Exchange>)>,
    /// Those of the callers that are traced.
    traces: Vec<Arc<Mutex<Vec<Span>>>>,
    /// With whether the last has been taken.
    answers: Mutex<(VecDeque<Answer>, bool)>,
    answered: Condvar,
}

/// Dropping it cancels it.
pub struct ModelCall {
    host: Arc<Host>,
    open: Arc<Open>,
}

impl ModelCall {
    /// It has the latest deadline of its callers, and ends when nobody wants any of them.
    pub fn start(callers: &[Arc<Exchange>], mut call: Call, inputs: Values) -> Result<Self> {
        let first = callers.iter().find(|caller| !caller.is_cancelled()).or(callers.first());
        let first =
            first.ok_or_else(|| Error::model("A model can call another only while it has a request."))?;
        let (host, gateway, now) = (first.host.clone(), first.request.id.driver.clone(), Instant::now());
        let deadlines: Option<Vec<_>> = callers.iter().map(|caller| caller.request.deadline).collect();
        call.seconds_left = deadlines.into_iter().flatten().max().map(|end| (end - now).as_secs_f64());
        call.depth = 1 + callers.iter().map(|caller| caller.envelope().depth).max().unwrap_or_default();
        (call.caller, call.priority) = (first.request.model.to_string(), first.request.priority);

        let mut state = host.state.lock();
        state.calls.next_number += 1;
        let open = Arc::new(Open {
            id: RequestId { driver: host.id.clone(), number: state.calls.next_number, attempt: 0 },
            gateway,
            lane: first.partition.lane.clone(),
            callers: callers
                .iter()
                .map(|caller| (caller.request.id.clone(), Arc::downgrade(caller)))
                .collect(),
            traces: callers.iter().filter_map(|caller| caller.spans.clone()).collect(),
            answers: Mutex::default(),
            answered: Condvar::new(),
        });
        let lane =
            state.lanes.get_mut(&open.lane).ok_or_else(|| Error::model("The model has been unloaded."))?;
        lane.lend();
        state.calls.open.insert(open.id.number, open.clone());
        let dependency = (first.request.model.clone(), call.model.clone());
        let is_new = !call.asks_readiness
            && state.calls.dependencies.len() < MOST_DEPENDENCIES
            && state.calls.dependencies.insert(dependency);
        let next = state.start(&open.lane, now);
        drop(state);
        host.launch(next, now);
        if is_new {
            host.announce_dependencies();
        }

        let trace = (!open.traces.is_empty()).then(|| Trace::leaving(&host.id, Some(0), Vec::new()));
        let payload = Payload { values: inputs, trace, is_borrowed: true, ..Payload::default() };
        host.links.send(&open.gateway, Message::Call(open.id.clone(), Box::new(call), payload));
        host.end_unwanted_calls();
        Ok(Self { host, open })
    }

    /// Waits for the answer, or for its next part. None follows the last, which may be empty.
    pub fn next(&self) -> Result<Option<Values>> {
        let (Open { id, gateway, .. }, mut answers) = (&*self.open, self.open.answers.lock());
        self.open.answered.wait_while(&mut answers, |(waiting, is_over)| waiting.is_empty() && !*is_over);
        match answers.0.pop_front() {
            None => Ok(None),
            Some(Answer::Part(values)) => {
                drop(answers);
                self.host.links.send(gateway, Message::Proceed(id.clone(), 0));
                Ok(Some(values))
            }
            Some(Answer::Last(outcome)) => {
                answers.1 = true;
                self.open.answered.notify_all();
                outcome.map(Some)
            }
        }
    }

    pub fn cancel(&self) {
        self.host.give_up_call(&self.open, Error::cancelled("The call was cancelled."));
    }
}

impl Drop for ModelCall {
    fn drop(&mut self) {
        self.cancel();
    }
}

impl Host {
    pub(super) fn receive_answer(&self, message: Message) {
        let spans_of =
            |payload: &mut Payload| payload.trace.take().map(|trace| trace.spans).unwrap_or_default();
        match message {
            Message::Part(id, producer, payload) => {
                let open = self.state.lock().calls.open.get(&id.number).cloned();
                match open {
                    Some(open) => open.push(Answer::Part(payload.values)),
                    None => self.links.send(&producer.host, Message::Cancel(id)),
                }
            }
            Message::Result(id, mut payload) => {
                _ = self.end_call(&id, &spans_of(&mut payload), Ok(payload.values))
            }
            Message::Failure { id, error, spans, .. } => _ = self.end_call(&id, &spans, Err(error)),
            _ => {}
        }
    }

    /// Those whose callers have all been cancelled, and those whose gateway is lost.
    pub(super) fn end_unwanted_calls(&self) {
        let state = self.state.lock();
        let reason = |open: &Arc<Open>| match self.links.contains(&open.gateway) {
            false => Some((open.clone(), Error::unavailable("The gateway was lost during the call."))),
            true if open.callers.iter().any(|(caller, _)| self.wants(&state, caller)) => None,
            true => Some((open.clone(), Error::cancelled("The caller's request was cancelled."))),
        };
        let unwanted: Vec<_> = state.calls.open.values().filter_map(reason).collect();
        drop(state);
        for (open, error) in unwanted {
            // Other gateways' requests in its batch are run again, or they would get the program's error.
            open.callers
                .iter()
                .filter_map(|(_, caller)| caller.upgrade())
                .for_each(|caller| caller.cut_short(&error));
            self.give_up_call(&open, error);
        }
    }

    /// To every gateway, since the calls of one cycle may go through different ones.
    pub(super) fn announce_dependencies(&self) {
        let dependencies = self.state.lock().calls.dependencies.clone();
        for (caller, model) in dependencies {
            for (_, link) in self.links.all() {
                link.send(Message::Dependency(Dependency {
                    caller: caller.to_string(),
                    model: model.clone(),
                }));
            }
        }
    }

    fn give_up_call(&self, open: &Open, error: Error) {
        if self.end_call(&open.id, &[], Err(error)) {
            self.links.send(&open.gateway, Message::Cancel(open.id.clone()));
        }
    }

    /// False if it had ended already.
    fn end_call(&self, id: &RequestId, spans: &[Span], outcome: Result<Values>) -> bool {
        let mut state = self.state.lock();
        let Some(open) = state.calls.open.remove(&id.number) else { return false };
        state.lanes.get_mut(&open.lane).expect("a lane stays while a turn is lent").recall();
        drop(state);
        open.traces.iter().for_each(|trace| trace.lock().extend_from_slice(spans));
        open.push(Answer::Last(outcome));
        true
    }
}

impl Open {
    fn push(&self, answer: Answer) {
        self.answers.lock().0.push_back(answer);
        self.answered.notify_all();
    }
}
