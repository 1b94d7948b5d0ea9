//! Gemma 4's assistant: a few narrow layers that guess tokens from the model's state, and attend to the model's cache.

use super::gemma3::{PERIOD, sandwich};
use super::gemma4;
use crate::builder::Builder;
use crate::config::Config;
use crate::family::{Drafting, Family, ModelType};
use crate::graph::{Activation, Graph, Op, Pointwise, StoreId, TensorId};
use crate::{ModelError, Result, views};

const TYPES: &[ModelType] = &[
    ModelType("gemma4_assistant", "Gemma4AssistantForCausalLM", "gemma4-assistant"),
    ModelType("gemma4_unified_assistant", "Gemma4UnifiedAssistantForCausalLM", "gemma4-assistant"),
];

/// Its centroids only narrow down which logits are computed.
pub const FAMILY: Family = Family {
    drafting: Drafting::Assistant(draft),
    features: &["embedding_length_out", "final_logit_softcapping", "hidden_activation", "nextn_predict_layers"],
    spare_tensors: &["masked_embd"],
    tidy: |checkpoint| views::halve(checkpoint, "nextn.pre_projection"),
    names: gemma4::FAMILY.names,
    ..Family::new(TYPES, |_| Err(ModelError::OnlyDrafts), configure)
};

fn draft(g: &mut Builder, model: &Graph) -> Result<Option<TensorId>> {
    let width = g.settings.required_count("embedding_length_out")?;
    if model.architecture != "gemma4" || model.width != width {
        let Graph { architecture, width: found, .. } = model;
        let problem = format!("it is for a gemma4 of width {width}, and this is a {architecture} of width {found}");
        return Err(ModelError::OtherDrafter(problem));
    }
    let heads = gemma4::heads(g)?;
    // Its query stands for the token after the last that the model has stored.
    heads.iter().for_each(|heads| g.graph.rotaries[heads.rotary.0].is_ahead = true);
    let (token, state) = (g.push(Op::Lookup(model.embedding()), &[]), g.state());
    let token = g.scale(token, (width as f64).sqrt());
    let x = g.linear_of_pair([token, state], "nextn.pre_projection")?;
    let x = g.layers(x, |g, layer, x| {
        let kind = usize::from(g.window(layer, Some(PERIOD))?.is_some());
        let lacking = || ModelError::OtherDrafter(format!("the model has no keys for its layer {layer}"));
        let store = latest_store(model, kind).ok_or_else(lacking)?;
        let x = sandwich(g, x, ["attn_norm", "post_attention_norm"], |g, x| {
            g.attention_with(x, &heads[kind], (&["attn_q"], store), |op| op)
        })?;
        let x = sandwich(g, x, ["ffn_norm", "post_ffw_norm"], |g, x| g.mlp(x, Activation::Gelu))?;
        Ok(g.optional("layer_output_scale.weight")?.map_or(x, |scale| g.map(x, Pointwise::ScaleBy(scale))))
    })?;
    g.logits(x, "output_norm")?;
    g.weight("nextn.post_projection").map(Some)
}

/// That of the model's last layer of this kind. Its rotations are in the order of [`gemma4::heads`].
fn latest_store(model: &Graph, kind: usize) -> Option<StoreId> {
    model.entries.decode.nodes.iter().rev().find_map(|node| match &node.op {
        Op::Attend(op) if op.rotary.0 == kind => Some(op.store),
        _ => None,
    })
}

fn configure(config: &mut Config) -> Result<()> {
    config.spares.push("masked_embedding.".into());
    config.assume("backbone_hidden_size", 1536);
    config.set("embedding_length_out", config.size("backbone_hidden_size")?);
    gemma4::configure(config)
}
