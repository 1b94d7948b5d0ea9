//! What the compiler decides, and that it decides the same each time.

use models::synthetic::{Spec, write_imatrix};
use serde_json::{Value, json};

use crate::sandbox::{Sandbox, spec};

#[test]
fn two_compiles_give_the_same_bytes() {
    let sandbox = Sandbox::new();
    // The first emits its kernels, and the second finds them in the cache, where it needs no LLVM.
    sandbox.succeeds("powerinfer-compile model.gguf --target 1050ti --hot-fraction 0.4 -o a.pinfer");
    sandbox.succeeds("POWERINFER_LLVM=/none RAYON_NUM_THREADS=1 powerinfer-compile model.gguf --target 1050ti --hot-fraction 0.4 -o b.pinfer");
    assert!(sandbox.read("a.pinfer") == sandbox.read("b.pinfer"));
}

#[test]
fn an_artifact_compiles_to_what_its_model_would() {
    let sandbox = Sandbox::new();
    let types = vec!["Q8_0", "F16", "Q5_1", "IQ4_NL"];
    let hybrid = Spec {
        architecture: "qwen35moe",
        ffn: 32,
        experts: 6,
        experts_used: 2,
        key_heads: 2,
        value_heads: 4,
        state_width: 32,
        attention_interval: 2,
        ..spec()
    };
    let small = vec!["NVFP4", "IQ1_M", "MXFP4", "TQ1_0", "Q1_0", "Q2_0"];
    let folded = Spec { layers: 1, types: small, hadamard: Some(64), ..Spec::default() };
    for spec in [Spec { architecture: "qwen2", types, ..spec() }, hybrid, folded] {
        spec.write(sandbox.path("model.gguf")).unwrap();
        sandbox.succeeds("powerinfer-compile model.gguf --target cpu -o direct.pinfer");
        sandbox.succeeds(
            "powerinfer-compile model.gguf --target 2x1050ti --split neurons --hot-fraction 0.4 -o spread.pinfer",
        );
        sandbox.succeeds("powerinfer-compile spread.pinfer --target cpu -o again.pinfer");
        assert!(sandbox.read("direct.pinfer") == sandbox.read("again.pinfer"), "{}", spec.architecture);
    }
}

#[test]
fn two_profiles_give_two_hot_sets() {
    let sandbox = Sandbox::new();
    let hot_sets = |hot_blocks: [[usize; 2]; 2]| {
        let heat = |layer: usize| {
            (0..320).map(|neuron| if hot_blocks[layer].contains(&(neuron / 32)) { 9.0 } else { 1.0 }).collect()
        };
        write_imatrix(
            sandbox.path("imatrix"),
            &[("blk.0.ffn_down.weight", heat(0)), ("blk.1.ffn_down.weight", heat(1))],
        )
        .unwrap();
        sandbox.succeeds("powerinfer-compile model.gguf --target 1050ti --hot-fraction 0.2 --profile imatrix");
        let layers = sandbox.json("powerinfer inspect model.pinfer --json")["layers"].clone();
        [layers[0]["hot"].clone(), layers[1]["hot"].clone()]
    };
    let run = |start: usize, end: usize| json!({"start": start, "end": end});
    assert_eq!(hot_sets([[1, 2], [0, 9]]), [json!([run(32, 96)]), json!([run(0, 32), run(288, 320)])]);
    assert_eq!(hot_sets([[4, 6], [7, 8]]), [json!([run(128, 160), run(192, 224)]), json!([run(224, 288)])]);
    assert!(sandbox.succeeds("powerinfer inspect model.pinfer").contains("128-159 192-223"));
    assert_eq!(sandbox.json("powerinfer inspect imatrix --json")["neurons"], 640);
}

#[test]
fn a_plan_fills_its_card_and_never_exceeds_it() {
    let sandbox = Sandbox::new();
    Spec { layers: 6, width: 512, ffn: 2048, types: vec!["F32"], ..Spec::default() }
        .write(sandbox.path("model.gguf"))
        .unwrap();
    let plans = [98, 118, 138, 400].map(|mib| {
        sandbox.json(&format!("powerinfer-compile model.gguf --target 1050ti:{mib}MiB --ctx 256 --dry-run --json"))
    });
    for plan in &plans {
        let [planned, budget] = ["planned_bytes", "budget_bytes"].map(|key| plan["gpus"][0][key].as_u64().unwrap());
        assert!(planned <= budget && (plan["hot_fraction"] == 1.0 || planned > budget - (12 << 20)), "{plan}");
    }
    let hot = plans.each_ref().map(|plan| plan["hot_fraction"].as_f64().unwrap());
    assert!(hot.is_sorted() && hot[0] < 0.7 && hot[3] == 1.0, "{hot:?}");
    assert_eq!(sandbox.names_in("."), ["model.gguf"]);
}

#[test]
fn a_plan_that_cannot_fit_says_what_would() {
    let sandbox = Sandbox::new();
    let message = sandbox.fails("powerinfer-compile model.gguf --target 1050ti:8MiB", &["8.0 MiB", "--target cpu"]);
    let needed: f64 = message.split("needs ").nth(1).unwrap().split(' ').next().unwrap().parse().unwrap();
    sandbox.succeeds(&format!("powerinfer-compile model.gguf --target 1050ti:{needed}MiB --dry-run"));
    sandbox.fails(&format!("powerinfer-compile model.gguf --target 1050ti:{}MiB --dry-run", needed - 1.0), &["needs"]);
}

#[test]
fn a_full_card_is_left_out() {
    let plan = Sandbox::new().json("powerinfer-compile model.gguf --target 3060:0B+1050ti --dry-run --json");
    assert!(plan["gpus"][0]["planned_bytes"] == 0 && plan["gpus"][1]["planned_bytes"] != 0, "{plan}");
}

#[test]
fn the_hosts_memory_limits_the_default_context() {
    let sandbox = Sandbox::new();
    Spec { context: 32_768, ..spec() }.write(sandbox.path("model.gguf")).unwrap();
    let plan = |memory: &str| {
        sandbox.write("host.toml", format!("[host]\nmemory = '{memory}'"));
        let (_, plan, log) = sandbox.run("powerinfer-compile model.gguf --target host.toml --dry-run --json");
        (serde_json::from_str::<Value>(&plan).unwrap()["context"].clone(), log.contains("cannot spare"))
    };
    assert_eq!(
        ["1GiB", "236MiB", "1MiB"].map(plan),
        [(json!(32_768), false), (json!(8_192), false), (json!(4_096), true)]
    );
}

#[test]
fn compiling_again_keeps_the_type_of_the_cache() {
    let sandbox = Sandbox::new();
    sandbox.succeeds("powerinfer-compile model.gguf --target cpu --kv q8");
    assert_eq!(sandbox.json("powerinfer-compile model.pinfer --target 1050ti --dry-run --json")["kv"], "q8");
}

/// A sequence's state takes 2 MiB, and its cache 32.
fn write_hybrid(sandbox: &Sandbox) {
    let state = Spec { key_heads: 4, value_heads: 8, state_width: 128, width: 64, ..Spec::default() };
    let spec = Spec { architecture: "qwen35", layers: 8, ffn: 16_384, context: 16_384, types: vec!["Q4_0"], ..state };
    spec.write(sandbox.path("model.gguf")).unwrap();
}

fn on_cpu(plan: &Value) -> Vec<&Value> {
    plan["layers"].as_array().unwrap().iter().filter(|layer| layer["device"] == "cpu").collect()
}

#[test]
fn room_for_more_replies_does_not_push_layers_to_the_cpu() {
    let sandbox = Sandbox::new();
    write_hybrid(&sandbox);
    let plan = |flags: &str| sandbox.json(&format!("powerinfer-compile model.gguf --ctx 16k --dry-run --json {flags}"));
    assert_eq!(plan("--target 3060")["state_slots"], 4);
    let [stated, chosen] = ["--parallel 4", ""].map(|flag| plan(&format!("--target 3060:106MiB {flag}")));
    assert!(stated["state_slots"] == 4 && !on_cpu(&stated).is_empty(), "{stated}");
    assert!(chosen["state_slots"].as_u64() < Some(4) && on_cpu(&chosen).is_empty(), "{chosen}");
}

#[test]
fn a_longer_context_is_not_offered_if_it_would_push_layers_to_the_cpu() {
    let sandbox = Sandbox::new();
    write_hybrid(&sandbox);
    let plan = sandbox.json("powerinfer-compile model.gguf --ctx 4k --target 3060:100MiB --dry-run --json");
    let offered = Vec::from_iter(plan["longer_contexts"].as_array().unwrap().iter().map(|longer| &longer[0]));
    assert_eq!(offered, [8192], "{plan}");
}

#[test]
fn layers_on_the_cpu_leave_their_ffn_to_the_card_and_an_eight_bit_cache_is_suggested() {
    let sandbox = Sandbox::new();
    write_hybrid(&sandbox);
    let compile = "powerinfer-compile model.gguf --ctx 16k --target 3060:100MiB --dry-run";
    let [plan, smaller] = ["", "--kv q8"].map(|flag| sandbox.json(&format!("{compile} --json {flag}")));
    assert!(on_cpu(&plan)[0]["streamed"] != 0 && on_cpu(&smaller).is_empty(), "{plan} {smaller}");

    let found = smaller["predicted_by_prompt"].as_array().unwrap().last().unwrap()["prefill_tps"].as_f64().unwrap();
    let promised = plan["predicted_prefill_tps_with_q8"].as_f64().unwrap();
    assert!((0.9..1.1).contains(&(promised / found)), "{promised} was promised, and not {found}");
    let text = sandbox.succeeds(compile);
    assert!(text.contains("--kv q8") && text.contains(&format!("read {promised:.0} tokens a second")), "{text}");
}
