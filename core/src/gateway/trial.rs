//! Requests to versions that are not on offer yet.
//!
//! They go through a gateway of their own, so they meet a client's checks but share no counter or sequence with it.

use std::sync::Arc;
use std::time::Instant;

use tokio::sync::mpsc;

use super::inference::{Gateway, Parent, Settings, with_parts};
use super::request::Request;
use crate::error::{Code, Error, Kind, Result};
use crate::tasks;
use crate::tensor::{Values, total_size};

/// Of a request, and of the answers that a decoupled model gives before its last.
const MOST_BYTES: usize = 1 << 30;
const MOST_PARTS: usize = 100_000;

impl Gateway {
    /// While the latest lasts, it also answers programs' calls to models that this one does not offer yet.
    pub fn for_trials(&self) -> Arc<Self> {
        let settings = Settings { max_request_bytes: MOST_BYTES, ..self.settings };
        let trials = Self::new(self.executor.clone(), settings);
        *self.trials.lock() = Arc::downgrade(&trials);
        trials
    }

    pub(super) fn for_call(self: &Arc<Self>, caller: &str, model: &str) -> Arc<Self> {
        let trials = self.trials.lock().upgrade().filter(|_| !self.catalogue.read().contains(model));
        trials.filter(|trials| trials.catalogue.read().contains(caller)).unwrap_or_else(|| self.clone())
    }

    /// Gives its answers. It runs on one replica of each stage, so that a crash takes no more than that.
    pub async fn try_out(
        self: &Arc<Self>,
        request: Request,
        replica: usize,
        deadline: Instant,
    ) -> Result<Vec<Values>> {
        let parent = Parent { trial: Some(replica), deadline: Some(deadline), ..Parent::default() };
        let (inference, (sender, receiver)) = (self.begin_for(parent, request), mpsc::channel(1));
        // An answer may be leased from its worker.
        let owned = |values: Values| -> Values {
            values.into_iter().map(|(name, value)| (name, value.copied())).collect()
        };
        let (mut answers, mut bytes) = (Vec::<Values>::new(), 0);
        let keep = |part: Values| {
            bytes += total_size(&part);
            answers.push(owned(part));
            let fits = bytes <= MOST_BYTES && answers.len() <= MOST_PARTS;
            let excess = || Error::too_large(format!("It gives over {MOST_PARTS} answers, or over 1 GiB."));
            std::future::ready(fits.then_some(()).ok_or_else(excess))
        };
        let work = async { inference.run_for_parent(Some(&sender)).await.0 };
        let last = tokio::select! {
            biased;
            last = with_parts(work, receiver, keep) => last,
            () = tasks::sleep_until(Some(deadline)) => Err(Error::deadline("")),
        };
        let last = last.map_err(|error| match (error.code, error.kind) {
            (Code::Unavailable, Kind::Plain) => Error::model("Workers crashed each time that they ran it."),
            _ => error,
        })?;
        answers.extend((!last.is_empty()).then(|| owned(last)));
        Ok(answers)
    }
}
