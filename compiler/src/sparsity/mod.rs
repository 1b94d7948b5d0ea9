//! Spends a KL budget: fits the thresholds below which the CPU skips cold work, by running the model.

mod allocation;
mod trial;
mod unlike;

use allocation::Allocation;
pub(crate) use trial::Scratch;
use trial::{Text, Trial};

use crate::plan::Plan;
use crate::plan::budget::{Fit, GROWTH, Input, MOST_SKIPPED, SAMPLE_ROWS, SKIPPING_COST, Thresholds, first_guess};
use crate::profile::profiled;
use crate::stages::Staged;
use crate::{CompileError, Source};

/// Tokens that thresholds are fitted on, and as many again that they are checked on. The mean KL of this many varies by
/// about a twentieth.
const TOKENS: usize = 2048;
/// Those of the former on which each band of blocks is measured. All see the same, so their ratios vary less.
const BAND_TOKENS: usize = 512;
const LEAST_TOKENS: usize = 512;
/// Short windows draw on more passages.
const WINDOW: usize = 256;
/// The share of the budget to aim at.
const AIM: f64 = 0.97;
/// The share that each other kind of text may take. It has few tokens, and stands for all of its kind.
const UNLIKE_SHARE: f64 = 0.8;
/// Below this width a column is so short that the CPU fetches its skipped neighbours too.
const NARROW: usize = 2048;
const MOST_TRIALS: usize = 6;

/// Refuses a budget that cannot be spent, from the headers alone.
pub(crate) fn check(source: &Source, max_kl: f64) -> Result<(), CompileError> {
    let (graph, refuse) = (&source.model.graph, |message: String| Err(CompileError::Option(message)));
    if !(max_kl > 0.0 && max_kl <= 1.0) {
        return refuse(format!("--max-kl must be above 0 and at most 1, not {max_kl}; 0.01 is a careful choice"));
    }
    let dense = profiled(graph).filter(|one| one.router.is_none());
    let tensors: Vec<_> = dense.flat_map(|one| one.mlp.ffn.tensors()).map(|id| graph.tensor(id)).collect();
    if tensors.is_empty() {
        return refuse(
            "this model's experts are skipped exactly, so a budget would buy nothing; leave out --max-kl".into(),
        );
    }
    if let Some(tensor) = tensors.iter().find(|tensor| !tensor.layout.is_coded()) {
        return refuse(format!(
            "--max-kl needs quantised weights, and {:?} is {}; Q8_0 saves more bytes at less cost, so use that first",
            tensor.name, tensor.layout
        ));
    }
    if let Some(tensor) = tensors.iter().find(|tensor| !tensor.layout.has_columns()) {
        return refuse(format!(
            "{:?} is {}, whose neurons cannot be skipped one by one; leave out --max-kl, or use a K-quant such as Q3_K_M",
            tensor.name, tensor.type_name
        ));
    }
    if let Some(tensor) = tensors.iter().find(|tensor| tensor.folded) {
        return refuse(format!(
            "{:?} has a Hadamard transform, which mixes its neurons; leave out --max-kl",
            tensor.name
        ));
    }
    let passages = source.profile.as_ref().map_or(&[][..], |profile| profile.passages());
    let tokens: usize = passages.iter().map(Vec::len).sum();
    if tokens < LEAST_TOKENS {
        return refuse(format!(
            "--max-kl needs a profile with at least {LEAST_TOKENS} tokens of text, and has {tokens}; imatrix files, GGUF \
             files and recorded traffic hold none, so add --profile with a file from `powerinfer profile`"
        ));
    }
    if passages.iter().flatten().any(|&token| token as usize >= graph.vocabulary_size()) {
        return refuse("the profile's text has tokens that this model lacks; profile this model".into());
    }
    Ok(())
}

/// Finds thresholds that keep within the budget. `scratch` takes a temporary copy of the model, and its logits.
pub(crate) fn fit(
    source: &Source,
    staged: &Staged<'_>,
    plan: &Plan,
    max_kl: f64,
    scratch: Scratch<'_>,
) -> Result<Fit, CompileError> {
    if plan.skipping_stages().is_empty() {
        tracing::warn!("this plan leaves no neurons to the CPU, so it skips nothing and --max-kl has no effect");
        return Ok(Fit { thresholds: Thresholds::new(), kl: 0.0, read_fraction: 1.0 });
    }
    if source.model.graph.width < NARROW {
        tracing::warn!("this model is too narrow for skipping to make it faster; compare `bench` without --max-kl");
    }
    let own = divide(&windows(source.profile.as_ref().map_or(&[], |profile| profile.passages()), source));
    let (kinds, unlike): (Vec<_>, Vec<_>) = unlike::passages(source)?.into_iter().unzip();
    let texts = own.into_iter().chain(unlike.into_iter().map(|passage| windows(&[passage], source)));
    tracing::info!("running the model on the CPU, to fit --max-kl");
    let (mut trial, texts) = Trial::start(source, staged, plan, scratch, texts)?;
    let (fitting, checking) = (&texts[0], &texts[1]);
    let magnitudes = trial.magnitudes(fitting)?;
    tracing::info!("measuring which layers bear skipping best");
    let allocation =
        Allocation::measure(magnitudes, |thresholds| match trial.kl(fitting, BAND_TOKENS, thresholds)? {
            // No other text would come out so much lower.
            kl if thresholds.is_empty() && kl > 4.0 * max_kl => Err(beyond_reach(kl, max_kl)),
            kl => Ok(kl),
        })?;
    let mut measure = |text: &Text, skipped: f64, what: &str| {
        let kl = trial.kl(text, usize::MAX, &allocation.thresholds(skipped))?;
        tracing::info!("skipping {:.1}% of the cold weights gives a KL of {kl:.4} on the {what} text", 100.0 * skipped);
        Ok::<_, CompileError>(kl)
    };
    let toward =
        |skipped: f64, spent: f64, growth: f64| (skipped * (AIM / spent).powf(1.0 / growth).min(2.0)).min(MOST_SKIPPED);
    let (mut skipped, mut growth, mut earlier) = (first_guess(AIM * max_kl), GROWTH, None);
    for _ in 0..MOST_TRIALS {
        let kl = measure(fitting, skipped, "fitting")?;
        if let Some((earlier_skipped, earlier_kl)) = earlier.replace((skipped, kl)) {
            growth = f64::log(kl / earlier_kl, skipped / earlier_skipped).clamp(1.0, 4.0);
        }
        let tried = skipped;
        skipped = toward(tried, kl / max_kl, growth);
        // So short a step lands closer than another trial could measure.
        if (skipped / tried - 1.0).abs() < 0.05 {
            break;
        }
    }
    // Skipping less keeps each earlier text within its limit.
    let unlike = texts[2..].iter().zip(kinds).map(|(text, kind)| (text, kind, UNLIKE_SHARE * max_kl));
    let mut kl = 0.0;
    for (text, what, limit) in unlike.chain([(checking, "held-out", max_kl)]) {
        kl = measure(text, skipped, what)?;
        for tries_left in (0..MOST_TRIALS).rev() {
            if kl <= limit || skipped == 0.0 {
                break;
            }
            skipped = if tries_left == 0 { 0.0 } else { toward(skipped, kl / limit, growth) };
            kl = measure(text, skipped, what)?;
        }
    }
    if kl > max_kl || kl.is_nan() {
        return Err(beyond_reach(kl, max_kl));
    }
    let read_fraction = trial.read_fraction(checking)?;
    if read_fraction + SKIPPING_COST > 0.97 {
        let read = 100.0 * read_fraction;
        tracing::warn!(
            "this budget leaves {read:.0}% of the bytes to read, which gains no speed; raise --max-kl, or leave it out"
        );
    }
    Ok(Fit { thresholds: allocation.thresholds(skipped), kl, read_fraction })
}

fn beyond_reach(rounding_kl: f64, max_kl: f64) -> CompileError {
    CompileError::Option(format!(
        "rounding alone gives this model a KL of {rounding_kl:.2e} once its neurons are divided, which is over the \
         budget of {max_kl}; raise --max-kl, or leave it out"
    ))
}

fn windows(passages: &[Vec<u32>], source: &Source) -> Vec<Vec<u32>> {
    let window = WINDOW.min(source.model.graph.max_context);
    // Each starts as its passage does, which is with BOS if the model has one.
    let starts = passages.iter().filter_map(|passage| passage.split_first());
    starts
        .flat_map(|(&first, rest)| rest.chunks(window.max(2) - 1).map(move |chunk| [&[first], chunk].concat()))
        .collect()
}

/// Deals an even sample of the windows to the fitting and the checking in turn.
fn divide(windows: &[Vec<u32>]) -> [Vec<Vec<u32>>; 2] {
    let tokens: usize = windows.iter().map(Vec::len).sum();
    let count = (windows.len() * 2 * TOKENS).div_ceil(tokens.max(1)).max(2).min(windows.len());
    [0, 1].map(|side| (side..count).step_by(2).map(|index| windows[index * windows.len() / count].clone()).collect())
}
