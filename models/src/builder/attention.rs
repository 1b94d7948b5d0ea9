//! Builds a layer's attention, and reads which layers have a window.

use super::{Builder, Rotation};
use crate::graph::check::MAX_HEAD_WIDTH;
use crate::graph::{Attend, Op, Ramp, RotaryId, Sight, Store, StoreId, ValueId};
use crate::{ModelError, Result, Value};

/// The shape of attention in a kind of layer.
#[derive(Clone, Copy)]
pub struct Heads {
    pub count: usize,
    pub width: usize,
    pub scale: f64,
    pub rotary: RotaryId,
    pub window: Option<usize>,
    /// Whether each query and key head is normalised.
    pub is_normed: bool,
    pub is_gated: bool,
    pub ramp: Option<Ramp>,
}

impl Builder<'_> {
    pub fn heads(&mut self, rotation: Rotation) -> Result<Heads> {
        let settings = &mut self.settings;
        let count = settings.required_count("attention.head_count")?;
        let width = settings.count("attention.key_length")?.or(settings.count("attention.head_dim")?);
        let width = width.unwrap_or(self.graph.width / count);
        if width > MAX_HEAD_WIDTH {
            return Err(ModelError::Inconsistent(format!("its heads are {width} wide, over {MAX_HEAD_WIDTH}")));
        }
        settings.expect_count("attention.value_length", width)?;
        settings.expect_count("attention.head_dim", width)?;
        // A model with few layers may have no attention.
        settings.accept_if("attention.head_count_kv", |_| true)?;
        let scale = settings.number("attention.scale")?.unwrap_or((width as f64).sqrt().recip());
        let rotary = self.rotary(width, rotation)?;
        Ok(Heads { count, width, scale, rotary, window: None, is_normed: false, is_gated: false, ramp: None })
    }

    /// A layer's window. Unless the file says which layers have one, each `period`th has none, or else all have one.
    pub fn window(&mut self, layer: usize, period: Option<usize>) -> Result<Option<usize>> {
        let is_windowed = |period: usize| period == 0 || !(layer + 1).is_multiple_of(period);
        let stated = self.settings.read("attention.sliding_window_pattern", |pattern| match pattern {
            Value::Integers(layers) => layers.get(layer).map(|&flag| flag != 0),
            Value::Integer(period) => usize::try_from(*period).ok().map(is_windowed),
            _ => None,
        })?;
        let window = self.settings.count("attention.sliding_window")?;
        Ok(window.filter(|_| stated.unwrap_or(period.is_none_or(is_windowed))))
    }

    /// A new store for this layer's keys and values.
    pub fn cache(&mut self, heads: &Heads) -> Result<StoreId> {
        let count = self.settings.count_at("attention.head_count_kv", self.layer.unwrap_or(0))?.unwrap_or(heads.count);
        Ok(self.store(match heads.window.filter(|&tokens| tokens < self.graph.max_context) {
            Some(tokens) => Store::Window { heads: count, tokens },
            None => Store::Paged { heads: count },
        }))
    }

    /// The usual attention, with the biases that the file has for its inputs.
    pub fn attention(&mut self, x: ValueId, heads: &Heads) -> Result<ValueId> {
        let store = self.cache(heads)?;
        self.attention_with(x, heads, (&["attn_q", "attn_k", "attn_v"], store), |op| op)
    }

    /// Attention whose inputs are the products with these matrices.
    pub fn attention_with(
        &mut self,
        x: ValueId,
        heads: &Heads,
        (matrices, store): (&[&str], StoreId),
        adapt: impl FnOnce(Attend) -> Attend,
    ) -> Result<ValueId> {
        let inputs = matrices.iter().map(|matrix| self.linear(x, matrix)).collect::<Result<Vec<_>>>()?;
        let mut biases: Vec<String> = matrices.iter().map(|matrix| format!("{matrix}.bias")).collect();
        if !biases.iter().any(|bias| self.has(bias)) {
            biases.clear();
        }
        let norms = ["attn_q_norm", "attn_k_norm"].into_iter().take(if heads.is_normed { inputs.len() } else { 0 });
        let op = Attend {
            heads: heads.count,
            head_width: heads.width,
            scale: heads.scale as f32,
            store,
            rotary: heads.rotary,
            biases: biases.iter().map(|bias| self.tensor(bias)).collect::<Result<_>>()?,
            norms: norms.map(|name| self.norm_named(name)).collect::<Result<_>>()?,
            value_norm: None,
            gated: heads.is_gated,
            sinks: None,
            ramp: heads.ramp,
            indexer: None,
            sight: Sight::Earlier,
        };
        let mixed = self.push(Op::Attend(adapt(op)), &inputs);
        self.linear(mixed, "attn_output")
    }
}
