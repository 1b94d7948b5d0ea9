//! `--ram`, and a target's keys for pinning and for the disk.

use models::synthetic::Spec;
use serde_json::Value;

use crate::sandbox::Sandbox;

const MIB: u64 = 1 << 20;

/// With 48 MiB of experts.
fn sandbox() -> Sandbox {
    let sandbox = Sandbox::new();
    let spec = Spec { architecture: "qwen3moe", layers: 8, width: 256, ffn: 128, experts: 16, ..Spec::default() };
    Spec { experts_used: 2, types: vec!["F32"], ..spec }.write(sandbox.path("model.gguf")).unwrap();
    sandbox
}

fn plan(sandbox: &Sandbox, host: &str, rest: &str) -> Value {
    sandbox.write("box.toml", format!("[host]\n{host}\n{rest}"));
    sandbox.json("powerinfer-compile model.gguf --target box.toml --ctx 64 --hot-fraction 0.25 --dry-run --json")
}

#[test]
fn little_ram_leaves_experts_on_disk_and_changes_no_logit() {
    let sandbox = sandbox();
    let whole = sandbox.json("powerinfer-compile model.gguf --target cpu --ctx 64 -o whole.pinfer --json");
    let ram = 128 * MIB + whole["host_bytes"].as_u64().unwrap() - 16 * MIB;
    let text = sandbox.succeeds(&format!("powerinfer-compile model.gguf --target cpu --ctx 64 --ram {ram}B"));
    assert!(text.contains("does not fit in RAM") && text.contains("a larger --ram"), "{text}");
    let short = sandbox.json("powerinfer inspect model.pinfer --json");
    assert!(whole["disk_bytes"] == 0 && short["disk_bytes"].as_u64() > Some(16 * MIB), "{short}");
    assert!(short["host_bytes"].as_u64() < Some(ram - 128 * MIB), "{short}");

    let logits = |what: &str| sandbox.succeeds(&format!("powerinfer logits {what} --tokens 1,9,4,7,30,2 --batch 1"));
    assert_eq!(logits("model.pinfer"), logits("whole.pinfer"));
    for artifact in ["model.pinfer".to_owned(), format!("whole.pinfer --ram {ram}B")] {
        let speeds = sandbox.json(&format!("powerinfer bench {artifact} --prompt 8 --generate 16 --json"));
        assert!(speeds["disk_bytes_per_token"].as_u64() > Some(0), "{speeds}");
    }
    sandbox.fails("powerinfer-compile model.gguf --target cpu --ram 64MiB", &["of RAM", "raise --ram"]);
    sandbox.fails("powerinfer logits whole.pinfer --tokens 1 --ram 64MiB", &["needs at least", "raise --ram"]);
}

#[test]
fn a_target_s_pinning_and_disk_are_priced() {
    let (sandbox, card) = (sandbox(), "[[gpu]]\nname = \"3060\"\n");
    let [all, some] = ["", "pinned = \"16MiB\""].map(|host| plan(&sandbox, host, card));
    assert!(all["pinned_bytes"].as_u64() > Some(48 * MIB) && some["pinned_bytes"].as_u64() <= Some(16 * MIB));
    assert!(some["predicted_prefill_tps"].as_f64() < all["predicted_prefill_tps"].as_f64(), "{some} {all}");

    let on = |gbps| plan(&sandbox, &format!("memory = \"190MiB\"\ndisk_gbps = {gbps}"), "");
    let [slow, fast] = [0.1, 5.0].map(on);
    assert_eq!(slow["bottleneck"], "the disk");
    assert!(slow["predicted_decode_tps"].as_f64() < fast["predicted_decode_tps"].as_f64(), "{slow} {fast}");
}

#[test]
fn the_plan_says_why_its_context_is_short() {
    let sandbox = Sandbox::new();
    Spec { layers: 8, width: 256, kv_heads: 4, head_width: 64, context: 32768, ..Spec::default() }
        .write(sandbox.path("model.gguf"))
        .unwrap();
    let says = |flags: &str| {
        let text = sandbox.succeeds(&format!("powerinfer-compile model.gguf --target cpu --dry-run {flags}"));
        text.contains("a longer one would take memory that the weights need")
    };
    assert_eq!(["--ram 400MiB", "--ram 400MiB --ctx 4096", "--ram 4GiB"].map(says), [true, false, false]);
}

#[test]
fn a_cached_model_is_planned_again_for_less_ram() {
    let sandbox = sandbox();
    let disk_bytes = |line: &str| {
        sandbox.json(&format!("powerinfer bench {line} --prompt 4 --generate 8 --json"))["disk_bytes_per_token"]
            .as_u64()
    };
    assert_eq!(disk_bytes("model.gguf --target cpu"), Some(0));
    sandbox.succeeds("powerinfer pull model.gguf --target cpu --ctx 64 --ram 170MiB");
    assert!(disk_bytes("model") > Some(0));
    assert_eq!(disk_bytes("model.gguf --target cpu"), Some(0));
    assert!(disk_bytes("model.gguf --target cpu --ctx 64 --ram 165MiB") > Some(0));
    assert_eq!(disk_bytes("model --ram 1GiB"), Some(0));
}
