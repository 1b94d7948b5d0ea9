//! Gathers the predictors' examples from what each prefill leaves behind.

use artifact::profile::Unit;
use artifact::{EXPERT_CHOICES, Recording, Tap};
use engine::{Engine, StepError};
use kernels_ir::layout::padded;
use models::graph::{Graph, Norm};
use models::predictor::Examples;

use super::{Profiled, profiled};
use crate::PREFILL_ROWS;

/// With a place in [`Recording::samples`], names that sample's probe.
pub(crate) const SAMPLES: &str = "samples.";
/// What one prefill's samples of neurons should take in host memory.
const CHUNK_BYTES: usize = 256 << 20;
/// The most memory, and the most rows, in all the examples together. Training takes time in proportion.
const EXAMPLE_BYTES: usize = 1 << 30;
const MAX_EXAMPLES: usize = 16_384;
/// One in this many of the sampled passages is kept from training, to test on.
const HELD_OUT: usize = 5;
/// A neuron fires strongly when it is among this share of its layer's activations, over all tokens.
const STRONG: f32 = 0.25;

/// Which rows of a prefill to sample. A cache of experts is tried on consecutive tokens, so that takes them all.
pub(crate) fn stride(graph: &Graph) -> usize {
    if graph.routes().next().is_some() {
        return 1;
    }
    let row_bytes: usize = profiled(graph).map(|one| 4 * (graph.width + one.count)).sum();
    (row_bytes * PREFILL_ROWS).div_ceil(CHUNK_BYTES).next_power_of_two().clamp(2, 16)
}

/// The examples for one layer's predictor.
pub(super) struct LayerExamples {
    /// An index into the profile's layers.
    pub layer: usize,
    /// The layer whose input the predictor reads, and that layer's norm.
    source: usize,
    pub norm: Option<Norm>,
    pub training: Examples,
    pub held_out: Examples,
    /// For neurons, it is taken from the first passage.
    threshold: Option<f32>,
}

pub(super) struct Samples<'a> {
    graph: &'a Graph,
    taps: Vec<Tap>,
    stride: usize,
    /// The share of the passages that there is room for.
    share: f64,
    seen: usize,
    kept: usize,
    pub layers: Vec<LayerExamples>,
}

impl<'a> Samples<'a> {
    /// `tokens` is how many will be run.
    pub fn new(graph: &'a Graph, recording: Recording, tokens: usize) -> Self {
        let all: Vec<_> = profiled(graph).collect();
        let layers = all.iter().enumerate().filter_map(|(layer, one)| {
            let source = match one.unit() {
                Unit::Neurons => layer,
                Unit::Experts => layer.checked_sub(1)?,
            };
            let [training, held_out] = [(); 2].map(|()| Examples::new(graph.width, one.count));
            Some(LayerExamples { layer, source, norm: all[source].norm, training, held_out, threshold: None })
        });
        let (layers, stride): (Vec<_>, _) = (layers.collect(), recording.stride.max(1));
        let row_bytes: usize = layers.iter().map(|layer| layer.training.bytes_each()).sum();
        let share = (MAX_EXAMPLES.min(EXAMPLE_BYTES / row_bytes.max(1)) * stride) as f64 / tokens as f64;
        Self { graph, taps: recording.samples, stride, share, seen: 0, kept: 0, layers }
    }

    /// Follows a prefill of this many rows.
    pub fn take(&mut self, engine: &mut Engine, rows: usize) -> Result<(), StepError> {
        self.seen += 1;
        if self.kept as f64 >= self.share * self.seen as f64 {
            return Ok(());
        }
        self.kept += 1;
        let (samples, width) = (rows.div_ceil(self.stride), self.graph.width);
        let all: Vec<_> = profiled(self.graph).collect();
        for examples in &mut self.layers {
            let Profiled { layer, router, count, .. } = all[examples.layer];
            let (mut inputs, mut strengths) = (vec![], vec![0.0; samples * count]);
            for (index, tap) in self.taps.iter().enumerate() {
                if tap.layer == if tap.units.is_empty() { examples.source } else { examples.layer } {
                    let floats = words(engine, &format!("{SAMPLES}{index}"), f32::from_le_bytes)?;
                    if tap.units.is_empty() { inputs = floats } else { scatter(tap, &floats, &mut strengths, count) }
                }
            }
            if let Some((route, ..)) = router {
                let choices = words(engine, &format!("{EXPERT_CHOICES}{layer}"), u32::from_le_bytes)?;
                for (strengths, choices) in strengths.chunks_mut(count).zip(choices.chunks(2 * route.used)) {
                    choices.iter().step_by(2).for_each(|&expert| strengths[expert as usize] = 1.0);
                }
                examples.threshold = Some(0.0);
            }
            let threshold = *examples.threshold.get_or_insert_with(|| strong_threshold(&strengths));
            // The second is held out, so that even two passages give a test.
            let set = if self.kept % HELD_OUT == 2 { &mut examples.held_out } else { &mut examples.training };
            for (input, strengths) in inputs.chunks(padded(width)).zip(strengths.chunks(count)) {
                set.push(&input[..width], examples.norm.map(|norm| norm.epsilon), strengths, threshold);
            }
        }
        Ok(())
    }
}

fn words<T>(engine: &mut Engine, probe: &str, decode: impl Fn([u8; 4]) -> T) -> Result<Vec<T>, StepError> {
    let bytes = engine.probe(probe)?.ok_or_else(|| StepError::Refused(format!("the program has no probe {probe}")))?;
    Ok(bytes.as_chunks().0.iter().map(|&word| decode(word)).collect())
}

/// Puts the rows of some neurons into rows of all `count`.
fn scatter(tap: &Tap, rows: &[f32], whole_rows: &mut [f32], count: usize) {
    for (whole, mut row) in whole_rows.chunks_mut(count).zip(rows.chunks(padded(tap.count()))) {
        for run in &tap.units {
            whole[run.clone()].copy_from_slice(row.split_off(..run.len()).expect("a row has all its runs"));
        }
    }
}

fn strong_threshold(activations: &[f32]) -> f32 {
    // An odd step meets every neuron.
    let mut magnitudes: Vec<f32> = activations.iter().step_by((activations.len() >> 14) | 1).map(|x| x.abs()).collect();
    let weak = ((1.0 - STRONG) * magnitudes.len() as f32) as usize;
    *magnitudes.select_nth_unstable_by(weak, f32::total_cmp).1
}
