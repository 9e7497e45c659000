//! The models that a gateway offers, as the tables that Python has worked out at their load.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;

use super::batching::Batcher;
use super::controls::Control;
use super::ensemble::Ensemble;
use super::statistics::Statistics;
use crate::error::{Code, Error, Result};
use crate::execution::plan::Plan;
use crate::execution::sequences::Limits;
use crate::tensor::{DType, Name};
use crate::wording::{listing, quoted};

/// Triton's clients look for these words.
const UNKNOWN: &str = "Request for unknown model:";

/// A free size is None.
pub type Sizes = Vec<Option<usize>>;

/// An input or output, as clients see it.
#[derive(Clone, Debug)]
pub struct Port {
    pub name: Name,
    pub aliases: Vec<Name>,
    /// The model's own name for it.
    pub tensor: Name,
    pub dtype: DType,
    /// None if even its rank is free.
    pub shape: Option<Sizes>,
    /// The same for a sentence, with the names of its free sizes.
    pub shape_text: String,
    /// The model's own shape, if that differs. It has the same free sizes, in the same order.
    pub reshape: Option<Sizes>,
    pub optional: bool,
    pub labels: Vec<String>,
}

pub fn admits(sizes: &Sizes, shape: &[usize]) -> bool {
    sizes.len() == shape.len()
        && sizes.iter().zip(shape).all(|(fixed, size)| fixed.is_none_or(|fixed| fixed == *size))
}

/// `target`, with the sizes that `shape` has where `source` is free.
pub fn filled(target: &Sizes, shape: &[usize], source: &Sizes) -> Vec<usize> {
    let mut free = shape.iter().zip(source).filter(|(_, fixed)| fixed.is_none()).map(|(size, _)| *size);
    target.iter().map(|fixed| fixed.or_else(|| free.next()).unwrap_or(1)).collect()
}

/// What a request's own `timeout` applies to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum TimeoutLimits {
    #[default]
    Request,
    Queue,
    Nothing,
}

#[derive(Clone, Debug, Default)]
pub struct Policy {
    /// 0 says that the first dimension is no batch's, where None says nothing.
    pub max_batch: Option<usize>,
    pub default_priority: u64,
    /// Of the wait in the queue.
    pub default_timeout: Option<Duration>,
    pub timeout_limits: TimeoutLimits,
    /// None for a model with no state, which ignores sequences.
    pub sequences: Option<Limits>,
    /// With a config.pbtxt, outputs come in the order of their names and JSON may be nested in any way.
    pub has_contract: bool,
    /// Whether a request with no sequence_id is refused.
    pub needs_sequence: bool,
    pub controls: Vec<Control>,
    /// Whether it gives any number of answers to a request.
    pub is_decoupled: bool,
    /// Whether it is dinfer's own text generation, which takes OpenAI's requests too.
    pub generates: bool,
    /// The most rows that a program runs together, and whether it waits for them.
    pub program_batch: Option<(usize, bool)>,
}

/// One version of one model.
pub struct Model {
    pub plan: Arc<Plan>,
    pub inputs: Vec<Port>,
    pub outputs: Vec<Port>,
    pub policy: Policy,
    /// The models that share its sequences, with itself, if there are others.
    pub sequence_models: Vec<Name>,
    pub statistics: Arc<Mutex<Statistics>>,
    pub batcher: Option<Arc<Batcher>>,
    pub sizes: RecentSizes,
    pub ensemble: Option<Ensemble>,
}

/// About the bytes of a model's largest request and answer of late.
pub struct RecentSizes {
    input: AtomicUsize,
    answer: AtomicUsize,
}

impl RecentSizes {
    /// The least that is assumed at first. A stream then begins with only a few requests under way.
    const UNKNOWN_ANSWER_BYTES: usize = 1 << 20;

    pub fn new(outputs: &[Port]) -> Self {
        let least = |port: &Port| {
            port.shape
                .iter()
                .flatten()
                .flatten()
                .fold(port.dtype.size(), |bytes, size| bytes.saturating_mul(*size))
        };
        let answer = outputs.iter().map(least).fold(0, usize::saturating_add);
        Self { input: 0.into(), answer: answer.clamp(Self::UNKNOWN_ANSWER_BYTES, u32::MAX as usize).into() }
    }

    pub fn note(&self, input: usize, answer: usize) {
        for (recent, bytes) in [(&self.input, input), (&self.answer, answer)] {
            recent.store(bytes.max(recent.load(Relaxed) / 2), Relaxed);
        }
    }

    /// A request that is far larger than those of late may have an answer to match.
    pub fn answer_to(&self, input: usize) -> usize {
        let answer = self.answer.load(Relaxed);
        if input / 2 > self.input.load(Relaxed) { answer.max(input) } else { answer }
    }
}

impl Model {
    /// Whether it is neither a program nor an ensemble.
    pub fn is_graph(&self) -> bool {
        !self.plan.wiring.is_program && self.ensemble.is_none()
    }

    /// The most rows that a request may have, for a model that cannot be given it in pieces.
    pub fn strict_batch(&self) -> Option<usize> {
        let most = self.policy.max_batch.filter(|most| *most > 0)?;
        if self.policy.needs_sequence { Some(1) } else { (!self.is_graph()).then_some(most) }
    }

    /// How many of its requests can make progress together.
    pub fn at_once(&self) -> usize {
        let joined = self.batcher.as_ref().and_then(|batcher| batcher.rules.most_rows);
        self.plan.workers() * joined.or(self.policy.program_batch.map(|(rows, _)| rows)).unwrap_or(1)
    }

    pub fn input(&self, name: &str) -> Result<&Port> {
        find_port(&self.inputs, name, "input", "takes")
    }

    pub fn output(&self, name: &str) -> Result<&Port> {
        find_port(&self.outputs, name, "output", "gives")
    }
}

fn find_port<'a>(ports: &'a [Port], name: &str, kind: &str, verb: &str) -> Result<&'a Port> {
    let by_alias = || ports.iter().find(|port| port.aliases.iter().any(|alias| **alias == *name));
    ports.iter().find(|port| *port.name == *name).or_else(by_alias).ok_or_else(|| {
        let known = listing(ports.iter().map(|port| &port.name));
        Error::input(format!("The model has no {kind} {}; it {verb} {known}.", quoted(name)))
    })
}

#[derive(Default)]
pub struct Catalogue {
    /// Each name's versions, the newest first. It is None until the repository has been read once.
    versions: Option<HashMap<Name, Vec<Arc<Model>>>>,
    /// Why each of the repository's other models is not served.
    absences: HashMap<Name, String>,
}

impl Catalogue {
    /// Of each name, the newest version must come first.
    pub fn new(models: Vec<Arc<Model>>, absences: HashMap<Name, String>) -> Self {
        let mut versions = HashMap::<_, Vec<_>>::new();
        for model in models {
            versions.entry(model.plan.wiring.model.clone()).or_default().push(model);
        }
        Self { versions: Some(versions), absences }
    }

    pub fn names(&self) -> impl Iterator<Item = &Name> {
        self.versions.iter().flat_map(HashMap::keys)
    }

    pub fn models(&self) -> impl Iterator<Item = &Arc<Model>> {
        self.versions.iter().flat_map(HashMap::values).flatten()
    }

    pub fn contains(&self, name: &str) -> bool {
        self.versions.as_ref().is_some_and(|versions| versions.contains_key(name))
    }

    /// With no version, the newest.
    pub fn find(&self, name: &str, version: &str) -> Result<&Arc<Model>> {
        let all = self
            .versions
            .as_ref()
            .ok_or_else(|| Error::unavailable("The server is still loading its models."))?;
        let Some(versions) = all.get(name) else {
            if let Some(reason) = self.absences.get(name) {
                return Err(Error::model(format!("{} is not loaded: {reason}", quoted(name))));
            }
            let mut names: Vec<_> = all.keys().collect();
            names.sort();
            let text =
                format!("{UNKNOWN} there is no model {}; this server has {}.", quoted(name), listing(names));
            return Err(Error::new(Code::NotFound, text));
        };
        versions.iter().find(|model| version.is_empty() || *model.plan.wiring.version == *version).ok_or_else(
            || {
                let known =
                    versions.iter().map(|model| &*model.plan.wiring.version).collect::<Vec<_>>().join(", ");
                let text =
                    format!("{UNKNOWN} {} has no version {}; it has {known}.", quoted(name), quoted(version));
                Error::new(Code::NotFound, text)
            },
        )
    }
}
