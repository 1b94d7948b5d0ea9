//! Llama 2 and 3, Mistral, Mixtral and SmolLM.

use crate::Result;
use crate::builder::{Builder, Heads, Pairs, Rotation};
use crate::config::Config;
use crate::family::{Family, ModelType};
use crate::graph::ValueId;

const TYPES: &[ModelType] = &[
    ModelType("llama", "LlamaForCausalLM", "llama"),
    ModelType("mistral", "MistralForCausalLM", "llama"),
    ModelType("mixtral", "MixtralForCausalLM", "llama"),
];

pub const FAMILY: Family =
    Family { names: &[("block_sparse_moe.gate", "ffn_gate_inp")], ..Family::new(TYPES, build, configure) };

fn build(g: &mut Builder) -> Result<ValueId> {
    let heads = g.heads(Rotation::of(Pairs::AdjacentOnceConverted))?;
    stack(g, heads)
}

/// Llama's layers, with these heads.
pub fn stack(g: &mut Builder, heads: Heads) -> Result<ValueId> {
    let x = layers(g, heads)?;
    g.logits(x, "output_norm")
}

/// The same, up to the last norm.
pub fn layers(g: &mut Builder, heads: Heads) -> Result<ValueId> {
    let x = g.embed()?;
    g.layers(x, |g, layer, x| {
        let heads = Heads { window: g.window(layer, None)?, ..heads };
        let x = g.residual(x, "attn_norm", |g, x| g.attention(x, &heads))?;
        g.residual(x, "ffn_norm", Builder::mlp_or_experts)
    })
}

fn configure(config: &mut Config) -> Result<()> {
    if config.model_type == "mixtral" {
        config.assume("rms_norm_eps", 1e-5);
        config.assume("rope_theta", 1e6);
        config.experts()?;
    }
    if config.model_type != "llama" {
        config.copy_count("sliding_window", "attention.sliding_window")?;
    }
    config.transformer()?;
    config.rotary(&[])
}
