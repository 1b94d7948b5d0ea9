//! The artifact's table of contents and its description of itself.
//!
//! These types are stored as JSON, so a field may be added, with a default, but never renamed or removed.

use std::ops::Range;

use kernels_ir::task::{Optics, Task};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Manifest {
    /// The release that compiled the artifact.
    pub compiler: String,
    pub code_version: u32,
    pub summary: Summary,
    pub sections: Vec<Section>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Section {
    pub name: String,
    /// From the first aligned byte after the manifest.
    pub offset: u64,
    pub len_bytes: u64,
    /// In hexadecimal.
    pub blake3: String,
}

/// The plan, as `powerinfer-compile --json` and `powerinfer inspect --json` print it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Summary {
    pub model: String,
    pub architecture: String,
    pub parameters: u64,
    #[serde(default, skip_serializing_if = "Task::is_generating")]
    pub task: Task,
    /// The length of its vectors, if it embeds.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub dimensions: Option<usize>,
    /// How it takes images, if it has an encoder for them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub images: Option<Optics>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub encoder: Option<EncoderSummary>,
    /// Such as `Q4_K_M`. Release 0.1.0 left it out.
    #[serde(default)]
    pub quant: String,
    pub target: String,
    /// Tokens of cache that the plan leaves room for.
    pub context: usize,
    /// The type of the cache: `f16` or `q8`.
    #[serde(default = "default_kv")]
    pub kv: String,
    /// Whether YaRN stretches the context past what a Qwen model was trained on.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub yarn: bool,
    /// Whether the default context is shorter than it would be with more memory.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub context_is_cut: bool,
    /// Sequences whose recurrent state the plan leaves room for, or 0 if the model has none.
    pub state_slots: usize,
    pub gpus: Vec<GpuSummary>,
    /// What stays in RAM.
    pub host_bytes: u64,
    /// The part of that which GPUs read in place.
    #[serde(default)]
    pub pinned_bytes: u64,
    /// The weights that neither RAM nor a GPU holds.
    #[serde(default)]
    pub disk_bytes: u64,
    /// What decoding a token is predicted to read of those.
    #[serde(default)]
    pub disk_bytes_per_token: u64,
    /// The most that the target pins, where that is less than its memory.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pin_limit: Option<u64>,
    /// How several GPUs divide the model: `layers` or `neurons`. With fewer than two, it is `none`.
    pub split: String,
    /// The share of FFN or expert bytes that is resident on the GPUs.
    pub hot_fraction: f64,
    /// Whether a profile chose the hot neurons or experts.
    pub profiled: bool,
    /// What guesses the experts that are swapped in a layer ahead, if any are.
    #[serde(default)]
    pub predictor: Option<crate::profile::Guesser>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub drafter: Option<DrafterSummary>,
    /// Without guesses.
    pub predicted_decode_tps: f64,
    pub predicted_prefill_tps: f64,
    /// By rising length, up to the context. Release 0.1.0 left it empty.
    #[serde(default)]
    pub predicted_by_prompt: Vec<Speeds>,
    /// With the context full, if the plan were made for an 8-bit cache and is not.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub predicted_decode_tps_with_q8: Option<f64>,
    /// Likewise.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub predicted_prefill_tps_with_q8: Option<f64>,
    /// The most tokens of a prompt that one step reads.
    #[serde(default = "default_chunk")]
    pub prefill_chunk: usize,
    /// Up to so many tokens are read in short chunks.
    #[serde(default = "default_chunk")]
    pub long_chunks_above: usize,
    /// What decoding is predicted to spend the most time waiting for, in words.
    pub bottleneck: String,
    /// Longer contexts whose caches the cards could hold, each with the speed of decoding that is predicted then.
    pub longer_contexts: Vec<(usize, f64)>,
    /// The weights that decoding one token reads, on all devices together.
    pub decode_bytes_per_token: u64,
    /// Those among them that the CPU reads, apart from experts that a GPU's cache misses.
    pub cpu_bytes_per_token: u64,
    /// Those that cross a link, likewise.
    pub link_bytes_per_token: u64,
    /// The KL budget, if there is one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub max_kl: Option<f64>,
    /// The mean KL from the whole model, on held-out text of the profile. A dry run measures nothing.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub measured_kl: Option<f64>,
    /// The share of the CPU's cold bytes that decoding read on that text.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub measured_read_fraction: Option<f64>,
    pub layers: Vec<LayerSummary>,
    #[serde(default)]
    pub stated: Stated,
}

/// What reads the model's images, or its texts if it embeds or ranks them.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct EncoderSummary {
    pub name: String,
    /// Where it runs: `cpu`, `gpu0` and so on.
    pub device: String,
    /// Its weights that stay in the file, which are read for each step.
    pub mapped_bytes: u64,
    /// The most of the model's memory on that GPU that it borrows while it runs.
    pub borrowed_bytes: u64,
}

/// What guesses tokens for the model.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct DrafterSummary {
    pub name: String,
    /// The guesses in a round that are predicted to be fastest, or 0 if the plan leaves the drafter out.
    pub tokens: usize,
    /// It guesses among so many of the first tokens.
    pub vocabulary: usize,
    /// The share of guesses that the plan takes to be right.
    pub assumed_acceptance: f64,
    /// What that would multiply the speed of decoding by.
    pub predicted_gain: f64,
}

/// The options that were not left to the planner, so that compiling the artifact again can keep them.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Stated {
    pub context: Option<usize>,
    pub parallel: Option<usize>,
    pub hot_fraction: Option<f64>,
    pub no_stream: bool,
    /// In bytes.
    pub ram: Option<u64>,
    /// As its flag spells it, like the next.
    pub split: Option<String>,
    pub predictor: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub image_tokens: Option<usize>,
}

/// What is predicted for reading a prompt of so many tokens, and for the reply after it.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Speeds {
    pub tokens: usize,
    pub prefill_tps: f64,
    pub decode_tps: f64,
}

impl Summary {
    /// Between two lengths of prompt, the time for a token is taken to change evenly.
    pub fn predicted_for(&self, tokens: usize) -> Speeds {
        let known = &self.predicted_by_prompt;
        let after = known.partition_point(|speeds| speeds.tokens < tokens);
        let (Some(low), Some(high)) = (known.get(after.saturating_sub(1)), known.get(after).or(known.last())) else {
            return Speeds { tokens, prefill_tps: self.predicted_prefill_tps, decode_tps: self.predicted_decode_tps };
        };
        let share =
            (tokens.saturating_sub(low.tokens) as f64 / high.tokens.saturating_sub(low.tokens).max(1) as f64).min(1.0);
        let between = |of: fn(&Speeds) -> f64| 1.0 / ((1.0 - share) / of(low) + share / of(high));
        Speeds {
            tokens,
            prefill_tps: between(|speeds| speeds.prefill_tps),
            decode_tps: between(|speeds| speeds.decode_tps),
        }
    }
}

fn default_chunk() -> usize {
    512
}

fn default_kv() -> String {
    "f16".into()
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct GpuSummary {
    pub name: String,
    /// The least compute capability that runs the kernels, such as `sm_61`. Under Vulkan, `vulkan` or `lavapipe`.
    pub architecture: String,
    pub budget_bytes: u64,
    pub planned_bytes: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LayerSummary {
    pub layer: usize,
    /// Where attention runs: `cpu`, `gpu0` and so on.
    pub device: String,
    /// What the fields below count: `neurons` or `experts`.
    pub unit: String,
    pub total: usize,
    /// Those resident on a GPU, or without one those that a budget never skips. Experts only start out so.
    pub hot: Vec<Range<usize>>,
    /// How many cross the link for each decoded token.
    pub streamed: usize,
}
