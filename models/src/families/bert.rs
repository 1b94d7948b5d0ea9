//! BERT and RoBERTa, and Nomic's BERT, which turns its heads and gates its MLP. They embed texts, or rank pairs of them.

use kernels_ir::task::{Pooling, Task};

use crate::builder::{Builder, Mutual, Pairs, Rotation};
use crate::checkpoint::Checkpoint;
use crate::config::Config;
use crate::family::{Family, ModelType};
use crate::graph::{Activation, Placing, Pointwise, ValueId};
use crate::{ModelError, Quant, Result};

const TYPES: &[ModelType] = &[
    ModelType("bert", "BertModel", "bert"),
    ModelType("bert", "BertForMaskedLM", "bert"),
    ModelType("bert", "BertForSequenceClassification", "bert"),
    ModelType("roberta", "RobertaModel", "bert"),
    ModelType("roberta", "RobertaForMaskedLM", "bert"),
    ModelType("roberta", "RobertaForSequenceClassification", "bert"),
    ModelType("xlm-roberta", "XLMRobertaModel", "bert"),
    ModelType("xlm-roberta", "XLMRobertaForMaskedLM", "bert"),
    ModelType("xlm-roberta", "XLMRobertaForSequenceClassification", "bert"),
    ModelType("nomic_bert", "NomicBertModel", "nomic-bert"),
];

const NAMES: &[(&str, &str)] = &[
    ("embeddings.word_embeddings", "token_embd"),
    ("embeddings.position_embeddings", "position_embd"),
    ("embeddings.token_type_embeddings", "token_types"),
    ("embeddings.LayerNorm", "token_embd_norm"),
    ("attention.self.query", "attn_q"),
    ("attention.self.key", "attn_k"),
    ("attention.self.value", "attn_v"),
    ("attention.output.dense", "attn_output"),
    ("attention.output.LayerNorm", "attn_output_norm"),
    ("intermediate.dense", "ffn_up"),
    ("output.dense", "ffn_down"),
    ("output.LayerNorm", "layer_output_norm"),
    ("pooler.dense", "cls"),
    ("classifier", "cls.output"),
    ("classifier.dense", "cls"),
    ("classifier.out_proj", "cls.output"),
    // Nomic's.
    ("emb_ln", "token_embd_norm"),
    ("attn.Wqkv", "attn_qkv"),
    ("attn.out_proj", "attn_output"),
    ("norm1", "attn_output_norm"),
    ("mlp.fc11", "ffn_up"),
    ("mlp.fc12", "ffn_gate"),
    ("mlp.fc2", "ffn_down"),
    ("norm2", "layer_output_norm"),
    ("post_attention_layernorm", "attn_output_norm"),
    ("post_mlp_layernorm", "layer_output_norm"),
];

pub const FAMILY: Family = Family {
    features: &["attention.causal", "attention.layer_norm_epsilon", "hidden_activation", "pooling_type"],
    // These models are small, and eight bits already change the order of their ranks.
    usual_quant: Quant::F16,
    names: NAMES,
    convert,
    ..Family::new(TYPES, build, configure)
};

/// How many rows of its table of positions come before the first token's. Only a folder has any.
const SKIPPED: &str = "skipped_positions";

fn build(g: &mut Builder) -> Result<ValueId> {
    let is_nomic = g.graph.architecture == "nomic-bert";
    g.settings.expect("attention.causal", false)?;
    g.expect_dense()?;
    let count = g.settings.required_count("attention.head_count")?;
    let mut heads = g.plain_heads(count)?;
    g.settings.expect_count("attention.head_count_kv", count)?;
    g.settings.expect_count("attention.key_length", heads.head_width)?;
    g.settings.expect_count("attention.value_length", heads.head_width)?;
    if is_nomic {
        heads = Mutual { rotary: g.rotary(heads.head_width, Rotation::of(Pairs::Halves))?, ..heads };
    }
    let is_exact = g.settings.read("hidden_activation", |name| match name {
        _ if *name == "gelu".into() || is_nomic && (*name == "silu".into() || *name == "swiglu".into()) => Some(true),
        _ => (*name == "gelu_new".into() || *name == "gelu_pytorch_tanh".into()).then_some(false),
    })?;

    let mut x = g.embed()?;
    for (table, by) in [("token_types", Placing::Segment), ("position_embd", Placing::Position)] {
        if g.has(&format!("{table}.weight")) || by == Placing::Position && !is_nomic {
            let row = g.place(table, by)?;
            x = g.add(x, row);
        }
    }
    let x = g.layer_norm(x, "token_embd_norm")?;
    let x = g.layers(x, |g, _, x| {
        let mixed = g.mutual_attention(x, heads, "attn_output")?;
        let x = g.add(x, mixed);
        let x = g.layer_norm(x, "attn_output_norm")?;
        let update = match is_nomic {
            true => g.mlp(x, Activation::Silu)?,
            false => g.gelu_mlp(x, ["ffn_up", "ffn_down"], is_exact.unwrap_or(true))?,
        };
        let x = g.add(x, update);
        g.layer_norm(x, "layer_output_norm")
    })?;
    let stated = g.pooling()?;
    if !g.has("cls.output.weight") {
        // `sentence-transformers` takes the mean where a model states nothing.
        g.graph.task = Task::Embed(stated.unwrap_or(Pooling::Mean));
        return Ok(x);
    }
    if !g.has("cls.weight") {
        let lack = "its converter left out the pooler, without which its scores are wrong, and its safetensors have it";
        return Err(ModelError::UnsupportedShape(lack.into()));
    }
    g.graph.task = Task::Rank { pooling: Pooling::First, template: None };
    let pooled = g.affine(x, "cls")?;
    let pooled = g.map(pooled, Pointwise::SoftCap(1.0));
    g.affine(pooled, "cls.output")
}

fn configure(config: &mut Config) -> Result<()> {
    config.spares.extend(["embeddings.position_ids", "cls.", "lm_head."].map(String::from));
    let ranks = config.json["architectures"][0].as_str().is_some_and(|class| class.ends_with("Classification"));
    if !ranks || config.model_type != "bert" {
        config.spares.push("pooler.".into());
    }
    config.check("position_embedding_type", |kind| kind == "absolute")?;
    config.check("is_decoder", |flag| flag == false)?;
    config.check("quantization_config", |_| false)?;
    config.set("attention.causal", false);
    if config.model_type == "nomic_bert" {
        configure_nomic(config)?;
    }
    let skipped =
        if config.model_type.ends_with("roberta") { 1 + config.json["pad_token_id"].as_i64().unwrap_or(1) } else { 0 };
    config.set(SKIPPED, skipped);
    config.set("context_length", config.size("max_position_embeddings")?.saturating_sub(skipped));
    config.set("block_count", config.size("num_hidden_layers")?);
    config.set("embedding_length", config.size("hidden_size")?);
    config.set("attention.head_count", config.size("num_attention_heads")?);
    config.assume("layer_norm_eps", 1e-12);
    config.copy_number("layer_norm_eps", "attention.layer_norm_epsilon")?;
    config.json["hidden_act"].as_str().map(String::from).inspect(|name| config.set("hidden_activation", name.as_str()));
    Ok(())
}

/// Its own configs have GPT-2's keys, and state a context that it reaches only with a rotation that changes by length.
fn configure_nomic(config: &mut Config) -> Result<()> {
    const TRAINED: i64 = 2048;
    for (key, own) in [
        ("hidden_size", "n_embd"),
        ("num_hidden_layers", "n_layer"),
        ("num_attention_heads", "n_head"),
        ("layer_norm_eps", "layer_norm_epsilon"),
        ("max_position_embeddings", "max_trained_positions"),
    ] {
        config.assume(key, config.json[own].clone());
    }
    config.assume("max_position_embeddings", TRAINED);
    config.check("activation_function", |name| name == "swiglu")?;
    config.check("rotary_emb_fraction", |share| share.as_f64() == Some(1.0))?;
    for key in ["causal", "prenorm", "rotary_emb_interleaved", "use_rms_norm", "parallel_block"] {
        config.check(key, |flag| flag == false)?;
    }
    config.check("rotary_emb_scale_base", |_| false)?;
    config.assume("rotary_emb_base", 1000.0);
    config.assume("rope_theta", config.json["rotary_emb_base"].clone());
    config.set("attention.key_length", config.size("hidden_size")? / config.size("num_attention_heads")?);
    config.rotary(&[])
}

fn convert(checkpoint: &mut Checkpoint) -> Result<()> {
    let skipped = checkpoint.count(SKIPPED).unwrap_or(0);
    checkpoint.drop_keys(&[SKIPPED]);
    if let Some(table) = checkpoint.tensors.get_mut("position_embd.weight").filter(|table| skipped < table.rows) {
        *table = crate::checkpoint::StoredTensor::gathered([(&*table, skipped)].into_iter(), table.rows - skipped);
    }
    Ok(())
}
