//! Opens generated safetensors folders, and holds them to GGUF files of the same weights.

use std::fs;

use powerinfer_models::synthetic::{NewTensor, Spec};
use powerinfer_models::{Model, ModelError, Quant, reference};
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::{Value as Json, json};
use tempfile::TempDir;

const TOKENS: [u32; 5] = [5, 258, 17, 101, 5];

const RENAMES: &[(&str, &str)] = &[
    ("blk.", "model.layers."),
    ("token_embd", "model.embed_tokens"),
    ("output_norm", "model.norm"),
    ("attn_norm", "input_layernorm"),
    ("ffn_norm", "post_attention_layernorm"),
    ("attn_q_norm", "self_attn.q_norm"),
    ("attn_k_norm", "self_attn.k_norm"),
    ("attn_q.", "self_attn.q_proj."),
    ("attn_k.", "self_attn.k_proj."),
    ("attn_v.", "self_attn.v_proj."),
    ("attn_output", "self_attn.o_proj"),
    ("ffn_gate", "mlp.gate_proj"),
    ("ffn_up", "mlp.up_proj"),
    ("ffn_down", "mlp.down_proj"),
    ("output.", "lm_head."),
];

/// A model in two shards, whose FFN is not a whole number of blocks wide.
struct Folder {
    spec: Spec,
    root: TempDir,
}

impl Folder {
    fn new(architecture: &'static str, tied: bool) -> Self {
        let sizes = Spec { width: 64, ffn: 72, head_width: 8, vocabulary: 260, ..Spec::default() };
        let spec = Spec { architecture, tied, types: vec!["F32"], ..sizes };
        let folder = Self { spec, root: tempfile::tempdir().unwrap() };
        let tensors: Vec<_> = folder.spec.tensors().unwrap().into_iter().map(|one| folder.unconverted(one)).collect();
        let mut index = json!({});
        for (file, tensors) in [("1.safetensors", &tensors[..7]), ("2.safetensors", &tensors[7..])] {
            let views = tensors.iter().map(|tensor| {
                index["weight_map"][&tensor.name] = file.into();
                (&tensor.name, TensorView::new(Dtype::F32, tensor.dimensions.clone(), &tensor.data).unwrap())
            });
            folder.write(file, safetensors::serialize(views, None).unwrap());
        }
        folder.merge("model.safetensors.index.json", index);
        folder.merge(
            "config.json",
            json!({
                "model_type": architecture, "hidden_size": 64, "intermediate_size": 72, "num_hidden_layers": 2,
                "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8, "rms_norm_eps": 1e-5,
                "max_position_embeddings": 4096, "tie_word_embeddings": tied, "bos_token_id": 3,
            }),
        );
        folder.merge(
            "tokenizer.json",
            json!({
                "added_tokens": [{"id": 3, "content": "<end>", "special": true}, {"id": 4, "content": "<think>"}],
                "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": false},
                "model": {"vocab": {"a": 0, "b": 1, "ab": 2}, "merges": [["a", "b"]]},
            }),
        );
        folder
    }

    /// Undoes what the GGUF converter does to a tensor's name, shape and rows.
    fn unconverted(&self, mut tensor: NewTensor) -> NewTensor {
        if self.spec.architecture == "llama" && ["attn_q.", "attn_k."].iter().any(|part| tensor.name.contains(part)) {
            let rows: Vec<&[u8]> = tensor.data.chunks(4 * self.spec.width).collect();
            tensor.data = rows
                .chunks(8)
                .flat_map(|head| [0, 2, 4, 6, 1, 3, 5, 7].map(|row| head[row]))
                .flatten()
                .copied()
                .collect();
        }
        tensor.name = RENAMES.iter().fold(tensor.name, |name, (from, to)| name.replace(from, to));
        tensor.dimensions.reverse();
        tensor
    }

    fn write(&self, name: &str, bytes: impl AsRef<[u8]>) {
        fs::write(self.root.path().join(name), bytes).unwrap();
    }

    /// Sets top-level keys of a JSON file.
    fn merge(&self, name: &str, keys: Json) -> &Self {
        let old = fs::read(self.root.path().join(name));
        let mut whole = old.map_or(json!({}), |bytes| serde_json::from_slice(&bytes).unwrap());
        whole.as_object_mut().unwrap().extend(keys.as_object().unwrap().clone());
        self.write(name, whole.to_string());
        self
    }

    fn open(&self, quant: Quant) -> Result<Model, ModelError> {
        Model::open(self.root.path(), quant)
    }

    #[track_caller]
    fn assert_refused(&self, words: &str) {
        let message = self.open(Quant::F32).unwrap_err().to_string();
        assert!(message.contains(words), "{message}");
    }
}

fn worst_kl(expected: &Model, found: &Model) -> f64 {
    let [expected, found] = [expected, found].map(|model| reference::logits(model, &TOKENS));
    expected.iter().zip(&found).map(|(a, b)| reference::kl(a, b)).fold(0.0, f64::max)
}

#[test]
fn a_folder_computes_what_its_gguf_does() {
    for (architecture, tied) in [("llama", false), ("qwen2", true), ("qwen3", false)] {
        let folder = Folder::new(architecture, tied);
        let path = folder.root.path().join("model.gguf");
        folder.spec.write(&path).unwrap();
        let kl = worst_kl(&Model::open(&path, Quant::F32).unwrap(), &folder.open(Quant::F32).unwrap());
        assert!(kl < 1e-9, "{architecture}: {kl}");
    }
}

#[test]
fn a_stored_output_is_used_whatever_the_config_says() {
    let folder = Folder::new("llama", false);
    let graph = folder.merge("config.json", json!({"tie_word_embeddings": true})).open(Quant::F32).unwrap().graph;
    assert_eq!(graph.tensors.last().unwrap().name, "output.weight");
}

#[test]
fn each_quant_costs_what_its_bits_allow() {
    let folder = Folder::new("qwen2", false);
    let exact = folder.open(Quant::F32).unwrap();
    for quant in Quant::ALL {
        let bound = match quant {
            Quant::F32 | Quant::F16 => 1e-5,
            Quant::Bf16 | Quant::Q8_0 | Quant::Usual => 1e-3,
            Quant::Q5_0 | Quant::Q5_1 => 0.03,
            Quant::Q4_0 | Quant::Q4_1 => 0.12,
        };
        let kl = worst_kl(&exact, &folder.open(quant).unwrap());
        assert!(kl < bound, "{quant}: {kl}");
    }
}

#[test]
fn vectors_odd_widths_and_the_output_keep_their_precision() {
    let graph = Folder::new("llama", true).open(Quant::Q4_0).unwrap().graph;
    let type_of = |name: &str| &*graph.tensors.iter().find(|tensor| tensor.name.contains(name)).unwrap().type_name;
    assert_eq!(["ffn_up", "ffn_down", "ffn_norm", "token_embd"].map(type_of), ["Q4_0", "F32", "F32", "Q8_0"]);
}

#[test]
fn llama3_scaling_slows_only_the_long_waves() {
    let scaling = json!({
        "rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
        "original_max_position_embeddings": 1024,
    });
    let model = Folder::new("llama", true).merge("config.json", json!({ "rope_scaling": scaling })).open(Quant::F32);
    // The third pair turns 1.63 times in 1,024 positions, so 21% of it is kept and the rest is divided by 8.
    for (found, expected) in
        model.unwrap().graph.rotaries[0].frequencies.iter().zip([1.0, 0.1, 0.003_086_76, 0.000_125])
    {
        assert!((found / expected - 1.0).abs() < 1e-5, "{found} is not {expected}");
    }
}

#[test]
fn only_the_layers_that_use_a_window_have_one() {
    for (architecture, keys, window) in [
        ("qwen2", json!({"sliding_window": 100, "use_sliding_window": false}), None),
        ("qwen2", json!({"sliding_window": 100, "use_sliding_window": true, "max_window_layers": 9}), None),
        ("qwen2", json!({"sliding_window": 100, "use_sliding_window": true, "max_window_layers": 0}), Some(100)),
        ("llama", json!({"sliding_window": 100, "model_type": "mistral"}), Some(100)),
    ] {
        let graph = Folder::new(architecture, true).merge("config.json", keys).open(Quant::F32).unwrap().graph;
        assert_eq!((graph.max_context, graph.stores[0].window()), (4096, window));
    }
}

#[test]
fn the_tokenizer_template_and_sampling_get_gguf_keys() {
    let folder = Folder::new("llama", true);
    folder.merge("tokenizer_config.json", json!({"eos_token": {"content": "<end>"}, "chat_template": "older"}));
    folder.merge("generation_config.json", json!({"eos_token_id": [3, 4], "temperature": 0.6, "top_k": 20}));
    folder.write("chat_template.jinja", "newer");
    let metadata = folder.open(Quant::F32).unwrap().metadata;
    let key = |name: &str| format!("tokenizer.ggml.{name}");
    assert_eq!(["model", "pre"].map(|name| metadata.string(&key(name)).unwrap()), ["gpt2", "gpt-2"]);
    assert_eq!(metadata.strings(&key("tokens")).unwrap()[2..6], ["ab", "<end>", "<think>", "[PAD5]"]);
    assert_eq!(metadata.integers(&key("token_type")).unwrap()[2..6], [1, 3, 4, 5]);
    assert_eq!(metadata.strings(&key("merges")).unwrap(), ["a b"]);
    assert_eq!(["bos", "eos"].map(|end| metadata.integer(&key(&format!("{end}_token_id"))).unwrap()), [3, 3]);
    assert_eq!(metadata.integers(&key("eos_token_ids")).unwrap(), [3, 4]);
    assert_eq!(metadata.boolean(&key("add_bos_token")), Some(false));
    assert_eq!(metadata.string("tokenizer.chat_template"), Some("newer"));
    assert_eq!(["temp", "top_k"].map(|name| metadata.float(&format!("general.sampling.{name}")).unwrap()), [0.6, 20.0]);
}

#[test]
fn a_generation_config_is_honoured_however_it_was_typed() {
    let read = |file: &str, settings| {
        let folder = Folder::new("llama", true);
        folder.merge(file, settings);
        let metadata = folder.open(Quant::F32).map_err(|error| error.to_string())?.metadata;
        Ok::<_, String>((metadata.float("general.sampling.temp"), metadata.integer("general.sampling.top_k")))
    };
    let own = "generation_config.json";
    assert_eq!(read(own, json!({"do_sample": false, "temperature": 0.7})), Ok((Some(0.0), None)));
    assert_eq!(read(own, json!({"do_sample": "True", "temperature": "0.5", "top_k": "3"})), Ok((Some(0.5), Some(3))));
    assert_eq!(read("config.json", json!({"temperature": 0.5, "top_k": 3.0})), Ok((Some(0.5), Some(3))));
    assert!(read(own, json!({"top_p": "95%"})).unwrap_err().contains("`top_p` in generation_config.json"));
}

#[test]
fn a_tokenizers_normaliser_gets_a_key() {
    for (normalizer, composes) in [(json!({"type": "NFC"}), true), (json!(null), false)] {
        let folder = Folder::new("llama", true);
        folder.merge("tokenizer.json", json!({"normalizer": normalizer}));
        let metadata = folder.open(Quant::F32).unwrap().metadata;
        assert_eq!(metadata.boolean("tokenizer.ggml.normalizer.nfc"), Some(composes));
    }
}

#[test]
fn sentencepiece_comes_from_either_file() {
    let folder = Folder::new("llama", true);
    let vocab = json!({"<unk>": 0, "<0x41>": 1, "ab": 2, "ba": 3});
    folder.merge(
        "tokenizer.json",
        json!({
            "added_tokens": [],
            "pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": false},
            "model": {"vocab": vocab, "merges": ["b a", "a b"], "byte_fallback": true, "unk_token": "<unk>"},
        }),
    );
    let metadata = folder.open(Quant::F32).unwrap().metadata;
    assert_eq!(metadata.string("tokenizer.ggml.model"), Some("llama"));
    assert_eq!(metadata.integers("tokenizer.ggml.token_type").unwrap()[..4], [2, 6, 1, 1]);
    assert_eq!(metadata.floats("tokenizer.ggml.scores").unwrap()[2..4], [-1.0, 0.0]);

    // A control piece "s", a piece "x" that scores -2, the BPE algorithm, and no change to spaces.
    let model = b"\x0a\x05\x0a\x01s\x18\x03\x0a\x08\x0a\x01x\x15\0\0\0\xc0\x12\x02\x18\x02\x1a\x04\x18\0\x20\0";
    folder.write("tokenizer.model", model);
    let metadata = folder.open(Quant::F32).unwrap().metadata;
    assert_eq!(metadata.strings("tokenizer.ggml.tokens").unwrap()[..2], ["s", "x"]);
    assert_eq!(metadata.integers("tokenizer.ggml.token_type").unwrap()[..2], [3, 1]);
    assert_eq!(metadata.floats("tokenizer.ggml.scores").unwrap()[1], -2.0);
    assert_eq!(metadata.boolean("tokenizer.ggml.add_space_prefix"), Some(false));
    folder.write("tokenizer.model", &model[..10]);
    folder.assert_refused("not a SentencePiece model");
}

#[test]
fn what_is_not_understood_is_named() {
    for (file, keys, words) in [
        ("config.json", json!({"model_type": "gemma"}), "\"gemma\" is not supported"),
        ("config.json", json!({"hidden_act": "gelu"}), "hidden_act"),
        ("config.json", json!({"architectures": ["LlamaForSequenceClassification"]}), "SequenceClassification"),
        ("config.json", json!({"quantization_config": {"quant_method": "awq"}}), "awq"),
        ("config.json", json!({"rope_scaling": {"type": "dynamic", "factor": 2}}), "dynamic"),
        ("config.json", json!({"rope_parameters": {"type": "yarn", "factor": 2, "mscale": 1}}), "mscale"),
        ("config.json", json!({"num_attention_heads": 0}), "num_attention_heads"),
        ("config.json", json!({"num_hidden_layers": 1}), "blk.1."),
        ("config.json", json!({"tie_word_embeddings": false}), "lm_head.weight is missing"),
        ("tokenizer.json", json!({"pre_tokenizer": {"type": "Whitespace"}}), "Whitespace"),
        ("tokenizer.json", json!({"normalizer": {"type": "Lowercase"}}), "Lowercase"),
        ("model.safetensors.index.json", json!({"weight_map": {"a": "../x"}}), "does not list files of this folder"),
    ] {
        Folder::new("llama", true).merge(file, keys).assert_refused(words);
    }
}

#[test]
fn a_damaged_or_missing_shard_is_named() {
    let folder = Folder::new("llama", true);
    let path = folder.root.path().join("2.safetensors");
    let bytes = fs::read(&path).unwrap();
    folder.write("2.safetensors", &bytes[..bytes.len() - 1]);
    folder.assert_refused("2.safetensors is truncated");
    folder.write("2.safetensors", "version https://git-lfs.github.com/spec/v1");
    folder.assert_refused("2.safetensors is a Git LFS pointer");
    fs::remove_file(path).unwrap();
    folder.assert_refused("2.safetensors, a part of this model, is missing");
}
