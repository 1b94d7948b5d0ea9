//! Each thing that goes wrong gets one message, and loses nothing.

use std::time::Duration;

use models::synthetic::{Spec, write_imatrix};

use crate::sandbox::{Sandbox, spec};

fn replaced(bytes: &[u8], old: &[u8], new: &[u8]) -> Vec<u8> {
    let at = bytes.windows(old.len()).position(|window| window == old).unwrap();
    [&bytes[..at], new, &bytes[at + old.len()..]].concat()
}

#[test]
fn a_bad_model_is_named() {
    let sandbox = Sandbox::new();
    let (model, compile) = (sandbox.read("model.gguf"), "powerinfer-compile bad.gguf --target cpu");
    sandbox.fails(compile, &["bad.gguf"]);
    sandbox.write("bad.gguf", &model[..model.len() - 100]);
    sandbox.fails(compile, &["truncated"]);
    sandbox.write("bad.gguf", "<!DOCTYPE html><html>Not found</html>");
    sandbox.fails(compile, &["bad.gguf", "page"]);
    sandbox.write("bad.gguf", replaced(&model, b"\x05\0\0\0\0\0\0\0llama", b"\x05\0\0\0\0\0\0\0mamba"));
    sandbox.fails(compile, &["mamba", "qwen3"]);
    // A tensor's entry ends with its rows, its type and its offset.
    let rows = 320u64.to_le_bytes();
    sandbox.write(
        "bad.gguf",
        replaced(&model, &[&rows[..], &8u32.to_le_bytes()].concat(), &[&rows[..], &43u32.to_le_bytes()].concat()),
    );
    sandbox.fails(compile, &["F8_E4M3", "Q4_K_M"]);
    assert!(!sandbox.path("bad.pinfer").exists());
}

#[test]
fn a_bad_artifact_is_named() {
    let sandbox = Sandbox::compiled();
    let (artifact, serve) = (sandbox.read("model.pinfer"), "powerinfer-serve bad.pinfer --port 0");
    sandbox.fails("powerinfer-serve model.gguf --port 0", &["is a model", "powerinfer-compile"]);
    sandbox.write("bad.pinfer", "something else");
    sandbox.fails(serve, &["not a PowerInfer artifact"]);
    for len in [20, 100, artifact.len() - 1] {
        sandbox.write("bad.pinfer", &artifact[..len]);
        sandbox.fails(serve, &["truncated"]);
    }
    // The version, the manifest, the code and the weights.
    for (at, phrase) in [(8, "upgrade"), (60, "manifest"), (65_600, "program"), (artifact.len() - 1, "weights")] {
        let mut flipped = artifact.clone();
        flipped[at] ^= 16;
        sandbox.write("bad.pinfer", flipped);
        sandbox.fails(serve, &[phrase]);
    }
}

#[test]
fn a_missing_llvm_or_gpu_is_named() {
    let sandbox = Sandbox::new();
    sandbox
        .fails("POWERINFER_LLVM=/none/llc powerinfer-compile model.gguf --target 1050ti", &["needs LLVM", "/none/llc"]);
    sandbox.succeeds("POWERINFER_LLVM=/none/llc powerinfer-compile model.gguf --target cpu");
    sandbox.succeeds("powerinfer-compile model.gguf --target 1050ti");
    sandbox.fails("powerinfer-serve model.pinfer --port 0", &["compiled for 1050ti", "NVIDIA driver", "--target cpu"]);
}

#[test]
fn a_prompt_past_the_context_is_named() {
    let sandbox = Sandbox::compiled();
    sandbox.fails("powerinfer run model.pinfer --raw -p 1234567890 --ctx 8", &["10 tokens", "8", "--ctx"]);
    sandbox.fails("powerinfer logits model.pinfer --tokens 1,2,3 --ctx 2", &["3 tokens", "--ctx"]);
    sandbox.fails("powerinfer run model.pinfer -p a --ctx 5000", &["4096", "--ctx"]);
}

#[test]
fn a_profile_of_another_model_is_refused() {
    let sandbox = Sandbox::new();
    write_imatrix(sandbox.path("imatrix"), &[("blk.0.ffn_down.weight", vec![1.0; 64])]).unwrap();
    sandbox.fails(
        "powerinfer-compile model.gguf --target cpu --profile imatrix",
        &["not a profile of this model", "64", "320"],
    );
}

#[test]
fn a_wrong_call_exits_with_2() {
    let sandbox = Sandbox::new();
    for line in [
        "powerinfer",
        "powerinfer-serve",
        "powerinfer-compile model.gguf --hot-fraction 2",
        "powerinfer logits a --tokens x",
    ] {
        assert_eq!(sandbox.run(line).0, Some(2), "{line}");
    }
}

#[test]
#[cfg_attr(windows, ignore = "needs ulimit")]
fn a_full_disk_leaves_what_was_there() {
    let sandbox = Sandbox::compiled();
    let before = sandbox.read("model.pinfer");
    // A limit on file size stands in for it.
    sandbox.fails("trap '' XFSZ; ulimit -f 64; powerinfer-compile model.gguf --target cpu", &["disk is full", "needs"]);
    assert!(sandbox.read("model.pinfer") == before && sandbox.names_in(".") == ["model.gguf", "model.pinfer"]);
}

#[test]
fn a_failed_compile_leaves_what_was_there() {
    let sandbox = Sandbox::compiled();
    let (before, model) = (sandbox.read("model.pinfer"), sandbox.read("model.gguf"));
    sandbox.fails("powerinfer-compile model.gguf --target cpu -o model.gguf", &["not an artifact"]);
    // The last weights are found to be NaN only once the rest is written.
    sandbox.write("nan.gguf", [&model[..model.len() - 256], &[0xff; 256]].concat());
    sandbox.fails("powerinfer-compile nan.gguf --target cpu -o model.pinfer", &["NaN"]);
    assert!(sandbox.read("model.pinfer") == before && sandbox.read("model.gguf") == model);
    // A draft with a name has a note there.
    sandbox.succeeds("test ! -e cache || rmdir cache/drafts cache");
    assert_eq!(sandbox.names_in("."), ["model.gguf", "model.pinfer", "nan.gguf"]);
}

#[test]
#[cfg_attr(windows, ignore = "needs /proc")]
fn a_killed_compile_leaves_what_was_there() {
    let sandbox = Sandbox::compiled();
    let before = sandbox.read("model.pinfer");
    Spec { layers: 8, width: 512, ffn: 2048, types: vec!["F16"], ..spec() }.write(sandbox.path("large.gguf")).unwrap();
    let mut child = sandbox.command("exec powerinfer-compile large.gguf --target cpu -o model.pinfer").spawn().unwrap();
    let io = format!("/proc/{}/io", child.id());
    let has_written = || std::fs::read_to_string(&io).is_ok_and(|counts| !counts.contains("wchar: 0\n"));
    while !has_written() && child.try_wait().unwrap().is_none() {
        std::thread::sleep(Duration::from_micros(200));
    }
    child.kill().unwrap();
    // On a busy machine it may finish first, and then the new artifact must be whole.
    child.wait().unwrap();
    if sandbox.read("model.pinfer") != before {
        sandbox.succeeds("powerinfer logits model.pinfer --tokens 1");
    }
    sandbox.succeeds("powerinfer cache prune; rm -rf cache");
    assert_eq!(sandbox.names_in("."), ["large.gguf", "model.gguf", "model.pinfer"]);
}

#[test]
fn a_template_that_drops_the_messages_is_refused() {
    let sandbox = Sandbox::compiled();
    sandbox.write("bad.jinja", "hello");
    sandbox
        .fails("powerinfer-serve model.pinfer --port 0 --chat-template bad.jinja", &["leaves the user's message out"]);
}

#[test]
fn a_dry_run_downloads_nothing() {
    Sandbox::new().fails("powerinfer-compile owner/repo --target cpu --dry-run", &["not downloaded", "--dry-run"]);
}
