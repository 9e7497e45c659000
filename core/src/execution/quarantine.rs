//! Finds the requests and models that crash their engines, and keeps them from the workers.
//!
//! For a while after a worker is lost, workers say what they are running, and only that is ever blamed.
//! A success clears the count, so a request that was merely running when its worker was killed goes free.
//! A crash during which another model was running too counts half, since either may be the cause.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use ring::digest::{Context, SHA256};

use crate::error::{Error, Result};
use crate::tensor::{Name, Value, Values, total_size};
use crate::wording::quoted;

pub const WATCH: Duration = Duration::from_secs(60);
const BAR: Duration = Duration::from_secs(60);
const LONGEST_BAR: Duration = Duration::from_secs(3600);
/// Inputs are barred when one request has been running at two crashes of one stage, or several have at three.
const JOB_STRIKES: u32 = 2;
const INPUT_STRIKES: u32 = 3;
/// With no known good input to try, a model is barred once this many inputs have been.
const MODEL_STRIKES: u32 = 3;
/// Workers that are lost this close together may have one cause, such as their node.
const SAME_CRASH: Duration = Duration::from_millis(500);
const LONGEST_STAGGER: Duration = Duration::from_millis(300);
const MOST_SUSPECTS: usize = 1024;
const LARGEST_GOOD_BYTES: usize = 4 << 20;

type Fingerprint = Vec<u8>;
/// A request's inputs, and the outputs that it asked for.
pub type Sample = (Values, Vec<Name>);

/// The attempts at one job that a host was running when it was lost. Bad inputs crash the same stage each time,
/// so a loss in another stage begins the count again.
#[derive(Debug, Default)]
pub(super) struct Crashes {
    stage: usize,
    /// A bit for each attempt.
    alone: u64,
    shared: u64,
}

impl Crashes {
    pub(super) fn add(&mut self, stage: usize, attempt: u32, is_shared: bool) {
        if stage != self.stage {
            *self = Self { stage, ..Self::default() };
        }
        *(if is_shared { &mut self.shared } else { &mut self.alone }) |= 1 << (attempt % 64);
    }

    /// A random pause after a shared crash, or both models would start together on each successor and share the next.
    pub(super) fn stagger(&self) -> Duration {
        if self.shared == 0 { Duration::ZERO } else { LONGEST_STAGGER.mul_f64(fastrand::f64()) }
    }

    pub(super) fn count(&self) -> u32 {
        self.alone.count_ones() + (self.shared & !self.alone).count_ones() / 2
    }
}

#[derive(Debug)]
struct Suspect {
    half_strikes: u32,
    latest: Instant,
    bar: Duration,
    barred_until: Instant,
}

/// Of one plan, so that a bad version takes no other with it.
#[derive(Debug, Default)]
pub struct Record {
    suspects: HashMap<Fingerprint, Suspect>,
    inputs_barred: u32,
    barred_until: Option<Instant>,
    good: Option<Sample>,
}

impl Record {
    /// `crashes` are those of this very job. It may give a request to run, which once succeeded and so can
    /// tell a broken model from bad inputs.
    pub fn blame(
        &mut self,
        model: &str,
        inputs: &Values,
        crashes: u32,
        is_shared: bool,
        now: Instant,
    ) -> Option<Sample> {
        if self.suspects.len() >= MOST_SUSPECTS {
            let oldest = self.suspects.values().map(|suspect| suspect.latest).min();
            self.suspects.retain(|_, suspect| Some(suspect.latest) > oldest);
        }
        let print = fingerprint(inputs);
        let halves = if is_shared { 1 } else { 2 };
        let fresh = Suspect { half_strikes: halves, latest: now, bar: BAR / 2, barred_until: now };
        let suspect = self.suspects.entry(print.clone()).or_insert(fresh);
        if now - suspect.latest > SAME_CRASH {
            (suspect.half_strikes, suspect.latest) = (suspect.half_strikes + halves, now);
        }
        if (crashes < JOB_STRIKES && suspect.half_strikes < 2 * INPUT_STRIKES) || now < suspect.barred_until {
            return None;
        }
        suspect.bar = LONGEST_BAR.min(2 * suspect.bar);
        suspect.barred_until = now + suspect.bar;
        self.inputs_barred += u32::from(suspect.bar == BAR); // each counts once
        if self
            .good
            .as_ref()
            .map_or(self.inputs_barred >= MODEL_STRIKES, |good| fingerprint(&good.0) == print)
        {
            (self.barred_until, self.inputs_barred) = (Some(now + BAR), 0);
            crate::log::warn(barred(model).text);
            return None;
        }
        self.good.clone()
    }

    /// With `outputs`, the request may be kept and run again.
    pub fn succeeded(&mut self, inputs: &Values, outputs: Option<&[Name]>) {
        self.inputs_barred = 0;
        if let Some(outputs) = outputs.filter(|_| total_size(inputs) <= LARGEST_GOOD_BYTES) {
            self.good = Some((inputs.clone(), outputs.to_vec()));
        }
        if !self.suspects.is_empty() {
            self.suspects.remove(&fingerprint(inputs));
        }
    }

    pub fn check_model(&self, model: &str, now: Instant) -> Result<()> {
        if self.barred_until.is_some_and(|until| now < until) { Err(barred(model)) } else { Ok(()) }
    }

    pub fn check(&mut self, model: &str, inputs: &Values, now: Instant) -> Result<()> {
        self.check_model(model, now)?;
        if self.suspects.values().all(|suspect| now - suspect.latest > 2 * suspect.bar) {
            self.suspects.clear(); // so that inputs need not be hashed any more
        } else if self.suspects.get(&fingerprint(inputs)).is_some_and(|suspect| now < suspect.barred_until) {
            return Err(Error::input(
                "This request is quarantined: workers crashed or hung when they ran it.",
            ));
        }
        Ok(())
    }
}

fn barred(model: &str) -> Error {
    let (model, seconds) = (quoted(model), BAR.as_secs());
    Error::model(format!("{model} is quarantined for {seconds} s: workers crash whenever they run it."))
}

fn fingerprint(inputs: &Values) -> Fingerprint {
    let mut sorted: Vec<_> = inputs.iter().collect();
    sorted.sort_by_key(|(name, _)| name);
    let mut digest = Context::new(&SHA256);
    for (name, value) in sorted {
        digest.update(format!("{name:?}{:?}", value.form()).as_bytes());
        match value {
            Value::Tensor(tensor) => digest.update(tensor.data()),
            Value::Kept(kept) => digest.update(format!("{:?}", kept.place).as_bytes()),
            Value::Absent | Value::Object(..) => {}
        }
    }
    digest.finish().as_ref().to_vec()
}
