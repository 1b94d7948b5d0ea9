//! Runs a plan's division of the neurons on this CPU, with thresholds that can be changed, beside the whole model.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{Read, Seek, Write};
use std::path::Path;
use std::sync::Arc;

use artifact::{Destination, Summary};
use engine::{Engine, Settings, Stepper};
use kernels_ir::layout::padded;
use models::graph::Mlp;
use models::reference::kl;
use rayon::prelude::*;
use templates::columns::typical;

use super::allocation::Magnitudes;
use super::{Input, SAMPLE_ROWS, Thresholds, WINDOW};
use crate::lower::lower;
use crate::pack::count;
use crate::plan::{Plan, Site};
use crate::stages::{Staged, Work};
use crate::{CompileError, Source, write_sections};

/// Tokens whose activations set the quantiles, and tokens whose bytes are counted.
const SAMPLE_TOKENS: usize = 256;
/// Steps that one window gives to such a sample, at most.
const WINDOW_STEPS: usize = 6;
/// Magnitudes that are kept of each input, about.
const SAMPLE_SIZE: usize = 1 << 16;
/// Rows of logits that are compared at a time.
const COMPARED_ROWS: usize = 32;

/// Where the temporary files go.
#[derive(Clone, Copy)]
pub(crate) struct Scratch<'a> {
    pub folder: &'a Path,
    pub notes: Option<&'a Path>,
}

/// Windows of tokens, with the logits that the whole model gives for them.
pub(super) struct Text {
    windows: Vec<Vec<u32>>,
    logits: File,
}

pub(super) struct Trial {
    engine: Engine,
    /// Each input that has a threshold, with its width and the bytes of the weights that it meets.
    inputs: BTreeMap<(usize, Input), (usize, f64)>,
}

fn failed(error: impl std::fmt::Display) -> CompileError {
    CompileError::Option(format!("the model could not be run to fit --max-kl: {error}"))
}

fn no_room(folder: &Path, error: &std::io::Error) -> CompileError {
    failed(format_args!(
        "{folder:?} takes no temporary file ({error}); free some space there, or choose another with -o"
    ))
}

/// The file lasts only as long as the engine maps it.
fn load(source: &Source, staged: &Staged<'_>, plan: &Plan, scratch: Scratch<'_>) -> Result<Engine, CompileError> {
    let destination = Destination::temporary(scratch.folder, scratch.notes)?;
    let lowered = lower(staged, None, plan);
    let writer = write_sections(
        &lowered.program,
        &[(&source.model, &lowered.catalog)],
        vec![],
        Summary::default(),
        destination,
        &mut |_| (),
    )?;
    Engine::load(&Arc::new(writer.finish_unnamed()?), &Settings::default()).map_err(failed)
}

fn floats(bytes: &[u8]) -> Vec<f32> {
    bytes.as_chunks().0.iter().map(|&word| f32::from_le_bytes(word)).collect()
}

impl Text {
    fn record(engine: &mut Engine, windows: Vec<Vec<u32>>, folder: &Path) -> Result<Self, CompileError> {
        let mut logits = tempfile::tempfile_in(folder).map_err(|e| no_room(folder, &e))?;
        for window in &windows {
            for row in engine.logits_of(0, window).map_err(failed)? {
                let bytes: Vec<u8> = row.iter().flat_map(|logit| logit.to_le_bytes()).collect();
                logits.write_all(&bytes).map_err(|e| no_room(folder, &e))?;
            }
        }
        Ok(Self { windows, logits })
    }

    /// Calls `each` after whole steps of decoding in the later half of some windows. Early tokens are not typical.
    fn sample(
        &self,
        engine: &mut Engine,
        mut each: impl FnMut(&mut Engine) -> Result<(), CompileError>,
    ) -> Result<(), CompileError> {
        let mut steps_left = SAMPLE_TOKENS / SAMPLE_ROWS;
        for window in &self.windows {
            let (start, rest) = window.split_at(window.len() / 2);
            let steps = (rest.len() / SAMPLE_ROWS).min(WINDOW_STEPS).min(steps_left);
            if steps > 0 {
                engine.feed(0, start).map_err(failed)?;
            }
            for (index, tokens) in rest.chunks(SAMPLE_ROWS).take(steps).enumerate() {
                engine.feed(start.len() + index * SAMPLE_ROWS, tokens).map_err(failed)?;
                each(engine)?;
            }
            steps_left -= steps;
        }
        Ok(())
    }
}

impl Trial {
    pub fn start(
        source: &Source,
        staged: &Staged<'_>,
        plan: &Plan,
        scratch: Scratch<'_>,
        texts: impl Iterator<Item = Vec<Vec<u32>>>,
    ) -> Result<(Self, Vec<Text>), CompileError> {
        let graph = &source.model.graph;
        let mut whole = load(source, staged, &plan.on_cpu(WINDOW, false), scratch)?;
        let texts = texts.map(|windows| Text::record(&mut whole, windows, scratch.folder)).collect::<Result<_, _>>()?;
        drop(whole);
        let plan = plan.on_cpu(WINDOW, true);
        let mut inputs = BTreeMap::new();
        for block in plan.skipping_stages() {
            let Work::Dense(&Mlp { ffn, .. }) = staged.stages[block].work else { continue };
            let cold = count(&plan.stages[block].at(Site::Cpu));
            let bytes = |id| graph.tensor(id).layout.matrix_bytes(cold, graph.width) as f64;
            inputs.insert((block, Input::Channels), (graph.width, bytes(ffn.gate) + bytes(ffn.up)));
            inputs.insert((block, Input::Neurons), (cold, bytes(ffn.down)));
        }
        Ok((Self { engine: load(source, staged, &plan, scratch)?, inputs }, texts))
    }

    /// Samples every input, with the thresholds in force. At first those skip nothing.
    pub fn magnitudes(&mut self, text: &Text) -> Result<BTreeMap<(usize, Input), Magnitudes>, CompileError> {
        let (mut all, mut offset) = (BTreeMap::new(), 0);
        text.sample(&mut self.engine, |engine| {
            for (&(block, input), &(width, bytes)) in &self.inputs {
                let rows = floats(&engine.probe(&input.sample_name(block)).map_err(failed)?.unwrap_or_default());
                let stride = (SAMPLE_TOKENS * width / SAMPLE_SIZE) | 1;
                let values = rows.chunks(padded(width)).flat_map(|row| {
                    let unit = if input.is_relative() { typical(&row[..width]).max(f32::MIN_POSITIVE) } else { 1.0 };
                    row[..width].iter().map(move |value| value.abs() / unit)
                });
                let own = all.entry((block, input)).or_insert(Magnitudes { sorted: vec![], bytes });
                own.sorted.extend(values.skip(offset % stride).step_by(stride));
            }
            offset += 1;
            Ok(())
        })?;
        if all.is_empty() {
            return Err(failed("the profile's passages are only a few tokens each; profile longer text"));
        }
        all.values_mut().for_each(|own| own.sorted.sort_unstable_by(f32::total_cmp));
        Ok(all)
    }

    /// The mean KL from the whole model, over the windows that start within so many tokens. The thresholds then stay in
    /// force, and those that are not given are 0.
    pub fn kl(&mut self, text: &Text, most_tokens: usize, thresholds: &Thresholds) -> Result<f64, CompileError> {
        for &(block, input) in self.inputs.keys() {
            let threshold = thresholds.get(&(block, input)).copied().unwrap_or(0.0);
            self.engine.set_probe(&input.threshold_name(block), &threshold.to_le_bytes()).map_err(failed)?;
        }
        let (mut file, row_bytes) = (&text.logits, 4 * self.engine.limits().vocabulary);
        file.rewind().map_err(failed)?;
        let (mut total, mut tokens, mut bytes) = (0.0, 0, vec![]);
        for window in &text.windows {
            if tokens >= most_tokens {
                break;
            }
            let rows = self.engine.logits_of(0, window).map_err(failed)?;
            tokens += window.len();
            for rows in rows.chunks(COMPARED_ROWS) {
                bytes.resize(rows.len() * row_bytes, 0);
                file.read_exact(&mut bytes).map_err(failed)?;
                let each = bytes.par_chunks(row_bytes).zip(rows).map(|(expected, row)| kl(&floats(expected), row));
                total += each.collect::<Vec<_>>().iter().sum::<f64>();
            }
        }
        Ok(total / tokens as f64)
    }

    /// The share of the cold bytes that decoding reads, with the thresholds in force.
    pub fn read_fraction(&mut self, text: &Text) -> Result<f64, CompileError> {
        let before = self.engine.skipping().map_err(failed)?.unwrap_or_default();
        text.sample(&mut self.engine, |_| Ok(()))?;
        let after = self.engine.skipping().map_err(failed)?.unwrap_or_default();
        Ok((after.read_bytes - before.read_bytes) as f64 / (after.dense_bytes - before.dense_bytes).max(1) as f64)
    }
}
