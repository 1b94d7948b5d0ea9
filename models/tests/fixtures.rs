//! Holds the readers and the reference to outside results, in the folder that `POWERINFER_FIXTURES` names.

use std::collections::BTreeMap;
use std::path::PathBuf;

use powerinfer_models::gguf::Gguf;
use powerinfer_models::synthetic::{NewTensor, write_gguf};
use powerinfer_models::{Model, Quant, WeightType, imatrix, reference};

const TOKENS: &str = "tokenizer.ggml.tokens";
const KINDS: &str = "tokenizer.ggml.token_type";

fn fixture(name: &str) -> PathBuf {
    PathBuf::from(std::env::var_os("POWERINFER_FIXTURES").expect("POWERINFER_FIXTURES names the fixtures")).join(name)
}

#[test]
#[ignore = "needs POWERINFER_FIXTURES"]
fn every_type_matches_the_fixture_exactly() {
    let files = ["quant-blocks.gguf", "quant-blocks-small.gguf"].map(|name| Gguf::open(&fixture(name)).unwrap());
    for kind in WeightType::ALL.iter().filter(|kind| kind.name != "F32") {
        let file = files.iter().find(|file| file.tensor(kind.name).is_ok()).unwrap();
        let (blocks, values) = (file.tensor(kind.name).unwrap(), file.tensor(&format!("{}.f32", kind.name)).unwrap());
        assert_eq!((blocks.weight_type.name, blocks.rows, blocks.cols), (kind.name, 4, 768));
        assert!(blocks.read_floats() == values.read_floats(), "{} differs", kind.name);
    }
}

#[test]
#[ignore = "needs POWERINFER_FIXTURES"]
fn reference_matches_the_fixture_logits() {
    #[derive(serde::Deserialize)]
    struct Stored {
        tokens: Vec<u32>,
        logits: BTreeMap<usize, Vec<f32>>,
    }
    let families = [
        "gemma3",
        "gemma4-dense",
        "gemma4-moe",
        "gemma4-ple",
        "glm47flash",
        "gpt-oss",
        "gpt-oss-ramp",
        "granite",
        "lfm2moe",
        "mistral3",
        "qwen4exp",
        "qwen4exp.unmerged",
    ];
    let trained = ["llama", "qwen3", "qwen3moe", "qwen35moe"].map(|name| format!("tiny-{name}"));
    for name in trained.into_iter().chain(families.map(|name| format!("families/tiny-{name}"))) {
        let model = Model::open(&fixture(&format!("{name}.gguf")), Quant::default()).unwrap();
        let stored = std::fs::read(fixture(&format!("{}.logits.json", name.trim_end_matches(".unmerged")))).unwrap();
        let stored: Stored = serde_json::from_slice(&stored).unwrap();
        let ours = reference::logits(&model, &stored.tokens);
        let kls: Vec<f64> = stored.logits.iter().map(|(&position, row)| reference::kl(row, &ours[position])).collect();
        let (mean, worst) = (kls.iter().sum::<f64>() / kls.len() as f64, kls.iter().copied().fold(0.0, f64::max));
        println!("{name}: mean KL {mean:.1e}, worst {worst:.1e}");
        assert!(mean < 1e-5 && worst < 1e-4, "{name}: mean {mean}, worst {worst}");
    }
}

#[test]
#[ignore = "needs POWERINFER_FIXTURES"]
fn fixture_imatrix_has_a_value_for_every_input_column() {
    let model = Model::open(&fixture("tiny-llama.gguf"), Quant::default()).unwrap();
    let imatrix = imatrix::read(&fixture("tiny-llama.imatrix.gguf")).unwrap();
    for tensor in model.graph.tensors.iter().filter(|tensor| tensor.name.starts_with("blk.") && tensor.rows > 1) {
        let values = imatrix.mean_squares(&tensor.name).unwrap();
        assert_eq!(values.len(), tensor.cols);
        assert!(values.iter().any(|&value| value > 0.0));
    }
}

#[test]
#[ignore = "needs POWERINFER_FIXTURES"]
fn fixture_imatrix_counts_four_experts_for_each_token() {
    let imatrix = imatrix::read(&fixture("tiny-qwen3moe.imatrix.gguf")).unwrap();
    let file = Gguf::open(&fixture("tiny-qwen3moe.imatrix.gguf")).unwrap();
    let tokens = file.tensor("blk.0.attn_q.weight.counts").unwrap().read_floats()[0];
    let counts = imatrix.counts("blk.0.ffn_down_exps.weight").unwrap();
    assert_eq!(counts.len(), 16);
    assert!((counts.iter().sum::<f32>() / tokens - 4.0).abs() < 0.01);
    assert_eq!(imatrix.counts("blk.0.attn_q.weight"), None);
}

#[test]
#[ignore = "needs POWERINFER_FIXTURES"]
fn the_gemma_fixture_reads_the_same_as_google_would_write_it() {
    let path = fixture("families/tiny-gemma3.gguf");
    let (usual, file) = (Model::open(&path, Quant::default()).unwrap(), Gguf::open(&path).unwrap());
    let mut metadata = file.metadata.clone();
    metadata.insert("gemma3.mm.tokens_per_image", 256);
    metadata.insert("gemma3.vision.block_count", 27);
    metadata.remove("tokenizer.ggml.add_space_prefix");
    let (mut tokens, mut kinds) = (metadata.strings(TOKENS).unwrap().to_vec(), metadata.integers(KINDS).unwrap());
    (tokens[9], kinds[9]) = ("<start_of_turn>".into(), 1);
    metadata.insert(TOKENS, tokens);
    metadata.insert(KINDS, kinds);
    let widened = |name: &str| {
        let tensor = file.tensor(name).unwrap();
        NewTensor { dimensions: vec![tensor.cols, tensor.rows], ..NewTensor::vector(name, &tensor.read_floats()) }
    };
    let copy = tempfile::NamedTempFile::new().unwrap();
    write_gguf(copy.path(), &metadata, &Vec::from_iter(file.tensor_names().map(widened))).unwrap();
    let model = Model::open(copy.path(), Quant::default()).unwrap();
    assert_eq!(model.graph.entries, usual.graph.entries);
    assert_eq!(model.metadata.boolean("tokenizer.ggml.add_space_prefix"), Some(false));
    assert_eq!(model.metadata.integers(KINDS).unwrap()[9], 3);
}
