//! Qwen2 and Qwen2.5, whose queries, keys and values have biases, and Qwen3, which normalises its heads.
//!
//! A dense Qwen3 may also embed or rank.

use kernels_ir::task::{Pooling, Task};

use super::llama;
use crate::builder::{Builder, Heads, Pairs, Rotation};
use crate::checkpoint::Checkpoint;
use crate::config::Config;
use crate::family::{Family, ModelType};
use crate::graph::ValueId;
use crate::{ModelError, Result};

const TYPES: &[ModelType] = &[
    ModelType("qwen2", "Qwen2ForCausalLM", "qwen2"),
    ModelType("qwen3", "Qwen3ForCausalLM", "qwen3"),
    ModelType("qwen3", "Qwen3Model", "qwen3"),
    ModelType("qwen3", "Qwen3ForSequenceClassification", "qwen3"),
    ModelType("qwen3_moe", "Qwen3MoeForCausalLM", "qwen3moe"),
];

/// Qwen2.5 and the first Qwen3 models were trained on this many tokens, though their configs may state one of the next.
const TRAINED_CONTEXT: usize = 32_768;
const STATED_CONTEXTS: [usize; 2] = [40_960, 131_072];

pub const FAMILY: Family =
    Family { features: &["pooling_type"], names: &[("score", SCORE)], finish, ..Family::new(TYPES, build, configure) };

/// A reranker's product: with one row, or with those of "yes" and of "no".
const SCORE: &str = "cls.output";
/// What Qwen3-Reranker was trained to read, with the instruction that its makers give for searching.
const RERANKING: &str = "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the \
    Instruct provided. Note that the answer can only be \"yes\" or \"no\".<|im_end|>\n<|im_start|>user\n<Instruct>: Given a web \
    search query, retrieve relevant passages that answer the query\n<Query>: {query}\n<Document>: {document}<|im_end|>\n\
    <|im_start|>assistant\n<think>\n\n</think>\n\n";

fn build(g: &mut Builder) -> Result<ValueId> {
    let heads = Heads { is_normed: g.graph.architecture != "qwen2", ..g.heads(Rotation::of(Pairs::Halves))? };
    if g.graph.architecture == "qwen3moe" {
        g.settings.required_count("expert_count")?;
    } else {
        g.expect_dense()?;
    }
    // Only some layers have the window. Where the file does not say which, a sequence must stay within it.
    if g.settings.read("attention.sliding_window_pattern", Some)?.is_none() {
        let window = g.settings.count("attention.sliding_window")?;
        let trained =
            if STATED_CONTEXTS.contains(&g.graph.max_context) { TRAINED_CONTEXT } else { g.graph.max_context };
        g.graph.yarn_from = window.is_none().then_some(trained);
        g.graph.max_context = g.graph.max_context.min(window.unwrap_or(usize::MAX));
    }
    if g.graph.architecture != "qwen3" {
        return g.settings.expect_off(&["pooling_type"]).and_then(|()| llama::stack(g, heads));
    }
    let (pooling, ranks) = (g.pooling()?, g.has(&format!("{SCORE}.weight")));
    if pooling.is_none() && !ranks {
        return g.settings.expect_off(&["pooling_type"]).and_then(|()| llama::stack(g, heads));
    }
    g.pass_over("output.weight");
    g.graph.yarn_from = None;
    let x = llama::layers(g, heads).and_then(|x| g.norm(x, "output_norm"))?;
    if let Some(pooling) = pooling.filter(|_| !ranks) {
        g.graph.task = Task::Embed(pooling);
        return Ok(x);
    }
    let template = g.checkpoint.metadata.string("tokenizer.chat_template.rerank").unwrap_or(RERANKING);
    g.graph.task = Task::Rank { pooling: Pooling::Last, template: Some(template.into()) };
    g.linear(x, SCORE)
}

/// Qwen3-Reranker's folder is a chat model's in all but its name. Its score compares two rows of the output matrix.
fn finish(checkpoint: &mut Checkpoint) -> Result<()> {
    let Checkpoint { metadata, tensors, .. } = checkpoint;
    let is_named = metadata.string("general.name").is_some_and(|name| name.to_lowercase().contains("qwen3-reranker"));
    let (score, is_stated) = (format!("{SCORE}.weight"), metadata.integer("qwen3.pooling_type") == Some(4));
    let output = tensors.get("output.weight").or(tensors.get("token_embd.weight"));
    let Some(output) = output.filter(|_| (is_named || is_stated) && !tensors.contains_key(&score)) else {
        return Ok(());
    };
    let tokens = metadata.strings("tokenizer.ggml.tokens").unwrap_or_default();
    let rows = ["yes", "no"].map(|word| tokens.iter().take(output.rows).position(|token| token == word));
    let [Some(yes), Some(no)] = rows else {
        return Err(ModelError::Inconsistent("it is a reranker without tokens for \"yes\" and \"no\"".into()));
    };
    tensors.insert(score, output.with_rows([yes, no].into_iter()));
    Ok(())
}

fn configure(config: &mut Config) -> Result<()> {
    if config.model_type == "qwen3" {
        config.assume("head_dim", 128);
    }
    let has_experts = config.model_type == "qwen3_moe";
    if has_experts {
        experts(config)?;
    }
    // These configs state a window even when no layer uses it.
    if config.json["use_sliding_window"] == true {
        let first = if has_experts { 0 } else { config.json["max_window_layers"].as_i64().unwrap_or(28) };
        config.windows(|layer| layer >= first)?;
    }
    config.transformer()?;
    config.rotary(&[])
}

/// Refuses dense layers among the experts.
pub fn experts(config: &mut Config) -> Result<()> {
    config.experts()?;
    config.check("decoder_sparse_step", |step| step == 1)?;
    config.check("mlp_only_layers", |layers| layers.as_array().is_some_and(Vec::is_empty))?;
    config.copy_flag("norm_topk_prob", "expert_weights_norm")
}
