//! Gives a folder's tensors the names that GGUF has for them.

type Table = &'static [(&'static str, &'static str)];

/// Each is a module, which has a weight and perhaps a bias, or else one tensor.
const LLAMA: Table = &[
    ("embed_tokens", "token_embd"),
    ("norm", "output_norm"),
    ("lm_head", "output"),
    ("input_layernorm", "attn_norm"),
    ("self_attn.q_proj", "attn_q"),
    ("self_attn.k_proj", "attn_k"),
    ("self_attn.v_proj", "attn_v"),
    ("self_attn.o_proj", "attn_output"),
    ("self_attn.q_norm", "attn_q_norm"),
    ("self_attn.k_norm", "attn_k_norm"),
    ("post_attention_layernorm", "ffn_norm"),
    ("mlp.gate_proj", "ffn_gate"),
    ("mlp.up_proj", "ffn_up"),
    ("mlp.down_proj", "ffn_down"),
    ("mlp.gate", "ffn_gate_inp"),
    ("mlp.experts.gate_up_proj", "ffn_gate_up_exps.weight"),
    ("mlp.experts.down_proj", "ffn_down_exps.weight"),
];

/// The modules of an expert that is saved apart from the others.
const EXPERT: Table = &[
    ("gate_proj", "ffn_gate"),
    ("up_proj", "ffn_up"),
    ("down_proj", "ffn_down"),
    ("w1", "ffn_gate"),
    ("w3", "ffn_up"),
    ("w2", "ffn_down"),
];

pub struct Names {
    /// The family's, which go before Llama's.
    pub own: Table,
    /// The starts of the names of tensors that change no logit of text.
    pub spares: Vec<String>,
    /// With this, only the block that drafts is read, as the layer of this number.
    pub block: Option<usize>,
    /// With any of these, only the tensors whose names start so are read, under those names.
    pub only: &'static [&'static str],
}

/// The start of the names of that block's tensors.
const BLOCK: &str = "mtp.";

/// Without the names of the classes that wrap the language model.
fn unwrapped(name: &str) -> &str {
    ["model.", "language_model.", "model.", "bert.", "roberta.", "encoder."]
        .into_iter()
        .fold(name, |name, start| name.strip_prefix(start).unwrap_or(name))
}

fn find(table: Table, name: &str) -> Option<&'static str> {
    table.iter().find(|row| row.0 == name).map(|row| row.1)
}

impl Names {
    pub fn is_spare(&self, name: &str) -> bool {
        if !self.only.is_empty() {
            return !self.only.iter().any(|start| unwrapped(name).starts_with(start));
        }
        if self.block.is_some() {
            let name = unwrapped(name);
            return !name.starts_with(BLOCK) || name.starts_with("mtp.layers.") && !name.starts_with("mtp.layers.0.");
        }
        // Old checkpoints save this table, which `transformers` itself computes again from the config.
        name.ends_with("rotary_emb.inv_freq") || self.spares.iter().any(|start| unwrapped(name).starts_with(start))
    }

    pub fn in_gguf(&self, name: &str) -> Option<String> {
        if !self.only.is_empty() {
            return Some(unwrapped(name).into());
        }
        if let Some(layer) = self.block {
            let name = unwrapped(name);
            return Some(format!("blk.{layer}.{}", self.renamed(name.strip_prefix("mtp.layers.0.").unwrap_or(name))?));
        }
        match ["layers.", "layer."].iter().find_map(|start| unwrapped(name).strip_prefix(start)?.split_once('.')) {
            Some((layer, name)) => Some(format!("blk.{layer}.{}", self.renamed(name)?)),
            None => self.renamed(unwrapped(name)),
        }
    }

    fn renamed(&self, name: &str) -> Option<String> {
        let listed = |name| find(self.own, name).or_else(|| find(LLAMA, name));
        if let Some(tensor) = listed(name) {
            return Some(tensor.into());
        }
        let (module, role) = name.rsplit_once('.')?;
        // The first BERTs named a norm's parts so.
        let role = find(&[("gamma", "weight"), ("beta", "bias")], role).unwrap_or(role);
        Some(match module.split_once(".experts.").and_then(|(_, rest)| rest.split_once('.')) {
            Some((expert, module)) => format!("{}.{expert}.{role}", find(EXPERT, module)?),
            None => format!("{}.{role}", listed(module)?),
        })
    }
}
