//! Chooses among a mock hub's files, and meets its limits.

use std::fs;
use std::path::PathBuf;

use anyhow::Result;
use models::Metadata;
use models::synthetic::{NewTensor, Spec, write_gguf};

use super::mock::{Limit, Outage, REPO};
use super::{GGUF, LLAMA_CONFIG, Scene, weights};
use crate::hub::{Companions, RepoName, fetch, header};

const F8_E4M3: u32 = 43;

fn spec() -> Spec {
    Spec { width: 64, ffn: 64, head_width: 16, ..Spec::default() }
}

fn written(metadata: &Metadata, tensors: &[NewTensor]) -> Vec<u8> {
    let file = tempfile::NamedTempFile::new().unwrap();
    write_gguf(file.path(), metadata, tensors).unwrap();
    fs::read(file).unwrap()
}

type Edit<'a> = &'a dyn Fn(&mut Metadata, &mut Vec<NewTensor>);

fn whole(edit: Edit) -> Vec<u8> {
    let mut metadata = spec().metadata().unwrap();
    let mut tensors = spec().tensors().unwrap();
    edit(&mut metadata, &mut tensors);
    written(&metadata, &tensors)
}

fn in_two_parts(edit: Edit) -> Scene {
    let mut metadata = spec().metadata().unwrap();
    let mut tensors = spec().tensors().unwrap();
    edit(&mut metadata, &mut tensors);
    let part = |number: i64, mut metadata: Metadata, tensors: &[NewTensor]| {
        metadata.insert("split.no", number);
        metadata.insert("split.count", 2);
        written(&metadata, tensors)
    };
    Scene::new(&[
        ("Q4_K_M/m-Q4_K_M-00001-of-00002.gguf", &part(0, metadata, &tensors[..4])),
        ("Q4_K_M/m-Q4_K_M-00002-of-00002.gguf", &part(1, Metadata::default(), &tensors[4..])),
    ])
}

fn sound() -> Vec<u8> {
    whole(&|_, _| ())
}

impl Scene {
    fn fetch_vetted(&self, model: &str) -> Result<PathBuf> {
        let name = RepoName::parse(model).unwrap();
        let all = Companions { drafter: true, encoder: true, finer: &[] };
        fetch(&name, &self.settings, &|client, commit, files| header::outline(client, commit, files).map(|_| all))
    }

    fn files_read(&self) -> usize {
        let state = self.hub.state();
        let read = state.seen.iter().filter(|seen| !seen.at_hub).map(|seen| &seen.path);
        read.collect::<std::collections::BTreeSet<_>>().len()
    }
}

#[test]
fn every_refusal_comes_from_the_headers_of_a_whole_or_split_model() {
    let faults: [(Edit, &str); 6] = [
        (&|metadata, _| drop(metadata.insert("general.architecture", "mamba")), "\"mamba\" is not supported"),
        (&|metadata, _| drop(metadata.insert("llama.logit_scale", 0.5)), "llama.logit_scale"),
        (&|metadata, _| drop(metadata.insert("prism.hadamard.version", 3)), "prism.hadamard.version"),
        (&|metadata, _| drop(metadata.insert("tokenizer.ggml.pre", "")), "tokenizer.ggml.pre"),
        (&|_, tensors| tensors[6].type_id = F8_E4M3, "F8_E4M3"),
        (&|_, tensors| drop(tensors.remove(6)), "is missing"),
    ];
    for (edit, words) in faults {
        for scene in [Scene::new(&[(GGUF, &whole(edit))]), in_two_parts(edit)] {
            let message = format!("{:#}", scene.fetch_vetted(REPO).unwrap_err());
            assert!(message.contains(words), "{message}");
            let end = |range: Option<String>| range.unwrap().rsplit('-').next().unwrap().parse::<usize>().unwrap();
            assert!(scene.transfers().into_iter().map(end).all(|end| end < 16 << 10));
            assert!(!scene.root().exists());
        }
    }
    let path = in_two_parts(&|_, _| ()).fetch_vetted(REPO).unwrap();
    assert!(path.ends_with("Q4_K_M/m-Q4_K_M-00001-of-00002.gguf"));
}

#[test]
fn a_model_comes_with_the_drafter_of_its_name() {
    let others = ["MTP/mtp-m-BF16.gguf", "MTP/mtp-m-Q8_0.gguf", "mtp-n-Q4_K_M.gguf"];
    let model = sound();
    let scene = Scene::new(&[("m-Q4_K_M.gguf", &model), (others[0], b"a"), (others[1], b"b"), (others[2], b"c")]);
    let path = scene.fetch_vetted(REPO).unwrap();
    assert!(path.ends_with("m-Q4_K_M.gguf"));
    assert_eq!(others.map(|name| path.with_file_name(name).exists()), [false, true, false]);
}

#[test]
fn an_encoder_comes_only_where_it_is_wanted() {
    let others = ["mmproj-BF16.gguf", "mmproj-F16.gguf"];
    let model = sound();
    let scene = || Scene::new(&[(GGUF, &model), (others[0], b"a"), (others[1], b"b")]);
    let beside = |path: PathBuf| others.map(|name| path.with_file_name(name).exists());
    let [seeing, blind] = [scene(), scene()];
    assert_eq!(beside(seeing.fetch_vetted(REPO).unwrap()), [false, true]);
    assert_eq!(beside(blind.fetch(REPO).unwrap()), [false, false]);
}

#[test]
fn a_model_that_was_fetched_without_its_encoder_gets_it_once_that_is_wanted() {
    let seeing = Spec { architecture: "qwen35", ..spec() };
    let seeing = written(&seeing.metadata().unwrap(), &seeing.tensors().unwrap());
    for (model, sees) in [(seeing, true), (sound(), false)] {
        let mut scene = Scene::new(&[(GGUF, &model), ("mmproj-F16.gguf", b"a")]);
        let path = scene.fetch(REPO).unwrap();
        scene.settings.wants_encoder = true;
        assert_eq!(scene.fetch(REPO).unwrap(), path);
        assert_eq!(path.with_file_name("mmproj-F16.gguf").exists(), sees);
        scene.assert_no_request_for(REPO, &path);
    }
}

#[test]
fn a_finer_quant_is_taken_where_the_model_asks_for_one_and_the_user_names_none() {
    let wanted = Companions { finer: &["F16", "Q8_0"], ..Companions::default() };
    for (quants, named, taken) in [
        (&["Q4_K_M", "Q8_0", "f16"][..], "", "f16"),
        (&["Q4_K_M", "Q8_0", "BF16"], "", "Q8_0"),
        (&["Q4_K_M", "Q8_0"], ":Q4_K_M", "Q4_K_M"),
        (&["Q4_K_M", "Q2_K"], "", "Q4_K_M"),
    ] {
        let names = Vec::from_iter(quants.iter().map(|quant| format!("m.{quant}.gguf")));
        let scene = Scene::new(&Vec::from_iter(names.iter().map(|name| (name.as_str(), name.as_bytes()))));
        let path = fetch(&RepoName::parse(&format!("{REPO}{named}")).unwrap(), &scene.settings, &|_, _, _| Ok(wanted));
        assert!(path.unwrap().ends_with(format!("m.{taken}.gguf")));
    }
}

#[test]
fn a_header_arrives_without_ranges_or_over_a_flaky_connection() {
    for (ignores_ranges, bytes_per_answer) in [(true, None), (false, Some(1000))] {
        let scene = Scene::new(&[(GGUF, &whole(&|_, tensors| tensors[0].type_id = F8_E4M3))]);
        scene.hub.state().ignores_ranges = ignores_ranges;
        scene.hub.state().bytes_per_answer = bytes_per_answer;
        assert!(format!("{:#}", scene.fetch_vetted(REPO).unwrap_err()).contains("F8_E4M3"));
    }
}

#[test]
fn a_broken_connection_is_no_reason_to_take_another_quant() {
    let scene = Scene::new(&[(GGUF, &sound()), ("m-Q8_0.gguf", &sound())]);
    scene.hub.state().stops_at = Some(100);
    assert!(format!("{:#}", scene.fetch_vetted(REPO).unwrap_err()).contains("cannot fetch the header"));
    assert_eq!(scene.files_read(), 1);
}

#[test]
fn quants_that_cannot_run_are_passed_over_unless_they_are_named() {
    let mixed = whole(&|_, tensors| tensors[0].type_id = F8_E4M3);
    let scene = Scene::new(&[
        ("m-Q4_K_XL.gguf", &mixed),
        ("m-Q4_K_S.gguf", &mixed),
        ("m-Q4_0-00001-of-00002.gguf", &sound()),
        ("m-Q5_K_M.gguf", &sound()),
        ("m-Q8_0.gguf", &sound()),
    ]);
    let path = scene.fetch_vetted(REPO).unwrap();
    assert!(path.ends_with("m-Q5_K_M.gguf"));
    scene.assert_no_request_for(REPO, &path);
    assert!(format!("{:#}", scene.fetch_vetted("owner/repo:Q4_K_S").unwrap_err()).contains("F8_E4M3"));
}

#[test]
fn a_fault_of_the_model_itself_ends_the_search() {
    let mamba = whole(&|metadata, _| drop(metadata.insert("general.architecture", "mamba")));
    let scene =
        Scene::new(&[(GGUF, &mamba), ("m-Q5_0.gguf", &mamba), ("m-Q6_K.gguf", &mamba), ("m-Q8_0.gguf", &mamba)]);
    assert!(format!("{:#}", scene.fetch_vetted(REPO).unwrap_err()).contains("mamba"));
    assert_eq!(scene.files_read(), 2);
}

#[test]
fn safetensors_are_taken_where_they_are_asked_for_or_no_quant_can_run() {
    let mixed = whole(&|_, tensors| tensors[0].type_id = F8_E4M3);
    for (gguf, wants_safetensors, is_folder) in [(sound(), false, false), (sound(), true, true), (mixed, false, true)] {
        let mut scene =
            Scene::new(&[("m-Q8_0.gguf", &gguf), ("config.json", LLAMA_CONFIG), ("model.safetensors", b"x")]);
        scene.settings.wants_safetensors = wants_safetensors;
        assert_eq!(scene.fetch_vetted(REPO).unwrap().is_dir(), is_folder);
    }
}

#[test]
fn a_cached_file_does_not_stand_in_for_its_namesake_in_another_folder() {
    let scene = Scene::new(&[(GGUF, b"top"), ("old/m-Q4_K_M.gguf", b"old"), ("new/m-Q4_K_M.gguf", b"new")]);
    assert_eq!(fs::read(scene.fetch("owner/repo:old/m-Q4_K_M").unwrap()).unwrap(), b"old");
    assert!(scene.error(REPO).contains("several Q4_K_M models"));
    assert_eq!(fs::read(scene.fetch("owner/repo:m-Q4_K_M").unwrap()).unwrap(), b"top");
    let path = scene.fetch("owner/repo:new/m-Q4_K_M.gguf").unwrap();
    assert_eq!(fs::read(&path).unwrap(), b"new");
    scene.assert_no_request_for("owner/repo:new/m-Q4_K_M.gguf", &path);
}

#[test]
fn a_rate_limit_is_waited_out_at_the_hub_and_at_the_file_host() {
    for header in ["ratelimit: \"api\";r=0;t=3", "retry-after: 2", "x-no-hint: 1"] {
        let scene = Scene::with_gguf();
        scene.hub.state().limit = Some(Limit { header, refusals: 2 });
        assert_eq!(fs::read(scene.fetch(REPO).unwrap()).unwrap(), weights());
        assert_eq!(scene.transfers().len(), 3);
    }
}

#[test]
fn a_rate_limit_that_does_not_lift_is_named() {
    for (header, requests) in [("retry-after: 1", 7), ("retry-after: 86400", 1)] {
        let scene = Scene::with_gguf();
        scene.hub.state().limit = Some(Limit { header, refusals: usize::MAX });
        let message = scene.error(REPO);
        assert!(message.contains("too many requests") && message.contains("HF_TOKEN"), "{message}");
        assert_eq!(scene.hub.state().seen.len(), requests);
    }
}

#[test]
fn a_brief_outage_is_outlasted_and_a_long_one_is_named() {
    for (status, words) in [(Some(503), "answered 503"), (None, "cannot reach")] {
        let scene = Scene::with_gguf();
        scene.hub.state().outage = Some(Outage { status, failures: 3 });
        assert_eq!(fs::read(scene.fetch(REPO).unwrap()).unwrap(), weights());

        let scene = Scene::with_gguf();
        scene.hub.state().outage = Some(Outage { status, failures: usize::MAX });
        let message = scene.error(REPO);
        assert!(message.contains(words), "{message}");
        assert_eq!(scene.hub.state().seen.len(), 4);
    }
}

#[test]
fn an_expired_token_blocks_a_gated_model_but_no_public_one() {
    for gate in [None, Some("secret")] {
        let mut scene = Scene::with_gguf();
        scene.hub.state().token = gate;
        scene.hub.state().expired_token = Some("stale");
        scene.settings.token = Some("stale".into());
        match gate {
            None => assert_eq!(fs::read(scene.fetch(REPO).unwrap()).unwrap(), weights()),
            Some(_) => assert!(scene.error(REPO).contains("is gated")),
        }
        assert_eq!(scene.hub.state().seen.iter().filter(|seen| seen.headers.contains_key("authorization")).count(), 1);
    }
}
