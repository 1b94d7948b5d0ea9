//! Makes encoders with random weights, as llama.cpp's converter names their tensors.

use std::path::Path;

use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use super::{NewTensor, Spec, write_gguf};
use crate::Metadata;

/// Of a GGUF file.
pub struct Contents {
    pub metadata: Metadata,
    pub tensors: Vec<NewTensor>,
}

impl Contents {
    pub fn write(&self, path: impl AsRef<Path>) -> std::io::Result<()> {
        write_gguf(path.as_ref(), &self.metadata, &self.tensors)
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Floats {
    F16,
    Bf16,
}

struct Dealer {
    random: StdRng,
    floats: Floats,
    tensors: Vec<NewTensor>,
}

impl Dealer {
    fn new(floats: Floats) -> Self {
        Self { random: StdRng::seed_from_u64(5), floats, tensors: vec![] }
    }

    fn vector(&mut self, name: String, len: usize, middle: f32) {
        let values = Vec::from_iter((0..len).map(|_| middle + self.random.random_range(-0.4..0.4)));
        self.tensors.push(NewTensor::vector(name, &values));
    }

    /// `dimensions` ends with the number of rows.
    fn table(&mut self, name: String, dimensions: &[usize], spread: f32) {
        let (type_id, round): (u32, fn(f32) -> [u8; 2]) = match self.floats {
            Floats::F16 => (1, |x| half::f16::from_f32(x).to_le_bytes()),
            Floats::Bf16 => (30, |x| half::bf16::from_f32(x).to_le_bytes()),
        };
        let data = (0..dimensions.iter().product()).flat_map(|_| round(self.random.random_range(-spread..spread)));
        self.tensors.push(NewTensor { name, type_id, dimensions: dimensions.into(), data: data.collect() });
    }

    fn matrix(&mut self, module: &str, [cols, rows]: [usize; 2], has_bias: bool) {
        self.table(format!("{module}.weight"), &[cols, rows], 2.2 / (cols as f32).sqrt());
        if has_bias {
            self.vector(format!("{module}.bias"), rows, 0.0);
        }
    }

    fn layer_norm(&mut self, module: &str, width: usize) {
        self.vector(format!("{module}.weight"), width, 1.0);
        self.vector(format!("{module}.bias"), width, 0.0);
    }
}

fn metadata_of(mut metadata: Metadata, architecture: &str, counts: &[(&str, usize)]) -> Metadata {
    metadata.insert("general.architecture", architecture);
    counts.iter().for_each(|&(key, count)| _ = metadata.insert(format!("{architecture}.{key}"), count as i64));
    metadata
}

/// A `bert` or a `nomic-bert` with GGUF's number for its pooling, of which 4 makes it a reranker.
pub fn bert(architecture: &str, pooling: usize, floats: Floats) -> Contents {
    let (spec, mut out, is_plain) = (Spec::default(), Dealer::new(floats), architecture == "bert");
    let [width, hidden, context] = [96, 160, 1100];
    let tokenizer = super::tokenizer(spec.vocabulary).expect("its vocabulary is large enough");
    let counts = [
        ("block_count", 2),
        ("context_length", context),
        ("embedding_length", width),
        ("attention.head_count", 4),
        ("pooling_type", pooling),
    ];
    let mut metadata = metadata_of(tokenizer, architecture, &counts);
    metadata.insert(format!("{architecture}.attention.layer_norm_epsilon"), 1e-12);
    let tables = [("token_embd", spec.vocabulary), ("token_types", 2), ("position_embd", context)];
    for (table, rows) in tables.into_iter().take(2 + usize::from(is_plain)) {
        out.table(format!("{table}.weight"), &[width, rows], 1.0);
    }
    out.layer_norm("token_embd_norm", width);
    for layer in 0..2 {
        let name = |module: &str| format!("blk.{layer}.{module}");
        let mixing = if is_plain { &[("attn_q", 1), ("attn_k", 1), ("attn_v", 1)][..] } else { &[("attn_qkv", 3)] };
        mixing.iter().for_each(|&(module, times)| out.matrix(&name(module), [width, times * width], is_plain));
        out.matrix(&name("attn_output"), [width, width], is_plain);
        let widening = ["ffn_up", "ffn_gate"].into_iter().take(2 - usize::from(is_plain));
        widening.for_each(|module| out.matrix(&name(module), [width, hidden], is_plain));
        out.matrix(&name("ffn_down"), [hidden, width], is_plain);
        ["attn_output_norm", "layer_output_norm"].into_iter().for_each(|norm| out.layer_norm(&name(norm), width));
    }
    if pooling == 4 {
        out.matrix("cls", [width, width], true);
        out.matrix("cls.output", [width, 1], true);
    }
    Contents { metadata, tensors: out.tensors }
}

/// A quantised Qwen3 that embeds by its last token.
pub fn qwen3_embedding(layers: usize) -> Contents {
    let spec =
        Spec { architecture: "qwen3", layers, ffn: 256, context: 1100, types: vec!["Q8_0", "Q4_K"], ..Spec::default() };
    let metadata =
        metadata_of(spec.metadata().expect("its vocabulary is large enough"), "qwen3", &[("pooling_type", 3)]);
    Contents { metadata, tensors: spec.tensors().expect("its types divide its widths") }
}

/// An `mmproj` for a Qwen3.5 or a Gemma 3 of this width. Like the real ones, it has heads and an MLP that are no whole spans.
pub fn eyes(architecture: &str, model_width: usize, floats: Floats) -> Contents {
    let (mut out, is_qwen) = (Dealer::new(floats), architecture != "gemma3");
    let [width, hidden, patch, side] = [96, 112, 4, 12];
    let counts =
        [("vision.attention.head_count", 4), ("vision.patch_size", patch), ("vision.projector.scale_factor", 2)];
    let mut metadata = metadata_of(Metadata::default(), "clip", &counts);
    metadata.insert("clip.projector_type", if is_qwen { "qwen3vl_merger" } else { "gemma3" });
    for name in ["v.patch_embd.weight", "v.patch_embd.weight.1"].into_iter().take(1 + usize::from(is_qwen)) {
        out.table(name.into(), &[patch, patch, 3, width], 0.3);
    }
    out.vector("v.patch_embd.bias".into(), width, 0.0);
    out.table("v.position_embd.weight".into(), &[width, side * side], 1.0);
    for layer in 0..2 {
        let name = |module: &str| format!("v.blk.{layer}.{module}");
        let mixing = if is_qwen { &[("attn_qkv", 3)][..] } else { &[("attn_q", 1), ("attn_k", 1), ("attn_v", 1)] };
        mixing.iter().for_each(|&(module, times)| out.matrix(&name(module), [width, times * width], true));
        for (module, shape) in
            [("attn_out", [width, width]), ("ffn_up", [width, hidden]), ("ffn_down", [hidden, width])]
        {
            out.matrix(&name(module), shape, true);
        }
        ["ln1", "ln2"].into_iter().for_each(|norm| out.layer_norm(&name(norm), width));
    }
    out.layer_norm("v.post_ln", width);
    if is_qwen {
        out.matrix("mm.0", [4 * width, 128], true);
        out.matrix("mm.2", [128, model_width], true);
    } else {
        out.vector("mm.soft_emb_norm.weight".into(), width, 1.0);
        out.table("mm.input_projection.weight".into(), &[model_width, width], 0.2);
    }
    Contents { metadata, tensors: out.tensors }
}
