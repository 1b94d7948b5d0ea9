//! Folds a model's rotary settings, scaling included, into tables of frequencies.

use super::Builder;
use super::settings::Settings;
use crate::checkpoint::DIVISORS;
use crate::graph::check::MAX_HEAD_WIDTH;
use crate::graph::yarn::{Yarn, yarn_magnitude};
use crate::graph::{Rotary, RotaryId};
use crate::{ModelError, Result, Value};

/// These have no effect under another kind of scaling.
const YARN_KEYS: &[&str] = &[
    "rope.scaling.yarn_attn_factor",
    "rope.scaling.yarn_beta_fast",
    "rope.scaling.yarn_beta_slow",
    "rope.scaling.yarn_ext_factor",
    "rope.scaling.yarn_log_multiplier",
    "rope.scaling.yarn_truncate",
];

/// Which two channels of a head turn together.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Pairs {
    Halves,
    Adjacent,
    /// Halves in `transformers`, but the GGUF converter reorders the rows to make them neighbours.
    AdjacentOnceConverted,
}

/// What a family knows of its rotation, and its files do not say.
#[derive(Clone, Copy)]
pub struct Rotation {
    pub pairs: Pairs,
    /// Whether layers with a window have another.
    pub is_global: bool,
    /// Whether YaRN's ramp starts and ends at whole pairs.
    pub rounds_ramp: bool,
}

impl Rotation {
    pub const fn of(pairs: Pairs) -> Self {
        Self { pairs, is_global: false, rounds_ramp: true }
    }
}

impl Builder<'_> {
    pub fn rotary(&mut self, head_width: usize, rotation: Rotation) -> Result<RotaryId> {
        let channels = rotated_channels(&mut self.settings, head_width)?;
        let base = self.settings.number("rope.freq_base")?.unwrap_or(10_000.0);
        if !rotation.is_global {
            let local_base = self.settings.number("rope.freq_base_swa")?;
            self.settings.accept_if("rope.freq_base_swa", |_| local_base.is_none_or(|other| other == base))?;
        }
        check_alike_everywhere(&mut self.settings)?;
        let mut frequencies = frequencies(base, channels, head_width)?;
        self.divide(&mut frequencies)?;
        let magnitude = self.apply_scaling(&mut frequencies, base, rotation)?;
        let is_reordered = rotation.pairs == Pairs::AdjacentOnceConverted && !self.checkpoint.original_row_order;
        Ok(self.add_rotary(&frequencies, magnitude, rotation.pairs == Pairs::Adjacent || is_reordered))
    }

    /// The rotation of the layers that have a window, which is never scaled.
    pub fn local_rotary(&mut self, head_width: usize) -> Result<RotaryId> {
        let channels = self.settings.count("rope.dimension_count_swa")?.unwrap_or(head_width);
        let base = self.settings.number("rope.freq_base_swa")?.unwrap_or(10_000.0);
        Ok(self.add_rotary(&frequencies(base, channels, head_width)?, 1.0, false))
    }

    fn add_rotary(&mut self, frequencies: &[f64], magnitude: f64, adjacent_pairs: bool) -> RotaryId {
        let frequencies = frequencies.iter().map(|&frequency| frequency as f32).collect();
        self.graph.rotaries.push(Rotary {
            frequencies,
            magnitude: magnitude as f32,
            adjacent_pairs,
            is_ahead: false,
            axes: Vec::new(),
        });
        RotaryId(self.graph.rotaries.len() - 1)
    }

    fn divide(&mut self, frequencies: &mut [f64]) -> Result<()> {
        let Some(divisors) = self.checkpoint.tensors.get(DIVISORS) else { return Ok(()) };
        self.pass_over(DIVISORS);
        let (found, needed) = (divisors.rows * divisors.cols, frequencies.len());
        if found != needed {
            return Err(ModelError::Inconsistent(format!("{DIVISORS} has {found} entries, and needs {needed}")));
        }
        if !divisors.is_absent() {
            frequencies.iter_mut().zip(divisors.read_floats()).for_each(|(frequency, by)| *frequency /= f64::from(by));
        }
        Ok(())
    }

    /// Returns the magnitude.
    fn apply_scaling(&mut self, frequencies: &mut [f64], base: f64, rotation: Rotation) -> Result<f64> {
        let settings = &mut self.settings;
        let scaling = settings.read("rope.scaling.type", |value| match value {
            Value::String(kind) if matches!(kind.as_str(), "none" | "linear" | "yarn") => Some(kind.as_str()),
            _ => None,
        })?;
        let factor = settings.number("rope.scaling.factor")?.or(settings.number("rope.scale_linear")?).unwrap_or(1.0);
        let trained = settings.count("rope.scaling.original_context_length")?.unwrap_or(self.graph.max_context) as f64;
        let magnitude = settings.number("rope.scaling.attn_factor")?.unwrap_or(1.0);
        if scaling != Some("yarn") {
            YARN_KEYS.iter().try_for_each(|key| settings.accept_if(key, |_| true))?;
            frequencies.iter_mut().filter(|_| scaling != Some("none")).for_each(|frequency| *frequency /= factor);
            return Ok(magnitude);
        }
        let usual = Yarn::usual(factor, trained);
        let yarn = Yarn {
            fast_turns: settings.number("rope.scaling.yarn_beta_fast")?.unwrap_or(usual.fast_turns),
            slow_turns: settings.number("rope.scaling.yarn_beta_slow")?.unwrap_or(usual.slow_turns),
            rounds_ramp: settings.flag("rope.scaling.yarn_truncate")?.unwrap_or(rotation.rounds_ramp),
            ..usual
        };
        settings.expect("rope.scaling.yarn_ext_factor", 1.0)?;
        // The converter writes this key both for a magnitude and for a multiplier of it, so it cannot be read.
        settings.read("rope.scaling.yarn_attn_factor", |_| None::<()>)?;
        yarn.slow(frequencies, base);
        // Model cards have users add YaRN to a config and leave its context length as it was.
        self.graph.max_context = self.graph.max_context.max((trained * factor) as usize);
        let cancelled = settings.number("rope.scaling.yarn_log_multiplier")?.unwrap_or(0.0);
        Ok(magnitude * yarn_magnitude(factor, 1.0) / yarn_magnitude(factor, cancelled))
    }
}

fn frequencies(base: f64, channels: usize, head_width: usize) -> Result<Vec<f64>> {
    if channels > head_width.min(MAX_HEAD_WIDTH) || channels % 2 == 1 {
        return Err(ModelError::Inconsistent(format!("it rotates {channels} channels of a head of {head_width}")));
    }
    Ok((0..channels / 2).map(|pair| base.powf(-2.0 * pair as f64 / channels as f64)).collect())
}

fn rotated_channels(settings: &mut Settings, head_width: usize) -> Result<usize> {
    let stated = settings.count("rope.dimension_count")?;
    // Only Ollama writes `head_dim`. It means the whole head, yet states the model's width over the count of heads.
    let quotient = settings.required_count("embedding_length")? / settings.required_count("attention.head_count")?;
    let means_whole_head = settings.count("attention.head_dim")?.is_some() && stated == Some(quotient);
    Ok(stated.filter(|_| !means_whole_head).unwrap_or(head_width))
}

/// Refuses a rotation that differs between layers, or between the axes of a position.
fn check_alike_everywhere(settings: &mut Settings) -> Result<()> {
    settings.accept_if("attention.rope_pattern", |rotates| match rotates {
        Value::Integers(layers) => !layers.contains(&0),
        other => *other == true.into(),
    })?;
    // Sections share the pairs among time, height and width. Text has one position on all three, so they change
    // nothing. A fourth section would stay unturned.
    let has_three =
        |value: &Value| matches!(value, Value::Integers(sizes) if matches!(sizes[..], [] | [_, _, _] | [_, _, _, 0]));
    settings.accept_if("rope.dimension_sections", has_three)?;
    settings.accept_if("rope.mrope_section", has_three)?;
    settings.expect("rope.section_order", "tyxz")
}
