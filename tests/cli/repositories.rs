//! Commands that are given a repository's name, with a mock hub behind it.

#[allow(dead_code, reason = "the tests of downloads use the rest")]
#[path = "../../src/hub/tests/mock/mod.rs"]
mod mock;

use mock::{Mock, Xet};
use models::synthetic::{Spec, write_gguf};

use crate::sandbox::{Sandbox, spec};

const F8_E4M3: u32 = 43;

/// A hub with no Q4_K_M, and the start of a line that reaches it.
fn repository(sandbox: &Sandbox) -> (Mock, String) {
    Spec { types: vec!["Q5_0"], ..spec() }.write(sandbox.path("small.gguf")).unwrap();
    let mut tensors = spec().tensors().unwrap();
    tensors[0].type_id = F8_E4M3;
    write_gguf(&sandbox.path("mixed.gguf"), &spec().metadata().unwrap(), &tensors).unwrap();
    let hub = Mock::serving(&[
        ("m-Q8_0.gguf", &sandbox.read("model.gguf")),
        ("m-Q5_0.gguf", &sandbox.read("small.gguf")),
        ("m-UD-Q4_K_XL.gguf", &sandbox.read("mixed.gguf")),
        ("mtp-m-Q4_K_M.gguf", &sandbox.read("model.gguf")),
    ]);
    let online = format!("HF_HUB_OFFLINE=0 NO_PROXY=127.0.0.1 no_proxy=127.0.0.1 HF_ENDPOINT={}", hub.endpoint);
    (hub, online)
}

#[test]
fn inspect_lists_each_quant_as_compiling_would_plan_it() {
    let sandbox = Sandbox::new();
    let (_hub, online) = repository(&sandbox);
    for (target, fit) in [("1050ti", "gpu"), ("cpu", "cpu")] {
        let flags = format!("--target {target} --ctx 256 --json");
        let listing = sandbox.json(&format!("{online} powerinfer inspect owner/repo {flags}"));
        let quants = listing["quants"].as_array().unwrap();
        assert_eq!(quants.len(), 3);
        for (quant, file) in [("Q5_0", "small.gguf"), ("Q8_0", "model.gguf")] {
            let row = quants.iter().find(|row| row["quant"] == quant).unwrap();
            let plan = sandbox.json(&format!("powerinfer-compile {file} --dry-run {flags}"));
            assert_eq!(row["size_bytes"], sandbox.read(file).len());
            assert_eq!(row["fit"], fit);
            for key in ["context", "host_bytes", "predicted_decode_tps", "predicted_prefill_tps"] {
                assert_eq!(row[key], plan[key], "{key}");
            }
        }
        let mixed = quants.iter().find(|row| row["fit"] == "refused").unwrap();
        assert!(mixed["reason"].as_str().unwrap().contains("F8_E4M3"));
    }
    let text = sandbox.succeeds(&format!("{online} powerinfer inspect owner/repo --target 1050ti"));
    assert!(["predicted", "all on the GPU", "cannot run"].iter().all(|words| text.contains(words)), "{text}");
    assert!(!sandbox.path("hf").exists());
}

#[test]
fn inspect_refuses_a_quant_that_the_ram_cannot_run() {
    let sandbox = Sandbox::new();
    let (_hub, online) = repository(&sandbox);
    let listing = sandbox.json(&format!("{online} powerinfer inspect owner/repo:Q8_0 --target cpu --ram 1MiB --json"));
    let [row] = &listing["quants"].as_array().unwrap()[..] else { panic!("{listing}") };
    assert!(row["fit"] == "refused" && row["reason"].as_str().unwrap().contains("raise --ram"), "{row}");
}

#[test]
fn inspect_says_what_it_cannot_list() {
    let sandbox = Sandbox::new();
    sandbox.fails("powerinfer inspect owner/repo --target cpu", &["HF_HUB_OFFLINE"]);
    sandbox.fails("powerinfer inspect model.gguf --target cpu", &["repository", "--dry-run"]);
    sandbox.fails("powerinfer inspect owner/repo --html page", &["only an artifact"]);
}

#[test]
fn the_nearest_quant_that_can_run_is_taken_and_named() {
    let sandbox = Sandbox::new();
    let (_hub, online) = repository(&sandbox);
    let (status, _, log) = sandbox.run(&format!("{online} powerinfer-compile owner/repo --target cpu"));
    assert_eq!(status, Some(0), "{log}");
    assert!(log.contains("F8_E4M3") && log.contains("taking the nearest: m-Q5_0"), "{log}");
    assert!(sandbox.path("m-Q5_0.pinfer").exists());
}

#[test]
fn a_plan_that_cannot_be_made_is_refused_before_the_download() {
    let sandbox = Sandbox::new();
    let (_hub, online) = repository(&sandbox);
    for (command, phrase) in [
        ("powerinfer-compile owner/repo:Q8_0 --target 1050ti:8MiB", "the smallest plan"),
        ("powerinfer-compile owner/repo:Q8_0 --target cpu --quant Q4_0", "--quant"),
        ("powerinfer run owner/repo --target cpu --ctx 9999 -p hi", "--ctx"),
        ("powerinfer profile owner/repo:Q8_0 --target 1050ti:8MiB -o p", "the smallest plan"),
        ("powerinfer profile owner/repo --target cpu --ctx 9999 -o p", "--ctx"),
        ("powerinfer profile owner/repo:Q8_0 --profile earlier --quant Q4_0 -o p", "--quant"),
    ] {
        sandbox.fails(&format!("{online} {command}"), &["is not downloaded", phrase]);
    }
    assert!(!sandbox.path("hf").exists());
}

#[test]
fn xet_leaves_nothing_beside_the_cache_and_is_given_up_aloud() {
    for (loses_blocks, variable, is_used) in
        [(false, "", true), (true, "", true), (false, "HF_HUB_DISABLE_XET=1", false)]
    {
        let sandbox = Sandbox::new();
        let (hub, online) = repository(&sandbox);
        hub.state().xet = Some(Xet { loses_blocks, ..Xet::default() });
        let (status, _, log) =
            sandbox.run(&format!("{online} {variable} powerinfer-compile owner/repo:Q5_0 --target cpu"));
        assert_eq!(status, Some(0), "{log}");
        assert_eq!(hub.state().seen.iter().any(|seen| seen.path.contains("/blocks/")), is_used);
        assert_eq!(log.contains("does not arrive through Xet"), loses_blocks, "{log}");
        assert!(!log.contains("signed"), "{log}");
        assert_eq!(sandbox.names_in("hf"), ["hub"]);
    }
}
