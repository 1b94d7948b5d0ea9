//! Gemma 4: wide heads in its global layers, and by size, embeddings for each layer, a shared cache or experts.

use super::gemma3::{self, PERIOD, capped_logits, sandwich};
use crate::builder::{Builder, Heads, Pairs, Rotation};
use crate::config::Config;
use crate::family::{Drafting, Family, ModelType};
use crate::graph::check::MAX_HEAD_WIDTH;
use crate::graph::{Activation, Attend, Mlp, Norm, Op, Pointwise, Route, StoreId, ValueId};
use crate::{ModelError, Result};

const TYPES: &[ModelType] = &[
    ModelType("gemma4", "Gemma4ForConditionalGeneration", "gemma4"),
    ModelType("gemma4_text", "Gemma4ForCausalLM", "gemma4"),
    ModelType("gemma4_unified", "Gemma4UnifiedForConditionalGeneration", "gemma4"),
    ModelType("gemma4_unified_text", "Gemma4UnifiedForCausalLM", "gemma4"),
];

const NAMES: &[(&str, &str)] = &[
    ("post_attention_layernorm", "post_attention_norm"),
    ("pre_feedforward_layernorm", "ffn_norm"),
    ("pre_feedforward_layernorm_2", "pre_ffw_norm_2"),
    ("post_feedforward_layernorm", "post_ffw_norm"),
    ("post_feedforward_layernorm_1", "post_ffw_norm_1"),
    ("post_feedforward_layernorm_2", "post_ffw_norm_2"),
    ("layer_scalar", "layer_output_scale.weight"),
    ("router.proj", "ffn_gate_inp"),
    ("router.scale", "ffn_gate_inp.scale"),
    ("router.per_expert_scale", "ffn_down_exps.scale"),
    ("experts.gate_up_proj", "ffn_gate_up_exps.weight"),
    ("experts.down_proj", "ffn_down_exps.weight"),
    ("embed_tokens_per_layer", "per_layer_token_embd"),
    ("per_layer_model_projection", "per_layer_model_proj"),
    ("per_layer_projection_norm", "per_layer_proj_norm"),
    ("per_layer_input_gate", "inp_gate"),
    ("per_layer_projection", "proj"),
    ("post_per_layer_input_norm", "post_norm"),
    ("pre_projection", "nextn.pre_projection"),
    ("post_projection", "nextn.post_projection"),
];

pub const FAMILY: Family = Family {
    drafting: Drafting::Assisted,
    features: gemma3::FAMILY.features,
    // Ollama's files carry encoders of images and of sound.
    spare_tensors: &["v.", "a.", "mm."],
    tidy: |checkpoint| {
        checkpoint.drop_keys(&["vision.", "audio."]);
        Ok(())
    },
    names: NAMES,
    ..Family::new(TYPES, build, configure)
};

/// Those of the layers without a window, and of those with one.
pub fn heads(g: &mut Builder) -> Result<[Heads; 2]> {
    let rotation = Rotation { is_global: true, ..Rotation::of(Pairs::Halves) };
    let global = Heads { is_normed: true, scale: 1.0, ..g.heads(rotation)? };
    g.settings.expect("attention.scale", 1.0)?;
    let width = g.settings.count("attention.key_length_swa")?.unwrap_or(global.width).min(2 * MAX_HEAD_WIDTH);
    g.settings.expect_count("attention.value_length_swa", width)?;
    Ok([global, Heads { width, rotary: g.local_rotary(width)?, ..global }])
}

fn build(g: &mut Builder) -> Result<ValueId> {
    let [global, local] = heads(g)?;
    let first_sharing = g.layer_count.saturating_sub(g.settings.count("attention.shared_kv_layers")?.unwrap_or(0));
    let own_width = g.settings.count("embedding_length_per_layer_input")?;

    let x = gemma3::embed(g)?;
    let own_inputs = own_width.map(|width| layer_inputs(g, x, width)).transpose()?;
    // The latest store without a window, and the latest with one.
    let mut stores: [Option<StoreId>; 2] = [None; 2];
    let x = g.layers(x, |g, layer, x| {
        let heads = g.window(layer, Some(PERIOD))?.map_or(global, |tokens| Heads { window: Some(tokens), ..local });
        let latest = &mut stores[usize::from(heads.window.is_some())];
        let matrices: &[&str] = if layer >= first_sharing {
            ["attn_k.weight", "attn_v.weight", "attn_k_norm.weight"].into_iter().for_each(|name| g.pass_over(name));
            &["attn_q"]
        } else {
            *latest = Some(g.cache(&heads)?);
            if g.has("attn_v.weight") { &["attn_q", "attn_k", "attn_v"] } else { &["attn_q", "attn_k"] }
        };
        let store = latest.ok_or_else(|| ModelError::Inconsistent(format!("layer {layer} has no keys to share")))?;
        let value_norm = Some(g.epsilon);
        let x = sandwich(g, x, ["attn_norm", "post_attention_norm"], |g, x| {
            g.attention_with(x, &heads, (matrices, store), |op| Attend { value_norm, ..op })
        })?;
        let mut x = feed_forward(g, x)?;
        if let Some((all, width)) = own_inputs.zip(own_width) {
            let gate = g.linear(x, "inp_gate")?;
            let own = g.map(all, Pointwise::Slice { start: layer * width, width });
            let gated = g.push(Op::Map(Pointwise::Gate(Activation::Gelu)), &[gate, own]);
            let update = g.linear(gated, "proj").and_then(|update| g.norm(update, "post_norm"))?;
            x = g.add(x, update);
        }
        Ok(g.optional("layer_output_scale.weight")?.map_or(x, |scale| g.map(x, Pointwise::ScaleBy(scale))))
    })?;
    capped_logits(g, x)
}

/// Every layer's own embedding, side by side.
fn layer_inputs(g: &mut Builder, x: ValueId, width: usize) -> Result<ValueId> {
    let looked_up = g.look_up("per_layer_token_embd")?;
    let projected = g.linear(x, "per_layer_model_proj")?;
    let projected = g.scale(projected, (g.graph.width as f64).sqrt().recip());
    let projected = g.norm(projected, "per_layer_proj_norm")?;
    let looked_up = g.scale(looked_up, (width as f64).sqrt());
    let sum = g.add(projected, looked_up);
    Ok(g.scale(sum, std::f64::consts::FRAC_1_SQRT_2))
}

fn feed_forward(g: &mut Builder, x: ValueId) -> Result<ValueId> {
    sandwich(g, x, ["ffn_norm", "post_ffw_norm"], |g, normed| {
        let dense = g.mlp(normed, Activation::Gelu)?;
        if !g.has_experts()? {
            return Ok(dense);
        }
        let dense = g.norm(dense, "post_ffw_norm_1")?;
        let router_norm = Norm { weight: g.tensor("ffn_gate_inp.scale")?, epsilon: g.epsilon };
        let routed = g.push(Op::Norm(router_norm), &[x]);
        let routed = g.scale(routed, (g.graph.width as f64).sqrt().recip());
        let normed = g.norm(x, "pre_ffw_norm_2")?;
        let route = Route { scales: g.optional("ffn_down_exps.scale")?, ..g.softmax_route()? };
        let bank = Mlp { activation: Activation::Gelu, ..g.bank()? };
        let mixed = g.experts(normed, routed, route, bank).and_then(|mixed| g.norm(mixed, "post_ffw_norm_2"))?;
        Ok(g.add(dense, mixed))
    })
}

pub fn configure(config: &mut Config) -> Result<()> {
    config.assume("sliding_window", 512);
    config.assume("hidden_size_per_layer_input", if config.model_type.contains("unified") { 0 } else { 256 });
    config.check("use_bidirectional_attention", |kind| kind == "vision")?;
    gemma3::configure_common(config)?;
    config.copy_count("num_kv_shared_layers", "attention.shared_kv_layers")?;
    config.copy_count("hidden_size_per_layer_input", "embedding_length_per_layer_input")?;
    if config.json["enable_moe_block"] == true {
        config.set("expert_count", config.size("num_experts")?);
        config.set("expert_used_count", config.size("top_k_experts")?);
    }

    // Newer configs state the global layers' heads layer by layer.
    let by_layer = config.json["per_layer_config"].as_object().and_then(|layers| layers.values().next()).cloned();
    let by_layer = by_layer.unwrap_or_default();
    config
        .check("per_layer_config", |all| all.as_object().is_some_and(|all| all.values().all(|one| *one == by_layer)))?;
    let heads = config.count("num_global_key_value_heads")?.filter(|_| config.json["attention_k_eq_v"] == true);
    let local_heads = config.size("num_key_value_heads")?;
    let heads = by_layer["num_key_value_heads"].as_i64().or(heads).unwrap_or(local_heads);
    let width = by_layer["head_dim"].as_i64().or(config.count("global_head_dim")?).unwrap_or(512);
    let windows = config.metadata.integers("gemma4.attention.sliding_window_pattern").unwrap_or_default();
    let all_heads: Vec<i64> = windows.iter().map(|&is_local| if is_local == 1 { local_heads } else { heads }).collect();
    config.set("attention.head_count_kv", all_heads);
    config.set("attention.key_length_swa", config.size("head_dim")?);
    config.set("attention.key_length", width);
    config.set("attention.value_length", width);

    let rotations = config.json["rope_parameters"].clone();
    config.local_rotary(&rotations["sliding_attention"])?;
    config.rotary_of(&rotations["full_attention"], &[])
}
