//! Qwen3.8-Flash-Next: Qwen3.5's layers on several residual streams, with tables of n-grams and sparse attention.

use kernels_ir::grams::Hashing;
use kernels_ir::layout::SPAN;

use super::qwen35;
use crate::builder::{Builder, Heads};
use crate::checkpoint::Checkpoint;
use crate::config::Config;
use crate::family::{Drafting, Family, ModelType};
use crate::graph::{Attend, Blend, Grams, Graph, Indexer, Op, Pointwise, Recall, Store, TensorId, ValueId};
use crate::{ModelError, Result, Value};

const TYPES: &[ModelType] = &[
    ModelType("qwen4_exp", "Qwen4ExpForConditionalGeneration", "qwen4exp"),
    ModelType("qwen4_exp_text", "Qwen4ExpForCausalLM", "qwen4exp"),
];

pub const FAMILY: Family = Family {
    drafting: Drafting::Block(draft),
    features: &["nextn_predict_layers", "embedding_length_out"],
    tidy,
    ..Family::new(TYPES, build, configure)
};

fn build(g: &mut Builder) -> Result<ValueId> {
    let (heads, streams) = (qwen35::prepare(g, false)?, streams(g)?);
    g.settings.expect_count("embedding_length_out", streams * g.graph.width)?;
    for key in ["hyper_connection.low_rank", "ple.conv_kernel", "embedding_length_per_layer_input"] {
        g.settings.count(key)?;
    }
    // A model with few layers may have no attention.
    for key in ["attention.indexer.head_count", "attention.indexer.key_length", "attention.indexer.top_k"] {
        g.settings.count(key)?;
    }
    for key in ["attention.compress_ratios", "ple.image_token_id"] {
        g.settings.accept_if(key, |_| true)?;
    }
    let recalling = integers(g, "ple.layers")?.unwrap_or_default();
    let x = g.embed()?;
    let x = g.map(x, Pointwise::Repeat(streams));
    let x = g.layers(x, |g, layer, x| {
        let x = if recalling.contains(&(layer as i64)) { recall(g, x, streams)? } else { x };
        let x = match qwen35::is_recurrent(g, layer)? {
            true => branch(g, x, "hc_attn", |g, x| qwen35::delta_net(g, x, false, true))?,
            false => branch(g, x, "hc_attn", |g, x| attention(g, x, &heads, layer))?,
        };
        branch(g, x, "hc_ffn", qwen35::mlp)
    })?;
    let x = blend(g, x, "output_hc", false)?;
    g.linear(x, if g.has("output.weight") { "output" } else { "token_embd" })
}

fn streams(g: &mut Builder) -> Result<usize> {
    Ok(g.settings.required_count("hyper_connection.count")?.min(2 * SPAN))
}

fn integers(g: &mut Builder, key: &'static str) -> Result<Option<Vec<i64>>> {
    g.settings.read(key, |value| if let Value::Integers(list) = value { Some(list.clone()) } else { None })
}

fn blend(g: &mut Builder, x: ValueId, name: &str, injects: bool) -> Result<ValueId> {
    let op = Blend {
        streams: streams(g)?,
        norm: g.norm_named(&format!("{name}_norm"))?,
        down: g.weight(&format!("{name}_down"))?,
        up: g.weight(&format!("{name}_up"))?,
        inject: injects.then(|| g.weight(&format!("{name}_inject"))).transpose()?,
    };
    Ok(g.push(Op::Blend(op), &[x]))
}

/// Runs something on a blend of the streams, and adds its result to each by that stream's weight.
fn branch(
    g: &mut Builder,
    x: ValueId,
    name: &str,
    run: impl FnOnce(&mut Builder, ValueId) -> Result<ValueId>,
) -> Result<ValueId> {
    let (width, streams, blended) = (g.graph.width, streams(g)?, blend(g, x, name, true)?);
    let input = g.map(blended, Pointwise::Slice { start: 0, width });
    let weights = g.map(blended, Pointwise::Slice { start: width, width: SPAN });
    let update = run(g, input)?;
    let update = g.map(update, Pointwise::Repeat(streams));
    let update = g.push(Op::Map(Pointwise::Weigh { run: width }), &[update, weights]);
    Ok(g.add(x, update))
}

fn attention(g: &mut Builder, x: ValueId, heads: &Heads, layer: usize) -> Result<ValueId> {
    const INDEXER: [&str; 4] = ["indexer.q_proj", "indexer.k_proj", "indexer.q_norm", "indexer.k_norm"];
    let block = g.settings.read("attention.compress_ratios", |ratios| match ratios {
        Value::Integers(ratios) => usize::try_from(ratios.get(layer).copied().unwrap_or(0)).ok(),
        Value::Integer(ratio) => usize::try_from(*ratio).ok(),
        _ => None,
    })?;
    let Some(block) = block.filter(|&block| block > 0) else {
        INDEXER.into_iter().for_each(|name| g.pass_over(&format!("{name}.weight")));
        return g.attention(x, heads);
    };
    let indexer = Some(Indexer {
        heads: g.settings.required_count("attention.indexer.head_count")?,
        block,
        budget: g.settings.required_count("attention.indexer.top_k")?,
        norms: [g.norm_named(INDEXER[2])?, g.norm_named(INDEXER[3])?],
    });
    let (matrices, store) = (["attn_q", "attn_k", "attn_v", INDEXER[0], INDEXER[1]], g.cache(heads)?);
    g.attention_with(x, heads, (&matrices, store), |op| Attend { indexer, ..op })
}

fn hashing(g: &mut Builder) -> Result<Hashing> {
    let (tokens, each) =
        (g.settings.required_count("ple.ngram_size")?, g.settings.required_count("ple.heads_per_ngram")?);
    let mut list = |key: &'static str, count: usize| {
        let found = integers(g, key)?.filter(|list| list.len() == count);
        found.ok_or_else(|| ModelError::Inconsistent(format!("{key} should list {count} numbers")))
    };
    let heads = (tokens - 1).saturating_mul(each);
    let (multipliers, firsts, sizes) = (
        list("ple.layer_multipliers", tokens)?,
        list("ple.head_offsets", heads)?,
        list("ple.head_vocab_sizes", heads)?,
    );
    let boundary = g.settings.read("ple.eos_token_id", |token| {
        if let &Value::Integer(token) = token { u32::try_from(token).ok() } else { None }
    })?;
    // The graph's checks refuse a head that leaves its table.
    let head = |(first, size): (i64, i64)| [first, size].map(|number| u32::try_from(number).unwrap_or(u32::MAX));
    Ok(Hashing {
        multipliers: multipliers.into_iter().map(i64::cast_unsigned).collect(),
        heads: firsts.into_iter().zip(sizes).map(head).collect(),
        boundary: boundary.ok_or_else(|| g.settings.missing("ple.eos_token_id"))?,
    })
}

fn recall(g: &mut Builder, x: ValueId, streams: usize) -> Result<ValueId> {
    let hashing = hashing(g)?;
    let dilation = hashing.multipliers.len();
    let (table, scale) =
        g.outside_layers(|g| Ok((g.weight("per_layer_token_embd")?, g.optional("per_layer_token_embd.scale")?)))?;
    let grams = g.push(Op::Grams(Grams { table, hashing }), &[]);
    let grams = scale.map_or(grams, |scale| g.map(grams, Pointwise::ScaleBy(scale)));
    let op = Recall {
        streams,
        key: g.weight("ple_key")?,
        value: g.weight("ple_value")?,
        norms: [g.norm_named("ple_norm_query")?, g.norm_named("ple_norm_key")?, g.norm_named("ple_norm_conv")?],
        taps: g.weight("ple_conv1d")?,
        dilation,
        store: g.store(Store::Slot),
    };
    let recalled = g.push(Op::Recall(op), &[x, grams]);
    Ok(g.add(x, recalled))
}

/// One more layer of attention. Each stream starts from the next token and from the model's own stream.
fn draft(g: &mut Builder, model: &Graph) -> Result<Option<TensorId>> {
    let (output, heads, streams) = (qwen35::output_to_draft_for(g, model)?, qwen35::heads(g)?, streams(g)?);
    let (width, layer) = (g.graph.width, g.layer_count);
    g.last_block(|g| {
        let (token, state) = (g.push(Op::Lookup(model.embedding()), &[]), g.state());
        let norm = g.norm_named("nextn.hnorm")?;
        let (token, state) = (g.norm(token, "nextn.enorm")?, g.map(state, Pointwise::NormEach { norm, run: width }));
        let shared = g.linear(token, "nextn.eh_proj.left")?;
        let own = |start: usize| {
            let stream = g.map(state, Pointwise::Slice { start, width });
            Ok((start, g.linear(stream, "nextn.eh_proj.right")?))
        };
        let owns = (0..streams * width).step_by(width).map(own).collect::<Result<Vec<_>>>()?;
        let x = g.map(shared, Pointwise::Repeat(streams));
        let x =
            owns.into_iter().fold(x, |x, (start, own)| g.push(Op::Map(Pointwise::AddAt { start, width }), &[x, own]));
        let x = branch(g, x, "hc_attn", |g, x| attention(g, x, &heads, layer))?;
        let x = branch(g, x, "hc_ffn", qwen35::mlp)?;
        let x = blend(g, x, "nextn.hc_head", false)?;
        g.push(Op::Linear(output), &[x]);
        Ok(())
    })?;
    Ok(None)
}

fn tidy(checkpoint: &mut Checkpoint) -> Result<()> {
    let streams = checkpoint.count("hyper_connection.count").unwrap_or(1);
    checkpoint.each_layer(|layer| {
        for [both, down, inject] in [
            ["hc_attn_down_inject", "hc_attn_down", "hc_attn_inject"],
            ["hc_ffn_down_inject", "hc_ffn_down", "hc_ffn_inject"],
        ] {
            layer.split(both, 1, |rows| vec![(down, rows.saturating_sub(streams)), (inject, streams)])?;
        }
        Ok(())
    })?;
    qwen35::tidy(checkpoint)
}

fn configure(_: &mut Config) -> Result<()> {
    Err(ModelError::UnsupportedShape("this family is read only from GGUF files, so give one of its quants".into()))
}
