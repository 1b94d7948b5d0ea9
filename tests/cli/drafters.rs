//! Choosing a drafter, and the commands that check and time one.

use models::synthetic::{Spec, write_gguf};

use crate::sandbox::{Sandbox, spec};

fn hybrid() -> Spec {
    Spec { architecture: "qwen35", layers: 8, key_heads: 1, value_heads: 2, state_width: 32, drafts: true, ..spec() }
}

fn rows(sandbox: &Sandbox, artifact: &str) -> serde_json::Value {
    sandbox.json(&format!("powerinfer logits {artifact} --tokens 1,2,3,4,5,6,7,8,9,10 --draft"))
}

#[test]
fn a_block_is_taken_from_the_model_s_file_or_from_one_beside_it() {
    let sandbox = Sandbox::new();
    hybrid().write(sandbox.path("whole.gguf")).unwrap();
    Spec { drafts: false, ..hybrid() }.write(sandbox.path("m-Q8_0.gguf")).unwrap();
    let compile =
        |line: &str| sandbox.json(&format!("powerinfer-compile {line} --target cpu --json"))["drafter"].take();
    assert!(compile("m-Q8_0.gguf").is_null());
    sandbox.fails("powerinfer logits m-Q8_0.pinfer --tokens 1,2 --draft", &["no drafter", "--draft"]);
    sandbox.fails("powerinfer-compile m-Q8_0.gguf --target cpu --draft always", &["no drafter"]);

    let mut block = hybrid().tensors().unwrap();
    block.retain(|tensor| tensor.name.starts_with("blk.8.") || !tensor.name.starts_with("blk."));
    write_gguf(&sandbox.path("mtp-m-F16.gguf"), &hybrid().metadata().unwrap(), &block).unwrap();
    sandbox.write("mtp-Q4_0.gguf", "a smaller file, which names no model");
    assert_eq!(compile("m-Q8_0.gguf")["name"], "mtp-m-F16.gguf");
    assert!(compile("whole.gguf")["tokens"].as_u64().unwrap() > 0);
    assert_eq!(rows(&sandbox, "whole.pinfer").as_array().unwrap().len(), 9);
    assert_eq!(rows(&sandbox, "whole.pinfer"), rows(&sandbox, "m-Q8_0.pinfer"));
    assert!(compile("whole.pinfer --draft none -o bare.pinfer").is_null());
    compile("bare.pinfer --draft mtp-m-F16.gguf -o again.pinfer");
    assert_eq!(rows(&sandbox, "again.pinfer"), rows(&sandbox, "whole.pinfer"));
    assert_eq!(compile("bare.pinfer --draft whole.gguf -o again.pinfer")["name"], "the model's own block");
    assert_eq!(rows(&sandbox, "again.pinfer"), rows(&sandbox, "whole.pinfer"));
    Spec { layers: 4, ..hybrid() }.write(sandbox.path("small.gguf")).unwrap();
    assert_eq!(compile("bare.pinfer --draft small.gguf --dry-run")["name"], "small.gguf");

    sandbox.fails("powerinfer-compile mtp-m-F16.gguf --target cpu", &["draft model", "--draft"]);
    sandbox.fails("powerinfer-compile model.gguf --target cpu --draft mtp-m-F16.gguf", &["qwen35", "llama"]);
    sandbox.write("mtp-m-F16.gguf", "GGUF");
    let (status, _, log) = sandbox.run("powerinfer-compile m-Q8_0.gguf --target cpu");
    assert!(status == Some(0) && log.contains("is not used") && log.contains("mtp-m-F16.gguf"), "{log}");
}

#[test]
fn a_small_model_stays_in_the_artifact_and_another_vocabulary_is_refused() {
    let sandbox = Sandbox::new();
    Spec { width: 32, layers: 1, ..spec() }.write(sandbox.path("small.gguf")).unwrap();
    Spec { vocabulary: 352, ..spec() }.write(sandbox.path("other.gguf")).unwrap();
    sandbox.fails("powerinfer-compile model.gguf --target cpu --draft other.gguf", &["other.gguf", "vocabulary"]);
    sandbox.fails("powerinfer-compile model.gguf --target cpu --draft ./missing.gguf", &["missing.gguf"]);
    sandbox.succeeds("powerinfer-compile model.gguf --target cpu --draft small.gguf");
    sandbox.succeeds("powerinfer-compile model.pinfer --migrate -o again.pinfer");
    assert_eq!(rows(&sandbox, "again.pinfer"), rows(&sandbox, "model.pinfer"));

    let speeds = sandbox.json("powerinfer bench again.pinfer --prompt 40 --generate 4 --draft-tokens 3 --json");
    assert!(speeds["draft_tokens"] == 3 && speeds["round_cost"].as_f64() > speeds["drafting_cost"].as_f64());
    assert_eq!(sandbox.run("powerinfer bench again.pinfer --draft-tokens 8").0, Some(2));
}

#[test]
fn a_listed_name_gives_its_files_as_the_drafter_and_bench_says_what_guessed() {
    let sandbox = Sandbox::new();
    Spec { width: 32, layers: 1, ..spec() }.write(sandbox.path("small.gguf")).unwrap();
    sandbox.succeeds("powerinfer pull small.gguf --target cpu");
    sandbox.succeeds("powerinfer-compile model.gguf --target cpu --draft small.gguf");
    sandbox.succeeds("powerinfer-compile model.gguf --target cpu --draft small -o named.pinfer");
    assert!(sandbox.read("named.pinfer") == sandbox.read("model.pinfer"));
    sandbox.fails("powerinfer-compile model.gguf --target cpu --draft named.pinfer", &["compiled already", "GGUF"]);
    std::fs::remove_file(sandbox.path("small.gguf")).unwrap();
    sandbox.fails("powerinfer-compile model.gguf --target cpu --draft small", &["small", "are gone", "GGUF"]);

    sandbox.write("text", "one two");
    let bench = |model: &str| sandbox.succeeds(&format!("powerinfer bench {model} --text text --raw --generate 4"));
    assert!(bench("named.pinfer").contains("from small.gguf and repeats"));
    assert!(bench("small").contains("from repeats alone"));
}
