//! Lists the settings and tensors of each architecture's layers.

use std::io;

use super::{Dealer, Spec, invalid};
use crate::Metadata;

/// The size of queries and keys. Scores spread by its square, so that attention is far from uniform.
const SCORE_GAIN: f32 = 1.2;
const TAPS: usize = 4;

impl Spec {
    fn is_hybrid(&self) -> bool {
        matches!(self.architecture, "qwen35" | "qwen35moe" | "qwen4exp")
    }

    fn has_experts(&self) -> io::Result<bool> {
        let Self { architecture, experts, .. } = *self;
        if architecture != "llama" && (architecture.ends_with("moe") || self.has_streams()) != (experts > 0) {
            return Err(invalid(format!("{architecture} cannot have {experts} experts")));
        }
        Ok(experts > 0)
    }

    /// The settings of experts and of DeltaNet, where the architecture has them.
    pub(super) fn describe_layers(&self, metadata: &mut Metadata) -> io::Result<()> {
        let mut counts = Vec::new();
        if self.has_experts()? {
            counts.extend([("expert_count", self.experts), ("expert_used_count", self.experts_used)]);
            counts.extend((self.architecture != "llama").then_some(("expert_feed_forward_length", self.ffn)));
            counts.extend(self.is_hybrid().then_some(("expert_shared_feed_forward_length", self.ffn)));
        }
        if self.is_hybrid() {
            // A quarter of each head turns, as in the real models.
            let pairs = self.head_width.div_ceil(8);
            let sections = [pairs.div_ceil(3), (pairs + 1) / 3, pairs / 3, 0].map(|size| size as i64);
            metadata.insert(format!("{}.rope.dimension_sections", self.architecture), sections.to_vec());
            counts.extend([
                ("rope.dimension_count", 2 * pairs),
                ("full_attention_interval", self.attention_interval),
                ("ssm.conv_kernel", TAPS),
                ("ssm.group_count", self.key_heads),
                ("ssm.time_step_rank", self.value_heads),
                ("ssm.state_size", self.state_width),
                ("ssm.inner_size", self.value_heads * self.state_width),
            ]);
        }
        for (key, count) in counts {
            metadata.insert(format!("{}.{key}", self.architecture), count as i64);
        }
        Ok(())
    }

    pub(super) fn deal_layer(&self, layer: usize, out: &mut Dealer) -> io::Result<()> {
        let prefix = &format!("blk.{layer}.");
        self.deal_norm(prefix, ["attn_norm", "hc_attn"], true, out)?;
        if self.is_hybrid() && layer < self.layers && !(layer + 1).is_multiple_of(self.attention_interval) {
            self.deal_delta_net(prefix, out)?;
        } else {
            self.deal_attention(prefix, out)?;
        }
        let norm = if self.is_hybrid() { "post_attention_norm" } else { "ffn_norm" };
        self.deal_norm(prefix, [norm, "hc_ffn"], true, out)?;
        if !self.has_experts()? {
            return self.deal_ffn(prefix, "", None, out);
        }
        let reach = (3.0 / self.width as f32).sqrt();
        out.floats(format!("{prefix}ffn_gate_inp.weight"), &[self.width, self.experts], -reach..reach);
        self.deal_ffn(prefix, "_exps", Some(self.experts), out)?;
        if self.is_hybrid() {
            out.floats(format!("{prefix}ffn_gate_inp_shexp.weight"), &[self.width], -reach..reach);
            self.deal_ffn(prefix, "_shexp", None, out)?;
        }
        Ok(())
    }

    fn deal_attention(&self, prefix: &str, out: &mut Dealer) -> io::Result<()> {
        let (queries, keys) = (self.heads * self.head_width, self.kv_heads * self.head_width);
        let query_rows = if self.is_hybrid() { 2 * queries } else { queries };
        for (part, rows, gain) in [("q", query_rows, SCORE_GAIN), ("k", keys, SCORE_GAIN), ("v", keys, 1.0)] {
            let name = format!("{prefix}attn_{part}");
            out.matrix(name.clone(), rows, self.width, gain)?;
            if self.architecture == "qwen2" {
                out.vector(name + ".bias", rows, 0.0);
            } else if (self.architecture.starts_with("qwen3") || self.has_streams()) && part != "v" {
                out.vector(name + "_norm.weight", self.head_width, gain);
            }
        }
        if self.has_streams() {
            self.deal_indexer(prefix, out)?;
        }
        out.matrix(format!("{prefix}attn_output"), self.width, queries, 1.0)
    }

    fn deal_delta_net(&self, prefix: &str, out: &mut Dealer) -> io::Result<()> {
        let (heads, values) = (self.value_heads, self.value_heads * self.state_width);
        let channels = 2 * self.key_heads * self.state_width + values;
        for (part, rows) in [("attn_qkv", channels), ("attn_gate", values), ("ssm_beta", heads), ("ssm_alpha", heads)] {
            out.matrix(format!("{prefix}{part}"), rows, self.width, 1.0)?;
        }
        out.floats(format!("{prefix}ssm_conv1d.weight"), &[TAPS, channels], -0.9..0.9);
        // Heads remember for about ten to a few hundred tokens.
        out.floats(format!("{prefix}ssm_a"), &[heads], -1.0..-0.2);
        out.floats(format!("{prefix}ssm_dt.bias"), &[heads], -5.0..-2.0);
        out.vector(format!("{prefix}ssm_norm.weight"), self.state_width, 1.0);
        out.matrix(format!("{prefix}ssm_out"), self.width, values, 1.0)
    }

    fn deal_ffn(&self, prefix: &str, suffix: &str, experts: Option<usize>, out: &mut Dealer) -> io::Result<()> {
        let Self { width, ffn, .. } = *self;
        for (part, rows, cols) in [("gate", ffn, width), ("up", ffn, width), ("down", width, ffn)] {
            out.matrix(format!("{prefix}ffn_{part}{suffix}"), experts.unwrap_or(1) * rows, cols, 1.0)?;
            if let (Some(count), Some(bank)) = (experts, out.tensors.last_mut()) {
                bank.dimensions = vec![cols, rows, count];
            }
        }
        Ok(())
    }
}
