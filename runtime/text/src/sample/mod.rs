//! Chooses the next token from a row of logits.
//!
//! The order is: bias, constraint, penalties, temperature, top-k, top-p, min-p. The temperature can come last instead.
//! Any other order, and the rarer samplers, are a chain of [`Stage`]s.

mod chain;
mod chances;
mod draw;
mod dry;
mod guess;
mod infill;
mod penalties;
mod scan;
#[cfg(test)]
mod tests;

use std::sync::Arc;

pub use chain::Stage;
use draw::pick;
pub use dry::{Breakers, Dry};
pub use guess::{Guess, Guide};
pub use infill::Infill;
use penalties::History;
use rand::{Rng, SeedableRng, rngs::StdRng};
use scan::Scan;

use crate::vocabulary::SamplingDefaults;

/// Below this, sampling is greedy.
const COLDEST: f32 = 1e-5;

/// The default samples from the model's distribution as it is.
#[derive(Clone, Debug, PartialEq)]
pub struct Sampling {
    /// 0 always takes the likeliest token.
    pub temperature: f32,
    /// 0 sets no limit.
    pub top_k: usize,
    pub top_p: f32,
    pub min_p: f32,
    /// Whether top-p and min-p go by the model's own probabilities, as they do in llama.cpp.
    pub is_temperature_last: bool,
    /// Divides the positive logits of recent tokens, and multiplies the negative ones.
    pub repetition_penalty: f32,
    /// How many of the latest tokens, the prompt's included, count as recent.
    pub repetition_window: usize,
    /// Subtracted from the logit of each token generated so far.
    pub presence_penalty: f32,
    /// Subtracted once for each time that a token was generated.
    pub frequency_penalty: f32,
    /// Whether those two count the recent tokens instead, as they do in llama.cpp.
    pub counts_recent: bool,
    /// What replaces the usual order; see [`Self::ordered`].
    pub chain: Option<Arc<[Stage]>>,
    pub logit_bias: Arc<Vec<(u32, f32)>>,
    /// Without one, every sampler draws differently.
    pub seed: Option<u64>,
    /// Reports each token's log-probability, with this many of the likeliest tokens.
    pub logprobs: Option<usize>,
}

impl Default for Sampling {
    fn default() -> Self {
        Sampling {
            temperature: 1.0,
            top_k: 0,
            top_p: 1.0,
            min_p: 0.0,
            is_temperature_last: false,
            repetition_penalty: 1.0,
            repetition_window: 64,
            presence_penalty: 0.0,
            frequency_penalty: 0.0,
            counts_recent: false,
            chain: None,
            logit_bias: Arc::default(),
            seed: None,
            logprobs: None,
        }
    }
}

impl Sampling {
    /// What the model's authors leave open keeps the far tail out, where a small or quantised model goes wrong.
    pub fn recommended(model: &SamplingDefaults) -> Self {
        Sampling { temperature: 0.8, top_k: 40, top_p: 0.95, min_p: 0.05, ..Sampling::default() }.with(model)
    }

    /// Takes the settings that `stated` has.
    pub fn with(self, stated: &SamplingDefaults) -> Self {
        let penalty = stated.repetition_penalty.filter(|&penalty| penalty > 0.0);
        Sampling {
            temperature: stated.temperature.unwrap_or(self.temperature),
            top_k: stated.top_k.map_or(self.top_k, |count| count as usize),
            top_p: stated.top_p.unwrap_or(self.top_p),
            min_p: stated.min_p.unwrap_or(self.min_p),
            repetition_penalty: penalty.unwrap_or(self.repetition_penalty),
            repetition_window: stated.repetition_window.map_or(self.repetition_window, |count| count as usize),
            presence_penalty: stated.presence_penalty.unwrap_or(self.presence_penalty),
            frequency_penalty: stated.frequency_penalty.unwrap_or(self.frequency_penalty),
            ..self
        }
    }

    fn filters(&self) -> bool {
        self.top_k > 0 || self.top_p < 1.0 || self.min_p > 0.0
    }

    /// Clients send -1 for "pick one", in 32 bits signed or unsigned.
    pub fn seed_of(number: i64) -> Option<u64> {
        (number != -1 && number != i64::from(u32::MAX)).then_some(number as u64)
    }
}

/// Limits a reply to some language, a token at a time.
pub trait Constraint: Send {
    /// Whether any token may come next, so that [`Self::mask`] need not be called.
    fn is_idle(&self) -> bool {
        false
    }
    /// Sets the logit of every token that may not come next to minus infinity.
    fn mask(&mut self, logits: &mut [f32]) -> Result<(), String>;
    fn accept(&mut self, token: u32) -> Result<(), String>;
}

#[derive(Clone, Debug, thiserror::Error)]
pub enum SampleError {
    #[error("the model gave no finite logits; its weights may be damaged, so download and compile it again")]
    NotFinite,
    #[error("the reply cannot be kept to the requested format ({0}); simplify the schema")]
    Constraint(String),
}

/// Under the model's own distribution, before any sampling option applies.
#[derive(Clone, Debug, PartialEq)]
pub struct Logprobs {
    pub chosen: f32,
    /// The likeliest first.
    pub top: Vec<(u32, f32)>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Sampled {
    pub token: u32,
    pub logprobs: Option<Logprobs>,
}

/// The sampling state of one reply.
pub struct Sampler {
    options: Sampling,
    constraint: Option<Box<dyn Constraint>>,
    random: StdRng,
    history: History,
    adjusted: Vec<f32>,
    /// In order.
    suppressed: Vec<u32>,
}

impl Sampler {
    pub fn new(options: Sampling, prompt: &[u32], constraint: Option<Box<dyn Constraint>>) -> Self {
        Sampler {
            random: StdRng::seed_from_u64(options.seed.unwrap_or_else(rand::random)),
            history: History::new(prompt, options.longest_window()),
            adjusted: Vec::new(),
            suppressed: Vec::new(),
            options,
            constraint,
        }
    }

    /// These tokens are never chosen, whatever the options say.
    pub fn suppress(&mut self, tokens: &[u32]) {
        self.suppressed.extend(tokens);
        self.suppressed.sort_unstable();
    }

    /// Logits that share a peak.
    pub const BLOCK: usize = scan::BLOCK;

    /// Whether, given the peaks, it reads only a few blocks of a row.
    pub fn is_quick(&self) -> bool {
        let options = &self.options;
        !self.adjusts()
            && options.logprobs.is_none()
            && (options.top_k > 0 || options.top_p >= 1.0 && options.seed.is_none())
    }

    /// Chooses a token, and takes it as the reply's next. `peaks` has the largest logit of any number of the first blocks.
    pub fn sample(&mut self, logits: &[f32], peaks: &[f32]) -> Result<Sampled, SampleError> {
        self.sample_after(logits, peaks, None)
    }

    /// How a drafter should draw so many guesses. It takes the likeliest where a seed asks for the very same draws here.
    pub fn guide(&mut self, guesses: usize) -> Guide {
        let Sampling { temperature, top_k, top_p, min_p, seed, .. } = self.options;
        if seed.is_some() || temperature.is_nan() || temperature < COLDEST {
            return Guide::likeliest();
        }
        Guide { temperature, top_k, top_p, min_p, draws: (0..guesses).map(|_| self.random.random()).collect() }
    }

    /// Does as [`Self::sample`], with the same distribution, and chooses a guess that was drawn as often as that allows.
    pub fn sample_after(
        &mut self,
        logits: &[f32],
        peaks: &[f32],
        guess: Option<&Guess>,
    ) -> Result<Sampled, SampleError> {
        let plain = (!self.adjusts()).then(|| Scan::new(logits, peaks)).filter(|scan| !self.has_suppressed(scan));
        let is_adjusted = plain.is_none();
        let scan = match plain {
            Some(scan) => scan,
            None => {
                self.adjust(logits)?;
                Scan::new(&self.adjusted, &[])
            }
        };
        let random = &mut || self.random.random();
        let drawn = guess.filter(|guess| !guess.among.is_empty());
        let token = scan.peak.is_finite().then(|| match (drawn, &self.options.chain) {
            (Some(guess), _) => guess.judge(weighed(&scan, &self.options), random),
            (None, Some(_)) => draw::in_order(&scan, 1.0, random),
            (None, None) => choose(&scan, &self.options, random),
        });
        let token = token.flatten().ok_or(SampleError::NotFinite)?;
        if let Some(constraint) = &mut self.constraint {
            constraint.accept(token).map_err(SampleError::Constraint)?;
        }
        self.history.push(&self.options, token);
        let logprobs = self.options.logprobs.map(|count| match is_adjusted {
            true => logprobs(&Scan::new(logits, peaks), token, count),
            false => logprobs(&scan, token, count),
        });
        Ok(Sampled { token, logprobs })
    }

    /// Reports on a token that was given and not chosen. It changes no later choice.
    pub fn score(&self, logits: &[f32], token: u32) -> Sampled {
        Sampled { token, logprobs: self.options.logprobs.map(|count| logprobs(&Scan::new(logits, &[]), token, count)) }
    }

    fn adjusts(&self) -> bool {
        let Sampler { options, constraint, history, .. } = self;
        !options.logit_bias.is_empty()
            || options.chain.is_some()
            || history.penalises(options)
            || !self.suppressed.is_empty() && self.most_candidates() == 0
            || constraint.as_ref().is_some_and(|constraint| !constraint.is_idle())
    }

    /// How many of the likeliest tokens a choice is among, or 0 for all.
    fn most_candidates(&self) -> usize {
        if self.options.temperature < COLDEST { 1 } else { self.options.top_k }
    }

    /// Whether a suppressed token is a candidate. It seldom is, and the row need not be copied unless it is.
    fn has_suppressed(&self, scan: &Scan) -> bool {
        let is_suppressed = |candidate: &scan::Candidate| self.suppressed.binary_search(&candidate.id).is_ok();
        !self.suppressed.is_empty() && scan.top(self.most_candidates(), f32::NEG_INFINITY).iter().any(is_suppressed)
    }

    /// Fills `adjusted`.
    fn adjust(&mut self, logits: &[f32]) -> Result<(), SampleError> {
        let Sampler { options, constraint, adjusted, suppressed, history, random } = self;
        logits.clone_into(adjusted);
        let bans = suppressed.iter().map(|&token| (token, f32::NEG_INFINITY));
        for (token, bias) in options.logit_bias.iter().copied().chain(bans) {
            change(adjusted, token, |logit| logit + bias);
        }
        if let Some(constraint) = constraint.as_mut().filter(|constraint| !constraint.is_idle()) {
            constraint.mask(adjusted).map_err(SampleError::Constraint)?;
        }
        match &options.chain {
            Some(stages) => chain::apply(stages, options, history, adjusted, &mut || random.random()),
            None => history.penalise(options, adjusted),
        }
        Ok(())
    }
}

/// A tokenizer may have more tokens than its model has logits.
fn change(row: &mut [f32], token: u32, new: impl Fn(f32) -> f32) {
    if let Some(logit) = row.get_mut(token as usize) {
        *logit = new(*logit);
    }
}

/// `random` is uniform in [0, 1). There is a token unless the scan's peaks are wrong.
fn choose(scan: &Scan, options: &Sampling, random: &mut dyn FnMut() -> f64) -> Option<u32> {
    let temperature = options.temperature;
    if temperature.is_nan() || temperature < COLDEST {
        return Some(scan.top(1, scan.peak).first()?.id);
    }
    if !options.filters() {
        let draw = if options.seed.is_some() { draw::in_order } else { draw::by_rejection };
        return draw(scan, temperature, random);
    }
    let (tokens, weights) = shortlist(scan, options);
    tokens.get(pick(&weights, random()).0).copied()
}

/// The tokens that a draw above temperature 0 is among, and their weights.
fn weighed(scan: &Scan, options: &Sampling) -> (Vec<u32>, Vec<f32>) {
    if options.chain.is_none() && options.filters() {
        return shortlist(scan, options);
    }
    let weigh = scan.weigher(if options.chain.is_some() { 1.0 } else { options.temperature });
    ((0..scan.logits.len() as u32).collect(), scan.logits.iter().copied().map(weigh).collect())
}

/// The tokens that top-k, top-p and min-p leave, and their weights.
fn shortlist(scan: &Scan, options: &Sampling) -> (Vec<u32>, Vec<f32>) {
    let &Sampling { temperature, top_k, top_p, min_p, .. } = options;
    let filtered_at = if options.is_temperature_last { 1.0 } else { temperature };
    let weigh = scan.weigher(filtered_at);
    let weigh_for_draw = scan.weigher(temperature);
    let floor = (scan.peak + filtered_at * min_p.max(0.0).ln()).min(scan.peak);
    let mut kept;
    let mut wanted_weight = f32::INFINITY;
    if top_k > 0 {
        kept = scan.top(top_k, f32::NEG_INFINITY);
        if top_p < 1.0 {
            wanted_weight = top_p * kept.iter().map(|c| weigh(c.logit)).sum::<f32>();
        }
    } else if top_p < 1.0 {
        wanted_weight = top_p * scan.total_weight(filtered_at);
        // The nucleus is nearly always a few tokens, so look at more only when those fall short.
        let mut count = 32;
        kept = scan.top(count, floor);
        while kept.len() == count && kept.iter().map(|c| weigh(c.logit)).sum::<f32>() < wanted_weight {
            count *= 16;
            kept = scan.top(count, floor);
        }
    } else {
        kept = scan.top(usize::MAX, floor);
    }
    let (mut weights, mut sum) = (Vec::new(), 0.0);
    for candidate in kept.iter().take_while(|candidate| candidate.logit >= floor) {
        weights.push(weigh_for_draw(candidate.logit));
        sum += weigh(candidate.logit);
        if sum >= wanted_weight {
            break;
        }
    }
    (kept.iter().take(weights.len()).map(|candidate| candidate.id).collect(), weights)
}

fn logprobs(scan: &Scan, chosen: u32, count: usize) -> Logprobs {
    let log_total = scan.total_weight(1.0).ln();
    let logprob = |logit: f32| logit - scan.peak - log_total;
    let top = scan.top(count, f32::NEG_INFINITY).iter().map(|c| (c.id, logprob(c.logit))).collect();
    Logprobs { chosen: logprob(scan.logits[chosen as usize]), top }
}
