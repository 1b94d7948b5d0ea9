//! Qwen3.5's encoder: it takes an image at about its own size, and joins each four patches into a token.

use kernels_ir::task::{Optics, Sizing, Task};

use crate::builder::{Builder, Mutual};
use crate::checkpoint::{Checkpoint, StoredTensor};
use crate::graph::{Graph, Op, Placing, Rotary, ValueId};
use crate::tower::{Facts, Tower};
use crate::{Metadata, ModelError, Result};

pub const TOWER: Tower = Tower {
    architectures: &["qwen35", "qwen35moe"],
    projectors: &["qwen3vl_merger"],
    modules: &["visual."],
    names: &[
        ("patch_embed", "patch_embd"),
        ("patch_embed.proj", "patch_embd"),
        ("pos_embed", "position_embd"),
        ("norm1", "ln1"),
        ("norm2", "ln2"),
        ("attn.qkv", "attn_qkv"),
        ("attn.proj", "attn_out"),
        ("mlp.linear_fc1", "ffn_up"),
        ("mlp.linear_fc2", "ffn_down"),
        ("merger.norm", "post_ln"),
        ("merger.linear_fc1", "mm.0"),
        ("merger.linear_fc2", "mm.2"),
    ],
    tidy,
    build,
    adapt,
};

const PATCH: usize = 16;
/// Its processor's least. A GGUF file does not state that, and no image need be larger than its table of positions.
const LEAST_PIXELS: usize = 256 * 256;
/// Its processor allows four times as many, which would take a small card minutes.
const USUAL_TOKENS: usize = 4096;

/// A still image is two equal frames of a video, so the two frames' weights act as their sum.
fn tidy(checkpoint: &mut Checkpoint, facts: &Facts) -> Result<()> {
    let plane = facts.patch.unwrap_or(PATCH).pow(2);
    let mut take = |name| checkpoint.tensors.remove(name).map(|frames| frames.read_floats());
    let sum: Vec<f32> = match (take("patch_embd.weight"), take("patch_embd.weight.1")) {
        (Some(first), Some(second)) if first.len() == second.len() => {
            first.iter().zip(second).map(|(a, b)| a + b).collect()
        }
        (Some(both), None) => {
            both.chunks_exact(2 * plane).flat_map(|pair| (0..plane).map(|at| pair[at] + pair[plane + at])).collect()
        }
        _ => return Err(ModelError::Inconsistent("its encoder's patches have no weights for two frames".into())),
    };
    checkpoint.tensors.insert("patch_embd.weight".into(), StoredTensor::matrix(sum.into_iter(), 3 * plane));
    checkpoint.each_layer(|layer| {
        if let Some(bias) = layer.take("attn_qkv.bias").and_then(|bias| bias.reshaped((bias.cols / 3).max(1))) {
            for (row, part) in ["attn_q.bias", "attn_k.bias", "attn_v.bias"].into_iter().enumerate().take(bias.rows) {
                layer.add(part, bias.with_rows(row..row + 1))?;
            }
        }
        layer.cols("attn_out.weight").map_or(Ok(()), |queries| layer.split_qkv(queries))
    })
}

fn build(g: &mut Builder, facts: &Facts, _: &Graph) -> Result<ValueId> {
    let (patch, merge) = (facts.patch.unwrap_or(PATCH), facts.merge.unwrap_or(2));
    let table = g.weight("position_embd")?;
    let least_pixels =
        facts.least_pixels.unwrap_or(LEAST_PIXELS.min(g.graph.tensor(table).rows.saturating_mul(patch * patch)));
    let token_pixels = (patch * merge).pow(2);
    let tokens = facts.most_pixels.map_or(USUAL_TOKENS, |pixels| (pixels / token_pixels).clamp(1, USUAL_TOKENS));
    g.graph.task = Task::See(Optics {
        patch,
        merge,
        sizing: Sizing::Nearest { least_tokens: (least_pixels / token_pixels).clamp(1, tokens) },
        tokens,
        mean: facts.mean.unwrap_or([0.5; 3]),
        deviation: facts.deviation.unwrap_or([0.5; 3]),
        placeholder: "<|image_pad|>".into(),
        around: ["<|vision_start|>", "<|vision_end|>"].map(String::from),
        is_mutual: false,
        has_axes: true,
    });
    let plain = g.plain_heads(facts.heads()?)?;
    let rotary =
        g.rotary_by_axes(facts.rotary_base.unwrap_or(1e4), &[Rotary::DOWN, Rotary::ACROSS], plain.head_width / 4);
    let (patches, places) = (g.push(Op::Patches, &[]), g.place("position_embd", Placing::Grid)?);
    let x = g.affine(patches, "patch_embd")?;
    let x = g.add(x, places);
    let x = g.vision_layers(x, Mutual { rotary, ..plain })?;
    let x = g.push(Op::Merge(merge * merge), &[x]);
    g.gelu_mlp(x, ["mm.0", "mm.2"], true)
}

/// The pairs of a head take turns among the three axes, for as many as each has.
fn adapt(model: &mut Graph, metadata: &Metadata) -> Result<()> {
    const USUAL: [i64; 3] = [11, 11, 10];
    let stated = metadata.integers(&metadata.own_key("rope.dimension_sections")).filter(|sections| sections.len() >= 3);
    let own = model.own_rotaries().len();
    for rotary in model.rotaries[..own].iter_mut().filter(|rotary| rotary.axes.is_empty()) {
        let pairs = rotary.frequencies.len() as i64;
        let Some(sections) = stated.as_deref().or((pairs == USUAL.iter().sum::<i64>()).then_some(&USUAL[..])) else {
            return Err(ModelError::NoAxes);
        };
        let axis = |pair: i64| if pair / 3 < sections[pair as usize % 3] { (pair % 3) as u8 } else { Rotary::ALONG };
        rotary.axes = (0..pairs).map(axis).collect();
    }
    Ok(())
}
