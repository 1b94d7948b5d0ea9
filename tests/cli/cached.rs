//! `up` and the cache.

use std::io::{BufRead, BufReader};
use std::process::Stdio;

use crate::sandbox::{Sandbox, spec};

/// Starts `up`, asks it one question, stops it, and returns its log.
fn serve_once(sandbox: &Sandbox, flags: &str) -> String {
    let mut child = sandbox
        .command(&format!("exec powerinfer up model.gguf --port 0 {flags}"))
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let (mut log, mut stderr) = (String::new(), BufReader::new(child.stderr.take().unwrap()));
    while !log.contains("http://") && stderr.read_line(&mut log).unwrap() > 0 {}
    let answer = log.find("http://").map(|at| {
        let address: String = log[at + 7..].chars().take_while(|c| c.is_ascii_digit() || ".:".contains(*c)).collect();
        let agent: ureq::Agent = ureq::Agent::config_builder().proxy(None).build().into();
        let request = agent.post(format!("http://{address}/v1/chat/completions")).content_type("application/json");
        request
            .send(r#"{"messages": [{"role": "user", "content": "hi"}], "max_tokens": 3}"#)?
            .body_mut()
            .read_to_string()
    });
    child.kill().and_then(|()| child.wait()).unwrap();
    assert!(answer.unwrap_or_else(|| panic!("{log}")).unwrap().contains("chat.completion"));
    log
}

#[test]
fn up_compiles_once_and_then_reuses_what_fits() {
    let sandbox = Sandbox::new();
    let is_reused = |flags: &str| serve_once(&sandbox, flags).contains("using the cached");
    assert!(!is_reused("--ctx 512"));
    assert!(is_reused("--ctx 256"));
    assert!(!is_reused(""));
    assert!(is_reused("") && is_reused("--ctx 2048"));
    models::synthetic::Spec { seed: 2, layers: 1, ..spec() }.write(sandbox.path("model.gguf")).unwrap();
    assert!(!is_reused(""));
    assert_eq!(sandbox.names_in("cache/artifacts").len(), 3);
}

#[test]
fn a_cached_artifact_with_a_damaged_program_is_compiled_again() {
    let sandbox = Sandbox::new();
    serve_once(&sandbox, "");
    let name = format!("cache/artifacts/{}", sandbox.names_in("cache/artifacts")[0]);
    let program = artifact::Artifact::open(&sandbox.path(&name)).unwrap().section("program").unwrap().to_vec();
    let mut bytes = sandbox.read(&name);
    let start = bytes.windows(program.len()).position(|window| window == program).unwrap();
    bytes[start] ^= 1;
    sandbox.write(&name, bytes);
    assert!(!serve_once(&sandbox, "").contains("using the cached"));
}

#[test]
fn the_cache_is_listed_and_pruned() {
    let sandbox = Sandbox::new();
    sandbox.succeeds("powerinfer run model.gguf -p a -n 1");
    sandbox.succeeds("mkdir -p hf/hub/models--a--b/.powerinfer hf/hub/models--a--b/blobs hf/hub/models--not--ours");
    sandbox.write("hf/hub/models--a--b/blobs/1", [0; 2048]);
    let listed = sandbox.succeeds("powerinfer cache list");
    assert!(listed.contains("2 KiB  a/b") && listed.contains("for cpu") && !listed.contains("ours"), "{listed}");
    sandbox.succeeds("powerinfer cache prune --older-than 1");
    assert_eq!(sandbox.names_in("cache/artifacts").len(), 1);
    sandbox.succeeds("powerinfer cache prune");
    assert_eq!((sandbox.names_in("cache/artifacts").len(), sandbox.names_in("hf/hub").len()), (0, 2));
    sandbox.succeeds("powerinfer cache prune --downloads");
    assert_eq!(sandbox.names_in("hf/hub"), ["models--not--ours"]);
}
