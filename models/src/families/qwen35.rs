//! Qwen3.5, dense or with experts: mostly Gated DeltaNet, with gated attention in some layers.

use crate::builder::{Builder, Heads, Pairs, Rotation};
use crate::checkpoint::{Checkpoint, StoredTensor};
use crate::config::Config;
use crate::family::{Drafting, Family, ModelType};
use crate::graph::check::MAX_DIMENSION;
use crate::graph::{Activation, Graph, Mlp, Op, Scan, SharedExpert, Store, TensorId, ValueId};
use crate::{ModelError, Result, Value, views};

const TYPES: &[ModelType] = &[
    ModelType("qwen3_5", "Qwen3_5ForConditionalGeneration", "qwen35"),
    ModelType("qwen3_5_text", "Qwen3_5ForCausalLM", "qwen35"),
    ModelType("qwen3_5_moe", "Qwen3_5MoeForConditionalGeneration", "qwen35moe"),
    ModelType("qwen3_5_moe_text", "Qwen3_5MoeForCausalLM", "qwen35moe"),
];

const NAMES: &[(&str, &str)] = &[
    ("post_attention_layernorm", "post_attention_norm"),
    ("mlp.shared_expert.gate_proj", "ffn_gate_shexp"),
    ("mlp.shared_expert.up_proj", "ffn_up_shexp"),
    ("mlp.shared_expert.down_proj", "ffn_down_shexp"),
    ("mlp.shared_expert_gate", "ffn_gate_inp_shexp"),
    ("linear_attn.in_proj_qkv", "attn_qkv"),
    ("linear_attn.in_proj_z", "attn_gate"),
    ("linear_attn.in_proj_qkvz", "ssm_in"),
    ("linear_attn.in_proj_b", "ssm_beta"),
    ("linear_attn.in_proj_a", "ssm_alpha"),
    ("linear_attn.in_proj_ba", "ssm_ba"),
    ("linear_attn.conv1d", "ssm_conv1d"),
    ("linear_attn.norm", "ssm_norm"),
    ("linear_attn.out_proj", "ssm_out"),
    ("linear_attn.A_log", "ssm_a"),
    ("linear_attn.dt_bias", "ssm_dt.bias"),
    ("mtp.fc", "nextn.eh_proj"),
    ("mtp.pre_fc_norm_embedding", "nextn.enorm"),
    ("mtp.pre_fc_norm_hidden", "nextn.hnorm"),
    ("mtp.norm", "nextn.shared_head_norm"),
];

/// Ollama's files carry a vision tower, and blocks that draft.
pub const FAMILY: Family = Family {
    drafting: Drafting::Block(draft),
    features: &["nextn_predict_layers"],
    spare_tensors: &["v.", "mm.", "mtp."],
    tidy,
    names: NAMES,
    convert,
    ..Family::new(TYPES, |g| build(g, false), configure)
};

/// With `groups_heads`, the columns of each DeltaNet's output have the value heads of each key head together.
pub fn build(g: &mut Builder, groups_heads: bool) -> Result<ValueId> {
    let heads = prepare(g, groups_heads)?;
    let x = g.embed()?;
    let x = g.layers(x, |g, layer, x| {
        let x = match is_recurrent(g, layer)? {
            true => g.residual(x, "attn_norm", |g, x| delta_net(g, x, groups_heads, false))?,
            false => g.residual(x, "attn_norm", |g, x| g.attention(x, &heads))?,
        };
        g.residual(x, "post_attention_norm", mlp)
    })?;
    g.logits(x, "output_norm")
}

/// Reads the settings that all the layers share.
pub fn prepare(g: &mut Builder, groups_heads: bool) -> Result<Heads> {
    let heads = heads(g)?;
    g.graph.yarn_from = Some(g.graph.max_context);
    // A model with few layers may have no DeltaNet.
    for key in ["ssm.conv_kernel", "ssm.group_count", "ssm.inner_size", "ssm.state_size", "ssm.time_step_rank"] {
        g.settings.count(key)?;
    }
    // Ollama states that its value heads are in the order that the graph reads.
    g.settings.expect("ssm.v_head_reordered", !groups_heads)?;
    g.settings.expect_off(&["nextn_predict_layers", "attention.sliding_window"])?;
    Ok(heads)
}

pub fn heads(g: &mut Builder) -> Result<Heads> {
    Ok(Heads { is_normed: true, is_gated: true, ..g.heads(Rotation::of(Pairs::Halves))? })
}

/// The model's output matrix, if a block of this shape can draft for it.
pub fn output_to_draft_for(g: &Builder, model: &Graph) -> Result<TensorId> {
    let shape = |graph: &Graph| format!("{} of width {}", graph.architecture, graph.width);
    let Some((output, _)) = model.entries.decode.output().filter(|_| shape(&g.graph) == shape(model)) else {
        return Err(ModelError::OtherDrafter(format!(
            "it is for a {}, and this is a {}",
            shape(&g.graph),
            shape(model)
        )));
    };
    Ok(output)
}

/// One more layer of attention. It uses the model's embeddings and output, unless it has its own.
fn draft(g: &mut Builder, model: &Graph) -> Result<Option<TensorId>> {
    let (output, heads) = (output_to_draft_for(g, model)?, heads(g)?);
    g.last_block(|g| {
        let table = g.optional("nextn.embed_tokens.weight")?.unwrap_or(model.embedding());
        let (token, state) = (g.push(Op::Lookup(table), &[]), g.state());
        let pair = [g.norm(token, "nextn.enorm")?, g.norm(state, "nextn.hnorm")?];
        let x = g.linear_of_pair(pair, "nextn.eh_proj")?;
        let x = g.residual(x, "attn_norm", |g, x| g.attention(x, &heads))?;
        let x = g.residual(x, "post_attention_norm", mlp)?;
        let x = g.norm(x, "nextn.shared_head_norm")?;
        let output = g.optional("nextn.shared_head_head.weight")?.unwrap_or(output);
        g.push(Op::Linear(output), &[x]);
        Ok(())
    })?;
    Ok(None)
}

pub fn is_recurrent(g: &mut Builder, layer: usize) -> Result<bool> {
    let interval = g.settings.count("full_attention_interval")?.unwrap_or(4);
    let listed = g.settings.read("attention.recurrent_layers", |value| match value {
        Value::Integers(flags) => flags.get(layer).map(|&flag| flag != 0),
        _ => None,
    })?;
    // Ollama lists key heads by layer, with none for a layer of DeltaNet.
    let by_heads = g.settings.read("attention.head_count_kv", Some)?.and_then(|heads| match heads {
        Value::Integers(heads) if heads.contains(&0) => heads.get(layer).map(|&count| count == 0),
        _ => None,
    });
    Ok(listed.or(by_heads).unwrap_or(!(layer + 1).is_multiple_of(interval)))
}

pub fn delta_net(g: &mut Builder, x: ValueId, groups_heads: bool, has_sigmoid_gate: bool) -> Result<ValueId> {
    // GGUF borrows Mamba's keys for these sizes.
    let value_heads = g.settings.required_count("ssm.time_step_rank")?;
    let values = g.settings.required_count("ssm.inner_size")?;
    if !values.is_multiple_of(value_heads) {
        return Err(ModelError::Inconsistent(format!("{value_heads} value heads cannot share {values} channels")));
    }
    let inputs = ["attn_qkv", "attn_gate", "ssm_beta", "ssm_alpha"].map(|matrix| g.linear(x, matrix));
    let inputs = inputs.into_iter().collect::<Result<Vec<_>>>()?;
    let output = g.weight("ssm_out")?;
    let scan = Scan {
        key_heads: g.settings.required_count("ssm.group_count")?,
        value_heads,
        key_width: g.settings.required_count("ssm.state_size")?,
        value_width: values / value_heads,
        store: g.store(Store::Slot),
        convolution: g.weight("ssm_conv1d")?,
        decay: g.tensor("ssm_a")?,
        step_bias: g.tensor("ssm_dt.bias")?,
        norm: g.norm_named("ssm_norm")?,
        groups_heads: groups_heads || g.checkpoint.groups_folded_heads && g.graph.tensor(output).folded,
        has_sigmoid_gate,
    };
    let scanned = g.push(Op::Scan(scan), &inputs);
    Ok(g.push(Op::Linear(output), &[scanned]))
}

pub fn mlp(g: &mut Builder, x: ValueId) -> Result<ValueId> {
    if g.graph.architecture == "qwen35" {
        g.expect_dense()?;
        return g.mlp(x, Activation::Silu);
    }
    let shared = SharedExpert { ffn: g.ffn("_shexp.weight")?, gate: Some(g.weight("ffn_gate_inp_shexp")?) };
    let route = g.softmax_route()?;
    let bank = Mlp { shared: Some(shared), ..g.bank()? };
    g.experts(x, x, route, bank)
}

pub fn tidy(checkpoint: &mut Checkpoint) -> Result<()> {
    // Ollama's names for the pairs of each axis.
    let (metadata, sections) = (&mut checkpoint.metadata, "rope.dimension_sections");
    let stated =
        [sections, "rope.mrope_section", "mrope_sections"].map(|key| metadata.integers(&metadata.own_key(key)));
    stated.into_iter().flatten().next().map(|pairs| metadata.insert(metadata.own_key(sections), pairs));
    checkpoint.drop_keys(&["vision.", "vision_", "image_token_id", "mrope_sections", "rope.mrope_"]);
    views::halve(checkpoint, "nextn.eh_proj")?;
    checkpoint.each_layer(|layer| {
        if let Some(bias) = layer.take("ssm_dt") {
            layer.add("ssm_dt.bias", bias)?;
        }
        // Each query comes with its gate.
        layer.cols("attn_output.weight").map_or(Ok(()), |channels| layer.split_qkv(2 * channels))
    })
}

pub fn configure(config: &mut Config) -> Result<()> {
    config.spares.extend(["visual.", "mtp."].map(String::from));
    config.assume("head_dim", 256);
    config.assume("partial_rotary_factor", 0.25);
    if config.model_type.contains("moe") {
        config.experts()?;
    }
    config.check("attn_output_gate", |flag| flag == true)?;
    config.check("output_gate_type", |name| name == "silu" || name == "swish")?;
    let value_heads = config.size("linear_num_value_heads")?;
    config.set("ssm.group_count", config.size("linear_num_key_heads")?);
    config.set("ssm.state_size", config.size("linear_key_head_dim")?);
    config.set("ssm.time_step_rank", value_heads);
    config.set("ssm.inner_size", value_heads * config.size("linear_value_head_dim")?);
    config.copy_count("full_attention_interval", "full_attention_interval")?;
    if let Some(recurrent) = config.layers_of_type("linear_attention")? {
        config.set("attention.recurrent_layers", recurrent);
    }
    config.transformer()?;
    // The pairs are shared among the axes of an image, which changes nothing for text.
    let sections = serde_json::from_value::<Vec<i64>>(config.rope_section()?["mrope_section"].take());
    config.set("rope.dimension_sections", sections.unwrap_or(vec![11, 11, 10]));
    config.rotary(&["mrope_section", "mrope_interleaved"])
}

fn convert(checkpoint: &mut Checkpoint) -> Result<()> {
    convert_vectors(checkpoint)?;
    let net = Net::of(checkpoint)?;
    net.deal_heads(checkpoint)?;
    checkpoint.each_layer(|layer| {
        layer.change("ssm_out.weight", |output| match output.cols == net.values {
            true => output.with_column_order(net.order().collect()),
            false => output,
        });
        Ok(())
    })
}

pub fn convert_vectors(checkpoint: &mut Checkpoint) -> Result<()> {
    // Every norm but DeltaNet's is stored less one.
    checkpoint.change_vectors(|name| name.ends_with("norm.weight") && !name.ends_with("ssm_norm.weight"), |x| x + 1.0);
    checkpoint.change_vectors(|name| name.ends_with(".ssm_a"), |log| -log.exp());
    Ok(())
}

/// The sizes of a DeltaNet, as its tensors need them.
#[derive(Clone, Copy)]
pub struct Net {
    pub key_heads: usize,
    pub value_heads: usize,
    /// The channels of all queries, or of all keys.
    pub keys: usize,
    pub values: usize,
}

impl Net {
    pub fn of(checkpoint: &Checkpoint) -> Result<Self> {
        let size = |key| checkpoint.count(&format!("ssm.{key}")).unwrap_or(1).min(2 * MAX_DIMENSION);
        let [key_heads, value_heads, values] = ["group_count", "time_step_rank", "inner_size"].map(size);
        let keys = key_heads * size("state_size");
        if !value_heads.is_multiple_of(key_heads)
            || !values.is_multiple_of(value_heads)
            || keys + values > MAX_DIMENSION
        {
            return Err(ModelError::Inconsistent(format!(
                "it has {value_heads} value heads for {key_heads} key heads"
            )));
        }
        Ok(Self { key_heads, value_heads, keys, values })
    }

    fn order(self) -> impl Iterator<Item = usize> + Clone {
        let Self { key_heads, value_heads, .. } = self;
        (0..value_heads).map(move |head| head % key_heads * (value_heads / key_heads) + head / key_heads)
    }

    /// `transformers` keeps together the value heads that share a key head. The graph's inputs deal them out in turn.
    ///
    /// A misshapen tensor stays as it is, and the graph's checks then name it.
    pub fn deal_heads(self, checkpoint: &mut Checkpoint) -> Result<()> {
        let width = self.values / self.value_heads;
        let dealt = |tensor: StoredTensor, first: usize, width: usize| {
            let moved = self.order().flat_map(|head| first + head * width..first + (head + 1) * width);
            if tensor.rows == first + self.value_heads * width {
                tensor.with_rows((0..first).chain(moved))
            } else {
                tensor
            }
        };
        checkpoint.each_layer(|layer| {
            for name in ["attn_qkv.weight", "ssm_conv1d.weight"] {
                layer.change(name, |tensor| dealt(tensor, 2 * self.keys, width));
            }
            for (name, width) in [("attn_gate.weight", width), ("ssm_beta.weight", 1), ("ssm_alpha.weight", 1)] {
                layer.change(name, |tensor| dealt(tensor, 0, width));
            }
            for name in ["ssm_dt.bias", "ssm_a"] {
                layer.change(name, |vector| match vector.cols == self.value_heads && vector.has_floats() {
                    true => vector.with_column_order(self.order().collect()),
                    false => vector,
                });
            }
            Ok(())
        })
    }
}
