//! Builds the parts that encoders share: products with biases, LayerNorm, and attention that sees both ways.

use kernels_ir::task::Pooling;

use super::Builder;
use crate::graph::{Attend, Norm, Op, Place, Placing, Pointwise, Rotary, RotaryId, Sight, Store, TensorId, ValueId};
use crate::{ModelError, Result, Value};

/// A bound past this one stands for none.
const UNBOUNDED: f32 = 1e30;

/// The heads of an encoder's attention.
#[derive(Clone, Copy)]
pub struct Mutual {
    pub head_width: usize,
    pub scale: f64,
    pub rotary: RotaryId,
    /// Whether queries, keys and values are normalised head by head.
    pub is_normed: bool,
}

impl Builder<'_> {
    /// That of a model which embeds. A reranker's follows from its kind.
    pub fn pooling(&mut self) -> Result<Option<Pooling>> {
        self.settings.accept_if("classifier.output_labels", |_| true)?;
        let stated = self.settings.read("pooling_type", |number| match number {
            Value::Integer(0 | 4) => Some(None),
            Value::Integer(number @ 1..=3) => {
                Some(Some([Pooling::Mean, Pooling::First, Pooling::Last][*number as usize - 1]))
            }
            _ => None,
        });
        Ok(stated?.flatten())
    }

    pub fn place(&mut self, table: &str, by: Placing) -> Result<ValueId> {
        let table = self.weight(table)?;
        Ok(self.push(Op::Place(Place { table, by }), &[]))
    }

    /// Adds a module's bias, if the file has one.
    pub fn biased(&mut self, x: ValueId, module: &str) -> Result<ValueId> {
        Ok(self.optional(&format!("{module}.bias"))?.map_or(x, |bias| self.map(x, Pointwise::Shift(bias))))
    }

    /// A product with all that the file has for it: a bias, and bounds for its input and its result.
    pub fn affine(&mut self, x: ValueId, module: &str) -> Result<ValueId> {
        let y = self.bounded_product(x, module)?;
        self.biased(y, module)
    }

    fn bounded_product(&mut self, x: ValueId, module: &str) -> Result<ValueId> {
        let x = self.bounded(x, &format!("{module}.input"))?;
        let y = self.linear(x, module)?;
        self.bounded(y, &format!("{module}.output"))
    }

    fn bounded(&mut self, x: ValueId, side: &str) -> Result<ValueId> {
        let bound = |(end, usual): (&str, f32)| {
            let name = format!("{side}_{end}");
            self.pass_over(&name);
            let stored = self.checkpoint.tensors.get(&self.full_name(&name));
            let number = stored.filter(|tensor| (tensor.rows, tensor.cols) == (1, 1)).map(|one| one.read_floats()[0]);
            number.unwrap_or(if stored.is_some() { f32::NAN } else { usual }).clamp(-UNBOUNDED, UNBOUNDED)
        };
        let bounds = [("min", -UNBOUNDED), ("max", UNBOUNDED)].map(bound);
        Ok(if bounds == [-UNBOUNDED, UNBOUNDED] { x } else { self.map(x, Pointwise::Clamp(bounds)) })
    }

    pub fn layer_norm(&mut self, x: ValueId, module: &str) -> Result<ValueId> {
        let centred = self.map(x, Pointwise::Centre);
        let normed = self.norm(centred, module)?;
        self.biased(normed, module)
    }

    /// `down(gelu(up(x)))`.
    pub fn gelu_mlp(&mut self, x: ValueId, [up, down]: [&str; 2], is_exact: bool) -> Result<ValueId> {
        let hidden = self.affine(x, up)?;
        let hidden = self.map(hidden, Pointwise::Gelu { is_exact });
        self.affine(hidden, down)
    }

    /// Each pair turns by this axis of its row, with the frequencies of a head that had only that axis's pairs.
    pub fn rotary_by_axes(&mut self, base: f64, axes: &[u8], pairs_each: usize) -> RotaryId {
        let own = (0..pairs_each).map(|pair| base.powf(-(pair as f64) / pairs_each as f64) as f32);
        self.graph.rotaries.push(Rotary {
            frequencies: axes.iter().flat_map(|_| own.clone()).collect(),
            magnitude: 1.0,
            adjacent_pairs: false,
            is_ahead: false,
            axes: axes.iter().flat_map(|&axis| std::iter::repeat_n(axis, pairs_each)).collect(),
        });
        RotaryId(self.graph.rotaries.len() - 1)
    }

    /// So many heads across the whole width, which do not turn.
    pub fn plain_heads(&mut self, count: usize) -> Result<Mutual> {
        let width = self.graph.width;
        if !width.is_multiple_of(count) {
            return Err(ModelError::Inconsistent(format!("{count} heads cannot share {width} channels")));
        }
        let (head_width, rotary) = (width / count, self.rotary_by_axes(1.0, &[], 0));
        Ok(Mutual { head_width, scale: (head_width as f64).sqrt().recip(), rotary, is_normed: false })
    }

    /// Attention in which each row sees all of its text or its image.
    pub fn mutual_attention(&mut self, x: ValueId, heads: Mutual, output: &str) -> Result<ValueId> {
        const MODULES: [&str; 3] = ["attn_q", "attn_k", "attn_v"];
        let inputs = MODULES.iter().map(|module| self.bounded_product(x, module)).collect::<Result<Vec<_>>>()?;
        let mut count = |module| self.weight(module).map(|id| self.graph.tensor(id).rows / heads.head_width.max(1));
        let (queries, keys) = (count("attn_q")?, count("attn_k")?);
        let biased = MODULES.iter().take(if self.has("attn_q.bias") { 3 } else { 0 });
        let biases: Vec<TensorId> =
            biased.map(|module| self.tensor(&format!("{module}.bias"))).collect::<Result<_>>()?;
        let normed = ["attn_q_norm", "attn_k_norm"].into_iter().filter(|_| heads.is_normed);
        let norms: Vec<Norm> = normed.map(|name| self.norm_named(name)).collect::<Result<_>>()?;
        let op = Attend {
            heads: queries,
            head_width: heads.head_width,
            scale: heads.scale as f32,
            store: self.store(Store::Paged { heads: keys }),
            rotary: heads.rotary,
            biases,
            norms,
            value_norm: heads.is_normed.then_some(self.epsilon),
            gated: false,
            sinks: None,
            ramp: None,
            indexer: None,
            sight: Sight::Whole,
        };
        let mixed = self.push(Op::Attend(op), &inputs);
        self.affine(mixed, output)
    }

    /// The layers and the last norm of a vision transformer.
    pub fn vision_layers(&mut self, x: ValueId, heads: Mutual) -> Result<ValueId> {
        let x = self.layers(x, |g, _, x| {
            let update = g.layer_norm(x, "ln1").and_then(|x| g.mutual_attention(x, heads, "attn_out"))?;
            let x = g.add(x, update);
            let update = g.layer_norm(x, "ln2").and_then(|x| g.gelu_mlp(x, ["ffn_up", "ffn_down"], false))?;
            Ok(g.add(x, update))
        })?;
        self.layer_norm(x, "post_ln")
    }

    /// The mean of each run of so many rows, which are of this width.
    pub fn pooled(&mut self, x: ValueId, group: usize, width: usize) -> ValueId {
        let all = self.push(Op::Merge(group), &[x]);
        let rows = Vec::from_iter((0..group).map(|row| self.map(all, Pointwise::Slice { start: row * width, width })));
        let sum = rows.into_iter().reduce(|sum, row| self.add(sum, row)).unwrap_or(all);
        self.scale(sum, (group as f64).recip())
    }
}
