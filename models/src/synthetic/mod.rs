//! Writes small GGUF models with seeded random weights, for tests.

pub mod encoders;
mod folding;
mod layers;
mod streams;

use std::io;
use std::ops::Range;
use std::path::Path;

use half::{bf16, f16};
use kernels_ir::layout::{FloatType, Layout, Row};
use rand::rngs::StdRng;
use rand::{Rng, RngCore, SeedableRng};

pub use crate::gguf::write::{NewTensor, write_gguf};
use crate::{Metadata, WeightType};

const CHATML: &str = "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n\
                      {% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}";
/// The last tokens of the vocabulary.
const SPECIAL_TOKENS: [&str; 3] = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"];

/// The standard deviation of a row of logits.
const LOGIT_SPREAD: f32 = 1.5;

#[derive(Clone, Debug)]
pub struct Spec {
    pub architecture: &'static str,
    pub layers: usize,
    pub width: usize,
    /// Also the width of each expert, and of the shared one.
    pub ffn: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_width: usize,
    /// At least 260: the bytes, a merge and the special tokens.
    pub vocabulary: usize,
    pub context: usize,
    pub tied: bool,
    /// Above zero for `qwen3moe`, `qwen35moe` and `qwen4exp`, and for a `llama` like Mixtral.
    pub experts: usize,
    pub experts_used: usize,
    /// For the DeltaNet layers of `qwen35` and `qwen35moe`, like the next two.
    pub key_heads: usize,
    pub value_heads: usize,
    /// The width of a key head and of a value head.
    pub state_width: usize,
    /// The last of each run of this many layers has attention, and the others have DeltaNet.
    pub attention_interval: usize,
    /// Dealt in turn to the embedding, each layer's matrices, and the output. Routers and convolutions are F32.
    pub types: Vec<&'static str>,
    /// The block of a Hadamard transform that every matrix has.
    pub hadamard: Option<usize>,
    /// Whether a model with DeltaNet has a block that drafts.
    pub drafts: bool,
    pub seed: u64,
}

/// Every width is a multiple of 256, so any type fits.
impl Default for Spec {
    fn default() -> Self {
        Self {
            architecture: "llama",
            layers: 2,
            width: 256,
            ffn: 768,
            heads: 4,
            kv_heads: 2,
            head_width: 64,
            vocabulary: 320,
            context: 4096,
            tied: false,
            experts: 0,
            experts_used: 2,
            key_heads: 2,
            value_heads: 4,
            state_width: 64,
            attention_interval: 2,
            types: vec!["Q8_0"],
            hadamard: None,
            drafts: false,
            seed: 1,
        }
    }
}

impl Spec {
    /// Fails with [`io::ErrorKind::InvalidInput`] if a type is unknown, or is dealt to a width that it does not divide.
    pub fn write(&self, path: impl AsRef<Path>) -> io::Result<()> {
        write_gguf(path.as_ref(), &self.metadata()?, &self.tensors()?)
    }

    pub fn metadata(&self) -> io::Result<Metadata> {
        let (mut metadata, architecture) = (tokenizer(self.vocabulary)?, self.architecture);
        metadata.insert("general.architecture", architecture);
        metadata.insert("general.name", format!("synthetic-{architecture}"));
        for (key, count) in [
            ("block_count", self.layers + usize::from(self.drafts)),
            ("context_length", self.context),
            ("embedding_length", self.width),
            ("feed_forward_length", self.ffn),
            ("attention.head_count", self.heads),
            ("attention.head_count_kv", self.kv_heads),
            ("attention.key_length", self.head_width),
            ("attention.value_length", self.head_width),
        ] {
            metadata.insert(format!("{architecture}.{key}"), count as i64);
        }
        metadata.insert(format!("{architecture}.attention.layer_norm_rms_epsilon"), 1e-5);
        metadata.insert(format!("{architecture}.rope.freq_base"), 10_000.0);
        if self.drafts {
            metadata.insert(format!("{architecture}.nextn_predict_layers"), 1);
        }
        self.describe_layers(&mut metadata)?;
        if self.has_streams() {
            self.describe_streams(&mut metadata);
        }
        self.hadamard.map(|block| self.describe_folding(block, &mut metadata)).transpose()?;
        Ok(metadata)
    }

    pub fn tensors(&self) -> io::Result<Vec<NewTensor>> {
        let width = self.width;
        let mut out =
            Dealer { rng: StdRng::seed_from_u64(self.seed), types: self.types.iter().cycle(), tensors: vec![] };
        let embedding_gain = if self.tied { LOGIT_SPREAD } else { (width as f32).sqrt() };
        out.matrix("token_embd".into(), self.vocabulary, width, embedding_gain)?;
        for layer in 0..self.layers {
            self.deal_layer(layer, &mut out)?;
        }
        if self.has_streams() {
            self.deal_grams(&mut out)?;
        }
        self.deal_norm("", ["output_norm", "output_hc"], false, &mut out)?;
        if !self.tied {
            out.matrix("output".into(), self.vocabulary, width, LOGIT_SPREAD)?;
        }
        if self.drafts {
            self.deal_layer(self.layers, &mut out)?;
            let name = |part: &str| format!("blk.{}.nextn.{part}", self.layers);
            out.matrix(name("eh_proj"), width, 2 * width, 1.0)?;
            out.vector(name("enorm.weight"), width, 1.0);
            out.vector(name("hnorm.weight"), if self.has_streams() { streams::STREAMS * width } else { width }, 1.0);
            self.deal_norm(&name(""), ["shared_head_norm", "hc_head"], false, &mut out)?;
        }
        Ok(out.tensors)
    }
}

/// Writes an imatrix in the GGUF form, from the mean squares of each tensor's input columns.
pub fn write_imatrix<S: AsRef<str>>(path: impl AsRef<Path>, entries: &[(S, Vec<f32>)]) -> io::Result<()> {
    const TOKENS: u16 = 512;
    let mut metadata = Metadata::default();
    metadata.insert("general.type", "imatrix");
    metadata.insert("imatrix.datasets", vec!["synthetic".to_owned()]);
    metadata.insert("imatrix.chunk_count", 1);
    metadata.insert("imatrix.chunk_size", i64::from(TOKENS));
    let mut tensors = Vec::new();
    for (name, mean_squares) in entries {
        let sums: Vec<f32> = mean_squares.iter().map(|mean| mean * f32::from(TOKENS)).collect();
        tensors.push(NewTensor::vector(format!("{}.in_sum2", name.as_ref()), &sums));
        tensors.push(NewTensor::vector(format!("{}.counts", name.as_ref()), &[TOKENS.into()]));
    }
    write_gguf(path.as_ref(), &metadata, &tensors)
}

fn invalid(problem: String) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidInput, problem)
}

/// Byte-level BPE in which token `n` is byte `n`. Each merge adds a letter to a space, a letter or an earlier merge.
fn tokenizer(vocabulary: usize) -> io::Result<Metadata> {
    const LETTERS: &[u8] = b"etaoinshrdlu";
    let ordinary = vocabulary.saturating_sub(SPECIAL_TOKENS.len());
    if ordinary <= 256 {
        return Err(invalid(format!("a vocabulary of {vocabulary} is too small; the least is 260")));
    }
    let mut stand_ins = '\u{100}'..;
    let spell =
        |byte: u8| if matches!(byte, 33..=126 | 161..=172 | 174..) { Some(byte.into()) } else { stand_ins.next() };
    let mut tokens: Vec<String> = (0..=u8::MAX).filter_map(spell).map(String::from).collect();
    let mut stems: Vec<usize> = b" ".iter().chain(LETTERS).map(|&byte| byte.into()).collect();
    let mut merges = Vec::new();
    for index in 0..ordinary - 256 {
        let (stem, letter) = (tokens[stems[index / LETTERS.len()]].clone(), char::from(LETTERS[index % LETTERS.len()]));
        merges.push(format!("{stem} {letter}"));
        stems.push(tokens.len());
        tokens.push(format!("{stem}{letter}"));
    }
    tokens.extend(SPECIAL_TOKENS.map(String::from));

    let mut metadata = Metadata::default();
    metadata.insert("tokenizer.ggml.model", "gpt2");
    metadata.insert("tokenizer.ggml.pre", "qwen2");
    metadata.insert("tokenizer.ggml.tokens", tokens);
    let kinds: Vec<i64> = (0..vocabulary).map(|id| if id < ordinary { 1 } else { 3 }).collect();
    metadata.insert("tokenizer.ggml.token_type", kinds);
    metadata.insert("tokenizer.ggml.merges", merges);
    metadata.insert("tokenizer.ggml.bos_token_id", ordinary as i64);
    metadata.insert("tokenizer.ggml.eos_token_id", ordinary as i64 + 2);
    metadata.insert("tokenizer.ggml.add_bos_token", false);
    metadata.insert("tokenizer.chat_template", CHATML);
    Ok(metadata)
}

struct Dealer<'a> {
    rng: StdRng,
    types: std::iter::Cycle<std::slice::Iter<'a, &'static str>>,
    tensors: Vec<NewTensor>,
}

impl Dealer<'_> {
    fn vector(&mut self, name: String, len: usize, centre: f32) {
        let values: Vec<f32> = (0..len).map(|_| centre + self.rng.random_range(-0.4..0.4)).collect();
        self.tensors.push(NewTensor::vector(name, &values));
    }

    fn floats(&mut self, name: String, dimensions: &[usize], range: Range<f32>) {
        let values: Vec<f32> =
            (0..dimensions.iter().product()).map(|_: usize| self.rng.random_range(range.clone())).collect();
        self.tensors.push(NewTensor { dimensions: dimensions.into(), ..NewTensor::vector(name, &values) });
    }

    /// A matrix that makes its input about `gain` times as large.
    fn matrix(&mut self, name: String, rows: usize, cols: usize, gain: f32) -> io::Result<()> {
        let type_name = self.types.next().ok_or_else(|| invalid("no types are listed".into()))?;
        let kind = WeightType::named(type_name).ok_or_else(|| invalid(format!("{type_name} is not a type")))?;
        let row_bytes = kind.row_bytes(cols);
        let row_bytes =
            row_bytes.ok_or_else(|| invalid(format!("{name} is {cols} wide, which {type_name} cannot be")))?;
        let mut data = vec![0; rows * row_bytes];
        let size = gain / (cols as f32).sqrt();
        if kind.name == "NVFP4" {
            // Scales from 5 to 16, on codes whose root mean square is about 3.
            self.rng.fill_bytes(&mut data);
            data.chunks_mut(36).flat_map(|block| &mut block[..4]).for_each(|scale| *scale = 74 + *scale % 15);
            self.tensors.push(NewTensor::vector(format!("{name}.scale"), &[size / 30.0]));
        } else {
            fill(kind, size, &mut self.rng, &mut data);
        }
        self.tensors.push(NewTensor {
            name: name + ".weight",
            type_id: kind.gguf_id,
            dimensions: vec![cols, rows],
            data,
        });
        Ok(())
    }
}

/// Fills stored blocks with weights centred on zero, whose root mean square is about `size`.
fn fill(kind: &WeightType, size: f32, rng: &mut StdRng, data: &mut [u8]) {
    let coding = match kind.layout {
        Layout::Coded(coding) => coding,
        Layout::Float(float) => {
            for out in data.chunks_mut(float.bytes()) {
                let weight = size * 3f32.sqrt() * rng.random_range(-1.0..1.0);
                match float {
                    FloatType::F32 => out.copy_from_slice(&weight.to_le_bytes()),
                    FloatType::F16 => out.copy_from_slice(&f16::from_f32(weight).to_le_bytes()),
                    FloatType::Bf16 => out.copy_from_slice(&bf16::from_f32(weight).to_le_bytes()),
                }
            }
            return;
        }
    };
    // Any bytes are valid codes and group scales. Only the scale and the minimum need choosing.
    let set = |block: &mut [u8], scale: f32, minimum: f32| {
        if kind.name == "MXFP4" {
            block[0] = (scale.abs().log2().round() + 128.0) as u8;
            return;
        }
        if kind.name == "IQ1_M" {
            for (nibble, byte) in crate::types::IQ1_M_SCALE.into_iter().enumerate() {
                block[byte] = block[byte] & 15 | ((f16::from_f32(scale).to_bits() >> (4 * nibble)) as u8) << 4;
            }
            return;
        }
        let fields = [scale, minimum].map(|x| f16::from_f32(x).to_le_bytes());
        let fields = fields[..1 + usize::from(coding.minimums)].as_flattened();
        block[kind.scale_offset..][..fields.len()].copy_from_slice(fields);
    };
    let (mut row, mut weights) = (Row::zeros(kind.layout, coding.block_cols()), vec![0.0; coding.block_cols()]);
    let mut moment = |block: &mut [u8], scale: f32, minimum: f32, power: i32| {
        set(block, scale, minimum);
        kind.split_row(block, &mut row);
        row.dequantise(&mut weights);
        weights.iter().map(|x| x.powi(power)).sum::<f32>() / weights.len() as f32
    };
    rng.fill_bytes(data);
    for block in data.chunks_mut(kind.block_bytes) {
        tie_group_minimums(kind, block);
        // A mean shared by many blocks would grow from layer to layer, and drown the rest.
        let centring = if coding.minimums { -moment(block, 1.0, 0.0, 1) / moment(block, 0.0, 1.0, 1) } else { 0.0 };
        let sign = if !coding.minimums && rng.random() { -1.0 } else { 1.0 };
        let scale = sign * size * rng.random_range(0.6..1.4) / moment(block, 1.0, centring, 2).sqrt();
        set(block, scale, scale * centring * rng.random_range(0.9..1.1));
    }
}

/// Puts each group's minimum near its scale, as in real files. Unrelated ones give the groups large means, which a
/// matrix of the same type then amplifies.
fn tie_group_minimums(kind: &WeightType, block: &mut [u8]) {
    let tie_nibbles = |byte: &mut u8, noise: u8| *byte = (*byte & (15 | noise << 4)) ^ (*byte << 4);
    match kind.name {
        "Q2_K" => block[..16].iter_mut().for_each(|byte| tie_nibbles(byte, 1)),
        "Q4_K" | "Q5_K" => {
            for group in 0..4 {
                block[8 + group] = block[4 + group] ^ (block[8 + group] & 7);
                tie_nibbles(&mut block[12 + group], 7);
            }
        }
        _ => {}
    }
}
