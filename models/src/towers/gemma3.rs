//! Gemma 3's encoder, which is SigLIP: it takes a square, and averages each block of patches into a token.

use kernels_ir::task::{Optics, Sizing, Task};

use crate::builder::Builder;
use crate::checkpoint::Checkpoint;
use crate::graph::{Graph, Op, Placing, ValueId};
use crate::tower::{Facts, Tower};
use crate::{ModelError, Result};

pub const TOWER: Tower = Tower {
    architectures: &["gemma3"],
    projectors: &["gemma3"],
    modules: &["vision_tower.", "multi_modal_projector."],
    names: &[
        ("patch_embedding", "patch_embd"),
        ("position_embedding", "position_embd"),
        ("layer_norm1", "ln1"),
        ("layer_norm2", "ln2"),
        ("self_attn.q_proj", "attn_q"),
        ("self_attn.k_proj", "attn_k"),
        ("self_attn.v_proj", "attn_v"),
        ("self_attn.out_proj", "attn_out"),
        ("attn_output", "attn_out"),
        ("mlp.fc1", "ffn_up"),
        ("mlp.fc2", "ffn_down"),
        ("post_layernorm", "post_ln"),
        ("mm_input_projection_weight", "mm.input_projection.weight"),
        ("mm.mm_input_projection", "mm.input_projection"),
        ("mm_soft_emb_norm", "mm.soft_emb_norm"),
        ("mm.mm_soft_emb_norm", "mm.soft_emb_norm"),
    ],
    tidy,
    build,
    adapt: |model, _| {
        model.let_images_see_themselves(|_| true);
        Ok(())
    },
};

const PATCH: usize = 14;

fn tidy(checkpoint: &mut Checkpoint, facts: &Facts) -> Result<()> {
    // SigLIP's own head is for classifying.
    checkpoint.tensors.retain(|name, _| !name.starts_with("head."));
    checkpoint.reshape("patch_embd.weight", 3 * facts.patch.unwrap_or(PATCH).pow(2));
    if let Some(projection) = checkpoint.tensors.get_mut("mm.input_projection.weight") {
        *projection = projection.clone().transposed(1);
    }
    if facts.is_folder {
        checkpoint.change_vectors(|name| name == "mm.soft_emb_norm.weight", |weight| weight + 1.0);
    }
    // The first converter gave each of the MLP's matrices the other's name.
    checkpoint.each_layer(|layer| {
        if layer.cols("ffn_up.weight") != layer.cols("attn_q.weight") {
            for role in ["weight", "bias"] {
                let [up, down] = ["ffn_up", "ffn_down"].map(|module| format!("{module}.{role}"));
                let swapped = [(layer.take(&up), &down), (layer.take(&down), &up)];
                swapped
                    .into_iter()
                    .try_for_each(|(tensor, name)| tensor.map_or(Ok(()), |tensor| layer.add(name, tensor)))?;
            }
        }
        Ok(())
    })
}

fn build(g: &mut Builder, facts: &Facts, model: &Graph) -> Result<ValueId> {
    let (patches, places) = (g.push(Op::Patches, &[]), g.place("position_embd", Placing::Grid)?);
    let side = g.weight("position_embd").map(|table| g.graph.tensor(table).rows.isqrt())?;
    let merge = facts.merge.or(facts.tokens.map(|tokens| side / tokens.isqrt())).unwrap_or(4);
    if merge == 0 || !side.is_multiple_of(merge) {
        return Err(ModelError::Inconsistent(format!("its {side} patches are no whole number of tokens")));
    }
    g.graph.task = Task::See(Optics {
        patch: facts.patch.unwrap_or(PATCH),
        merge,
        sizing: Sizing::Square,
        tokens: (side / merge).pow(2),
        mean: facts.mean.unwrap_or([0.5; 3]),
        deviation: facts.deviation.unwrap_or([0.5; 3]),
        placeholder: "<image_soft_token>".into(),
        around: ["\n\n<start_of_image>", "<end_of_image>\n\n"].map(String::from),
        is_mutual: true,
        has_axes: false,
    });
    let heads = g.plain_heads(facts.heads()?)?;
    let x = g.affine(patches, "patch_embd")?;
    let x = g.add(x, places);
    let x = g.vision_layers(x, heads)?;
    let x = g.pooled(x, merge.saturating_mul(merge).min(64), g.graph.width);
    let x = g.norm(x, "mm.soft_emb_norm")?;
    let x = g.linear(x, "mm.input_projection")?;
    // The model scales what it looks up, and not an image's rows.
    Ok(g.scale(x, (model.width as f64).sqrt().recip()))
}
