//! Choosing an encoder of images, and what the commands do with a model that embeds.

use models::synthetic::Spec;
use models::synthetic::encoders::{Contents, Floats, bert, eyes};
use serde_json::Value;

use crate::sandbox::{Sandbox, spec};

fn hybrid() -> Spec {
    Spec { architecture: "qwen35", key_heads: 1, value_heads: 2, state_width: 32, head_width: 256, ..spec() }
}

fn encoder() -> Contents {
    eyes("qwen35", 64, Floats::F16)
}

/// It has `m-Q8_0.gguf`, and two images of one pixel.
fn sandbox() -> Sandbox {
    let sandbox = Sandbox::new();
    hybrid().write(sandbox.path("m-Q8_0.gguf")).unwrap();
    for (name, colour) in [("red.gif", b"\xff\0\0"), ("blue.gif", b"\0\0\xff")] {
        let rest = b"\0\0\0,\0\0\0\0\x01\0\x01\0\0\x02\x02\x44\x01\0;";
        sandbox.write(name, [&b"GIF89a\x01\0\x01\0\x80\0\0"[..], colour, rest].concat());
    }
    sandbox
}

fn rows(sandbox: &Sandbox, artifact: &str, image: &str) -> Value {
    sandbox.json(&format!("powerinfer logits {artifact} --tokens 1,320,320,320,320,2 --image {image}"))
}

#[test]
fn an_encoder_is_taken_from_beside_the_model_or_from_its_file_and_stays() {
    let sandbox = sandbox();
    let compile = |line: &str| sandbox.json(&format!("powerinfer-compile {line} --json"))["encoder"]["name"].take();
    assert!(compile("m-Q8_0.gguf --target cpu -o bare.pinfer").is_null());
    sandbox.fails("powerinfer logits bare.pinfer --tokens 320 --image red.gif", &["no encoder", "--mmproj"]);

    encoder().write(sandbox.path("mmproj-F16.gguf")).unwrap();
    assert_eq!(compile("m-Q8_0.gguf --target cpu --image-tokens 4 -o m.pinfer"), "mmproj-F16.gguf");
    let [red, blue] = ["red.gif", "blue.gif"].map(|image| rows(&sandbox, "m.pinfer", image));
    assert!(red[0] == blue[0] && red[5] != blue[5]);
    let text = |artifact: &str| sandbox.json(&format!("powerinfer logits {artifact} --tokens 1,2,3"));
    assert_eq!(text("m.pinfer"), text("bare.pinfer"));

    let mut bundle = Contents { metadata: hybrid().metadata().unwrap(), tensors: hybrid().tensors().unwrap() };
    bundle.tensors.extend(encoder().tensors);
    bundle.metadata.insert("qwen35.vision.attention.head_count", 4);
    bundle.metadata.insert("qwen35.vision.patch_size", 4);
    bundle.write(sandbox.path("sha256-0123")).unwrap();
    assert_eq!(compile("sha256-0123 --target cpu --image-tokens 4 -o bundled.pinfer"), "sha256-0123");
    compile("m.pinfer --migrate -o migrated.pinfer");
    compile("bare.pinfer --target cpu --mmproj mmproj-F16.gguf --image-tokens 4 -o added.pinfer");
    compile("m.pinfer --target cpu --mmproj mmproj-F16.gguf -o anew.pinfer");
    for artifact in ["anew.pinfer", "bundled.pinfer", "migrated.pinfer", "added.pinfer"] {
        assert_eq!(rows(&sandbox, artifact, "red.gif"), red, "{artifact}");
    }
    for model in ["m-Q8_0.gguf", "m.pinfer", "sha256-0123"] {
        assert!(compile(&format!("{model} --target cpu --mmproj none --dry-run")).is_null());
    }
    sandbox.succeeds("powerinfer inspect m.pinfer --html plan.html --emit code");
    sandbox.succeeds("powerinfer bench m.pinfer --prompt 8 --generate 2");
}

#[test]
fn a_cached_model_is_compiled_again_once_an_encoder_comes() {
    let sandbox = sandbox();
    sandbox.succeeds("powerinfer pull m-Q8_0.gguf --target cpu");
    encoder().write(sandbox.path("mmproj-F16.gguf")).unwrap();
    sandbox.succeeds("powerinfer pull m-Q8_0.gguf --target cpu");
    assert_eq!(sandbox.json("powerinfer inspect m-Q8_0 --json")["encoder"]["name"], "mmproj-F16.gguf");
}

#[test]
fn a_wrong_encoder_or_image_is_refused_by_name() {
    let sandbox = sandbox();
    encoder().write(sandbox.path("right.gguf")).unwrap();
    eyes("qwen35", 96, Floats::F16).write(sandbox.path("wide.gguf")).unwrap();
    eyes("gemma3", 64, Floats::F16).write(sandbox.path("gemma.gguf")).unwrap();
    for (flags, phrases) in [
        ("m-Q8_0.gguf --mmproj wide.gguf", &["wide.gguf", "width 96"][..]),
        ("m-Q8_0.gguf --mmproj gemma.gguf", &["gemma.gguf", "gemma3"]),
        ("m-Q8_0.gguf --mmproj model.gguf", &["model.gguf", "holds none"]),
        ("m-Q8_0.gguf --mmproj missing.gguf", &["missing.gguf"]),
        ("model.gguf --mmproj right.gguf", &["Qwen3.5", "llama"]),
        ("right.gguf", &["--mmproj"]),
        ("m-Q8_0.gguf --image-tokens 4", &["--image-tokens", "--mmproj"]),
        ("m-Q8_0.gguf --mmproj right.gguf --image-tokens 99999", &["--image-tokens"]),
    ] {
        sandbox.fails(&format!("powerinfer-compile {flags} --target cpu"), phrases);
    }
    encoder().write(sandbox.path("mmproj-other-F16.gguf")).unwrap();
    assert!(sandbox.run("powerinfer-compile m-Q8_0.gguf --target cpu --dry-run").2.contains("mmproj-other-F16.gguf"));
    sandbox.succeeds("powerinfer-compile m-Q8_0.gguf --mmproj right.gguf --image-tokens 4 --target cpu -o m.pinfer");
    sandbox.fails("powerinfer logits m.pinfer --tokens 1,320,320,2 --image red.gif", &["red.gif", "4 tokens"]);
    sandbox.fails("powerinfer logits m.pinfer --tokens 320,320,320,320 --image right.gguf", &["right.gguf"]);
}

#[test]
fn a_model_that_embeds_is_refused_wherever_text_is_written() {
    let sandbox = Sandbox::new();
    bert("bert", 1, Floats::F16).write(sandbox.path("bert.gguf")).unwrap();
    sandbox.write("text", "some words to read ".repeat(100));
    assert!(sandbox.succeeds("powerinfer-compile bert.gguf --target cpu").contains("96 numbers"));
    sandbox.succeeds("powerinfer-compile bert.pinfer --migrate -o again.pinfer");
    assert_eq!(sandbox.json("powerinfer inspect again.pinfer --json")["dimensions"], 96);
    for line in ["inspect bert.gguf", "inspect bert.pinfer --emit code", "tokenize bert.pinfer <text"] {
        sandbox.succeeds(&format!("powerinfer {line}"));
    }
    for line in [
        " run bert.pinfer -p hello",
        " bench bert.pinfer",
        " logits bert.pinfer --tokens 1,2",
        " eval bert.pinfer --text text",
        " profile bert.gguf --text text -o bert.profile",
        " inspect bert.pinfer --html plan.html",
    ] {
        sandbox.fails(&format!("powerinfer{line}"), &["embed"]);
    }
    sandbox.fails("powerinfer-compile bert.gguf --target cpu --draft model.gguf", &["an encoder with a drafter"]);
    sandbox.fails("powerinfer-compile model.gguf --target cpu --draft bert.gguf", &["an encoder"]);
}
