//! Gemma 4's encoders. Most sizes have one with layers of its own. That of the 12B only projects large patches.

use kernels_ir::task::{Optics, Sizing, Task};

use crate::builder::{Builder, Mutual};
use crate::checkpoint::{Checkpoint, StoredTensor};
use crate::graph::check::MAX_DIMENSION;
use crate::graph::{Activation, Graph, Op, Placing, Pointwise, Rotary, ValueId};
use crate::tower::{Facts, Tower};
use crate::{ModelError, Result};

pub const TOWER: Tower = Tower {
    architectures: &["gemma4"],
    projectors: &["gemma4v", "gemma4uv"],
    modules: &["vision_tower.", "embed_vision.", "vision_embedder."],
    names: &[
        ("patch_embedder.input_proj", "patch_embd"),
        ("patch_embedder.position_embedding_table", "position_embd.weight"),
        ("input_layernorm", "ln1"),
        ("post_attention_layernorm", "attn_post_norm"),
        ("pre_feedforward_layernorm", "ln2"),
        ("post_feedforward_layernorm", "ffn_post_norm"),
        ("self_attn.q_proj", "attn_q"),
        ("self_attn.k_proj", "attn_k"),
        ("self_attn.v_proj", "attn_v"),
        ("self_attn.o_proj", "attn_out"),
        ("self_attn.q_norm", "attn_q_norm"),
        ("self_attn.k_norm", "attn_k_norm"),
        ("mlp.gate_proj", "ffn_gate"),
        ("mlp.up_proj", "ffn_up"),
        ("mlp.down_proj", "ffn_down"),
        ("embedding_projection", "mm.input_projection"),
        ("multimodal_embedder.embedding_projection", "mm.input_projection"),
        ("patch_ln1", "patch_norm.1"),
        ("patch_dense", "patch_embd"),
        ("patch_ln2", "patch_norm.2"),
        ("pos_norm", "patch_norm.3"),
        ("pos_embedding", "position_embd.weight"),
    ],
    tidy,
    build,
    adapt: |model, _| {
        model.let_images_see_themselves(|store| store.window().is_some());
        Ok(())
    },
};

/// Stands for the weights of a norm that has none.
const ONES: &str = "ones";
const FIRST_NORM: &str = "patch_norm.1.weight";

/// The pixels along a patch's side, and the patches along a token's.
fn sides(facts: &Facts, is_flat: bool) -> [usize; 2] {
    let [patch, merge] = [facts.patch.unwrap_or(16), facts.merge.unwrap_or(3)];
    if is_flat { [patch * merge, 1] } else { [patch, merge] }
}

fn tidy(checkpoint: &mut Checkpoint, facts: &Facts) -> Result<()> {
    let is_flat = checkpoint.tensors.contains_key(FIRST_NORM);
    let plane = sides(facts, is_flat)[0].pow(2);
    checkpoint.reshape("patch_embd.weight", 3 * plane);
    // Ollama's copy of the bounds, which its files also have one by one.
    checkpoint.tensors.remove("clamp_data");
    checkpoint.change_vectors(|name| name == "std_bias", |bias| -bias);
    for (name, tensor) in checkpoint.tensors.iter_mut().filter(|_| facts.is_folder) {
        // A folder has a pixel's colours together, and the flat encoder's has the rows of its two axes in turn.
        if (name == "patch_embd.weight" || name.starts_with("patch_norm.1.")) && tensor.cols == 3 * plane {
            *tensor = tensor.clone().with_column_order((0..3 * plane).map(|at| at % plane * 3 + at / plane).collect());
        } else if is_flat && name == "position_embd.weight" && tensor.rows <= MAX_DIMENSION {
            *tensor = tensor.with_rows((0..tensor.rows).step_by(2).chain((1..tensor.rows).step_by(2)));
        }
    }
    let width = checkpoint.tensors.get("mm.input_projection.weight").map_or(1, |matrix| matrix.cols.min(MAX_DIMENSION));
    checkpoint.tensors.insert(format!("{ONES}.weight"), StoredTensor::matrix(std::iter::repeat_n(1.0, width), width));
    // Each half of a head turns by itself. With its second and third quarters swapped, a head turns as a whole does.
    checkpoint.each_layer(|layer| {
        let Some(quarter) = layer.cols("attn_q_norm.weight").map(|width| width / 4).filter(|&quarter| quarter > 0)
        else {
            return Ok(());
        };
        const ORDER: [usize; 4] = [0, 2, 1, 3];
        for side in ["attn_q", "attn_k"] {
            layer.change(&format!("{side}.weight"), |matrix| match matrix.rows.is_multiple_of(4 * quarter) {
                true => {
                    let starts =
                        (0..matrix.rows / quarter).map(|run| (&matrix, (run / 4 * 4 + ORDER[run % 4]) * quarter));
                    StoredTensor::gathered(starts, quarter)
                }
                false => matrix,
            });
            layer.change(&format!("{side}_norm.weight"), |norm| match norm.cols == 4 * quarter && norm.has_floats() {
                true => norm.with_column_order(ORDER.into()),
                false => norm,
            });
        }
        Ok(())
    })
}

fn build(g: &mut Builder, facts: &Facts, model: &Graph) -> Result<ValueId> {
    let is_flat = g.has(FIRST_NORM);
    let [patch, merge] = sides(facts, is_flat);
    let (patches, places) = (g.push(Op::Patches, &[]), g.place("position_embd", Placing::Axes)?);
    // An `mmproj` file does not say so, but only the small models, which have embeddings for each layer, are causal.
    let is_small = model.entries.decode.nodes.iter().filter(|node| matches!(node.op, Op::Lookup(_))).count() > 1;
    // The encoder with layers takes pixels from -1 to 1.
    let [mean, deviation] = if is_flat { [0.0, 1.0] } else { [0.5, 0.5] };
    g.graph.task = Task::See(Optics {
        patch,
        merge,
        sizing: Sizing::Filling,
        tokens: facts.tokens.unwrap_or(280),
        mean: [mean; 3],
        deviation: [deviation; 3],
        placeholder: "<|image|>".into(),
        around: ["<|image>", "<image|>"].map(String::from),
        is_mutual: facts.is_mutual.unwrap_or(!is_small),
        has_axes: false,
    });
    let x = if is_flat { flat(g, patches, places)? } else { layered(g, facts, [patches, places], merge)? };
    let x = g.norm(x, ONES)?;
    let x = g.affine(x, "mm.input_projection")?;
    // The model scales what it looks up, and not an image's rows.
    Ok(g.scale(x, (model.width as f64).sqrt().recip()))
}

fn flat(g: &mut Builder, patches: ValueId, places: ValueId) -> Result<ValueId> {
    // These norms have PyTorch's own epsilon.
    let epsilon = std::mem::replace(&mut g.epsilon, 1e-5);
    let x = g.layer_norm(patches, "patch_norm.1")?;
    let x = g.affine(x, "patch_embd")?;
    let x = g.layer_norm(x, "patch_norm.2")?;
    let x = g.add(x, places);
    let x = g.layer_norm(x, "patch_norm.3")?;
    g.epsilon = epsilon;
    Ok(g.push(Op::Merge(1), &[x]))
}

fn layered(g: &mut Builder, facts: &Facts, [patches, places]: [ValueId; 2], merge: usize) -> Result<ValueId> {
    let head_width = g.checkpoint.tensors.get("blk.0.attn_q_norm.weight").map_or(0, |norm| norm.cols);
    if !(1..=256).contains(&(head_width / 4)) || !head_width.is_multiple_of(4) {
        return Err(ModelError::UnsupportedShape(format!("its encoder's heads are {head_width} wide")));
    }
    let rotary = g.rotary_by_axes(facts.rotary_base.unwrap_or(100.0), &[Rotary::ACROSS, Rotary::DOWN], head_width / 4);
    let heads = Mutual { head_width, scale: 1.0, rotary, is_normed: true };
    let x = g.linear(patches, "patch_embd")?;
    let x = g.add(x, places);
    let x = g.layers(x, |g, _, x| {
        let x = g.residual(x, "ln1", |g, x| {
            g.mutual_attention(x, heads, "attn_out").and_then(|mixed| g.norm(mixed, "attn_post_norm"))
        })?;
        g.residual(x, "ln2", |g, x| {
            let halves = [g.affine(x, "ffn_gate")?, g.affine(x, "ffn_up")?];
            let hidden = g.push(Op::Map(Pointwise::Gate(Activation::Gelu)), &halves);
            g.affine(hidden, "ffn_down").and_then(|update| g.norm(update, "ffn_post_norm"))
        })
    })?;
    let x = g.pooled(x, (merge * merge).min(64), g.graph.width);
    let x = g.scale(x, (g.graph.width as f64).sqrt());
    let x = g.optional("std_bias")?.map_or(x, |bias| g.map(x, Pointwise::Shift(bias)));
    Ok(g.optional("std_scale")?.map_or(x, |scale| g.map(x, Pointwise::ScaleEach(scale))))
}
