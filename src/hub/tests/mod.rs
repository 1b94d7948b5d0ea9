//! Downloads from a mock hub.

mod mock;
mod repositories;
mod xet;

use std::fs;
use std::path::PathBuf;

use anyhow::Result;
use tempfile::TempDir;

use super::{Download, Purpose, RepoName, Settings, fetch, resolve_for};
use mock::{COMMIT, Mock, REPO};

const GGUF: &str = "m-Q4_K_M.gguf";
const LLAMA_CONFIG: &[u8] = br#"{"model_type": "llama"}"#;

struct Scene {
    hub: Mock,
    settings: Settings,
    cache: TempDir,
}

impl Scene {
    fn new(files: &[(&str, &[u8])]) -> Self {
        let (hub, cache) = (Mock::serving(files), tempfile::tempdir().unwrap());
        let endpoint = hub.endpoint.clone();
        let settings = Settings {
            endpoint,
            cache: cache.path().into(),
            token: None,
            offline: false,
            uses_xet: true,
            proxy: None,
            artifacts: None,
            wants_safetensors: false,
            wants_encoder: false,
        };
        Self { hub, settings, cache }
    }

    fn with_gguf() -> Self {
        Self::new(&[(GGUF, &weights())])
    }

    /// Takes any bytes for a model.
    fn fetch(&self, model: &str) -> Result<PathBuf> {
        fetch(&RepoName::parse(model).unwrap(), &self.settings, &|_, _, _| Ok(Default::default()))
    }

    fn error(&self, model: &str) -> String {
        format!("{:#}", self.fetch(model).unwrap_err())
    }

    fn root(&self) -> PathBuf {
        self.cache.path().join("models--owner--repo")
    }

    /// The range that each request to the file host asked for, since this was last called.
    fn transfers(&self) -> Vec<Option<String>> {
        self.hub
            .state()
            .seen
            .drain(..)
            .filter(|seen| !seen.at_hub)
            .map(|seen| seen.headers.get("range").cloned())
            .collect()
    }

    /// The bytes that are listed, and then those that pruning frees.
    fn list_and_prune(&self) -> [u64; 2] {
        let [download] = &Download::all_in(self.cache.path())[..] else { panic!("there should be one download") };
        [download.files().iter().map(|path| crate::cache::len_bytes(path)).sum(), download.remove().unwrap()]
    }

    /// Leaves a link as another program would, in a commit of its own.
    fn link_as_another_program(&self, name: &str, blob: &str) -> PathBuf {
        let commit = "b".repeat(40);
        let link = self.root().join("snapshots").join(&commit).join(name);
        fs::create_dir_all(link.with_file_name("")).unwrap();
        system::link(&format!("../../blobs/{blob}"), &link).unwrap();
        fs::create_dir_all(self.root().join("refs")).unwrap();
        fs::write(self.root().join("refs/main"), commit).unwrap();
        link
    }

    fn assert_no_request_for(&self, model: &str, path: &PathBuf) {
        self.hub.state().seen.clear();
        assert_eq!(&self.fetch(model).unwrap(), path);
        assert!(self.hub.state().seen.is_empty());
    }
}

fn weights() -> Vec<u8> {
    (0..10_000u32).map(|i| (i * i % 251) as u8).collect()
}

#[test]
fn an_existing_path_is_returned_as_it_is() {
    assert_eq!(resolve_for("src/hub", &Purpose::default()).unwrap(), PathBuf::from("src/hub"));
}

#[test]
fn a_gguf_lands_in_the_standard_layout_and_is_fetched_once() {
    let scene = Scene::new(&[(GGUF, &weights()), ("m-Q8_0.gguf", b"other"), ("mmproj-Q4_K_M.gguf", b"vision")]);
    let path = scene.fetch(REPO).unwrap();
    assert_eq!(path, scene.root().join("snapshots").join(COMMIT).join(GGUF));
    assert_eq!(fs::read(&path).unwrap(), weights());
    let has_links = system::link("any", &scene.cache.path().join("link")).is_ok();
    assert_eq!(fs::read_link(&path).is_ok_and(|blob| blob.starts_with("../../blobs")), has_links);
    assert_eq!(fs::read_to_string(scene.root().join("refs/main")).unwrap(), COMMIT);
    assert_eq!(scene.transfers(), [None]);
    scene.assert_no_request_for(REPO, &path);
    scene.assert_no_request_for("owner/repo:q4_k_m", &path);
}

#[test]
fn a_cached_quant_does_not_stand_in_for_the_default() {
    let scene = Scene::new(&[(GGUF, &weights()), ("m-Q8_0.gguf", b"other")]);
    assert_eq!(fs::read(scene.fetch("owner/repo:Q8_0").unwrap()).unwrap(), b"other");
    assert_eq!(fs::read(scene.fetch(REPO).unwrap()).unwrap(), weights());
}

#[test]
fn split_parts_in_a_folder_with_an_odd_name_all_arrive() {
    let [first, second] = [1, 2].map(|part| format!("é #%/m-Q8_0-0000{part}-of-00002.gguf"));
    let scene = Scene::new(&[(&first, b"one"), (&second, b"two")]);
    let path = scene.fetch("owner/repo:Q8_0").unwrap();
    assert_eq!(fs::read(&path).unwrap(), b"one");
    assert_eq!(fs::read(path.with_file_name("m-Q8_0-00002-of-00002.gguf")).unwrap(), b"two");
}

#[test]
fn sharded_safetensors_arrive_with_or_without_a_listing() {
    let files: &[(&str, &[u8])] = &[
        ("config.json", LLAMA_CONFIG),
        ("tokenizer.json", b"{}"),
        ("model.safetensors.index.json", br#"{"weight_map": {"a": "1.safetensors", "b": "2.safetensors"}}"#),
        ("1.safetensors", b"one"),
        ("2.safetensors", b"two"),
        ("pytorch_model.bin", b"unwanted"),
    ];
    for unlisted in [false, true] {
        let scene = Scene::new(files);
        scene.hub.state().unlisted = unlisted;
        let folder = scene.fetch(REPO).unwrap();
        for (name, bytes) in &files[..5] {
            assert_eq!(fs::read(folder.join(name)).unwrap(), *bytes);
        }
        assert_eq!(fs::read_dir(&folder).unwrap().count(), 5);
        scene.assert_no_request_for(REPO, &folder);
    }
}

#[test]
fn a_folder_comes_with_its_settings_for_pooling_and_images_even_if_it_was_fetched_without() {
    let files: &[(&str, &[u8])] = &[
        ("config.json", LLAMA_CONFIG),
        ("model.safetensors", b"weights"),
        ("modules.json", br#"[{"path": ""}, {"path": "1_Pooling"}, {"path": "2_Normalize"}]"#),
        ("1_Pooling/config.json", b"pooling"),
        ("sentence_bert_config.json", b"length"),
        ("config_sentence_transformers.json", b"prompts"),
        ("preprocessor_config.json", b"sizes"),
        ("processor_config.json", b"tokens"),
    ];
    let scene = Scene::new(files);
    let folder = scene.fetch(REPO).unwrap();
    let check = || files.iter().for_each(|(name, bytes)| assert_eq!(fs::read(folder.join(name)).unwrap(), *bytes));
    check();
    files[2..].iter().for_each(|(name, _)| fs::remove_file(folder.join(name)).unwrap());
    let old = serde_json::json!({"version": 2, "commit": COMMIT, "entry": null, "sizes": {"model.safetensors": 7}});
    fs::write(scene.root().join(".powerinfer/default.json"), old.to_string()).unwrap();
    assert_eq!(scene.fetch(REPO).unwrap(), folder);
    check();
    scene.assert_no_request_for(REPO, &folder);

    let scene = Scene::new(&[files[0], files[1], ("modules.json", br#"[{"path": "../.."}]"#)]);
    assert!(scene.error(REPO).contains("not a file of its own"));
}

#[test]
fn an_unknown_architecture_is_refused_before_its_weights_are_fetched() {
    let scene = Scene::new(&[("config.json", br#"{"model_type": "mamba"}"#), ("model.safetensors", b"large")]);
    assert!(scene.error(REPO).contains("\"mamba\" is not supported"));
    assert_eq!(scene.transfers(), []);
}

#[test]
fn a_stopped_download_resumes_in_the_next_run() {
    for ignores_ranges in [false, true] {
        let scene = Scene::with_gguf();
        scene.hub.state().stops_at = Some(4000);
        assert!(scene.error(REPO).contains("run this again to resume"));
        scene.transfers();
        scene.hub.state().stops_at = None;
        scene.hub.state().ignores_ranges = ignores_ranges;
        assert_eq!(fs::read(scene.fetch(REPO).unwrap()).unwrap(), weights());
        assert_eq!(scene.transfers(), [Some("bytes=4000-".into())]);
    }
}

#[test]
fn a_flaky_connection_is_retried_while_it_makes_progress() {
    let scene = Scene::with_gguf();
    scene.hub.state().bytes_per_answer = Some(1000);
    assert_eq!(fs::read(scene.fetch(REPO).unwrap()).unwrap(), weights());
    assert_eq!(scene.transfers().len(), 10);
}

#[test]
fn damaged_bytes_are_not_kept() {
    let scene = Scene::with_gguf();
    scene.hub.state().damages = true;
    assert!(scene.error(REPO).contains("arrived damaged"));
    assert_eq!(fs::read_dir(scene.root().join("blobs")).unwrap().count(), 0);
}

#[test]
#[cfg_attr(windows, ignore = "without links, it cannot be told from a file that a person edited")]
fn a_file_cut_short_in_the_cache_is_fetched_again() {
    let scene = Scene::with_gguf();
    fs::write(scene.fetch(REPO).unwrap(), b"cut").unwrap();
    assert_eq!(fs::read(scene.fetch(REPO).unwrap()).unwrap(), weights());
}

#[test]
fn disk_space_is_checked_first() {
    let scene = Scene::with_gguf();
    scene.hub.state().claimed_size = Some(1 << 62);
    assert!(scene.error(REPO).contains("the download needs 4.00 EiB"));
    assert_eq!(scene.transfers(), []);
}

#[test]
fn the_token_opens_a_gated_model_and_stays_with_the_hub() {
    let mut scene = Scene::with_gguf();
    scene.hub.state().token = Some("secret");
    let message = scene.error(REPO);
    assert!(message.contains("is gated") && message.contains("HF_TOKEN"), "{message}");
    scene.transfers();

    scene.settings.token = Some("secret".into());
    scene.fetch(REPO).unwrap();
    let state = scene.hub.state();
    assert!(state.seen.iter().any(|seen| !seen.at_hub));
    assert!(state.seen.iter().all(|seen| seen.headers.contains_key("authorization") == seen.at_hub));
}

#[test]
fn a_missing_repository_or_listing_is_explained() {
    let scene = Scene::with_gguf();
    for model in ["owner/other", "owner/other:Q8_0"] {
        assert!(scene.error(model).contains("no such public model"));
    }
    scene.hub.state().unlisted = true;
    assert!(scene.error("owner/repo:Q4_K_M").contains("no list of its files"));
}

#[test]
fn names_and_hashes_from_the_server_cannot_leave_the_cache() {
    let scene = Scene::new(&[("../../../m-Q4_K_M.gguf", b"x"), ("/m-Q4_K_M.gguf", b"x")]);
    assert!(scene.error(REPO).contains("neither a GGUF model nor safetensors"));

    let index = br#"{"weight_map": {"a": "../../../x.safetensors"}}"#;
    let scene = Scene::new(&[("config.json", LLAMA_CONFIG), ("model.safetensors.index.json", index)]);
    assert!(scene.error(REPO).contains("not a safetensors file of its own"));

    let scene = Scene::with_gguf();
    scene.hub.state().claimed_hash = Some("../../x");
    assert!(scene.error(REPO).contains("no size and hash"));
}

#[test]
fn downloads_at_the_same_time_share_one_transfer() {
    let scene = Scene::with_gguf();
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| assert_eq!(fs::read(scene.fetch(REPO).unwrap()).unwrap(), weights()));
        }
    });
    assert_eq!(scene.transfers(), [None]);
}

#[test]
fn offline_mode_uses_what_other_tools_cached_and_asks_nothing() {
    let mut scene = Scene::new(&[("config.json", LLAMA_CONFIG), ("model.safetensors", b"weights")]);
    scene.settings.offline = true;
    assert!(scene.error(REPO).contains("HF_HUB_OFFLINE"));
    assert!(scene.hub.state().seen.is_empty());

    scene.settings.offline = false;
    let folder = scene.fetch(REPO).unwrap();
    fs::remove_dir_all(scene.root().join(".powerinfer")).unwrap();
    scene.settings.offline = true;
    scene.assert_no_request_for(REPO, &folder);
}

#[test]
fn pruning_removes_a_download_whole_or_in_part() {
    for stops_at in [None, Some(4000)] {
        let scene = Scene::with_gguf();
        scene.hub.state().stops_at = stops_at;
        assert_eq!(scene.fetch(REPO).is_ok(), stops_at.is_none());
        assert_eq!(scene.list_and_prune(), [stops_at.unwrap_or(10_000) as u64; 2]);
        assert!(!scene.root().exists());
    }
}

#[test]
#[cfg_attr(windows, ignore = "needs symbolic links")]
fn fetching_and_pruning_leave_the_files_of_other_programs() {
    let scene = Scene::with_gguf();
    let theirs = scene.link_as_another_program("m-Q8_0.gguf", "cc");
    fs::create_dir(scene.root().join("blobs")).unwrap();
    fs::write(scene.root().join("blobs/cc"), "theirs").unwrap();
    let ours = scene.fetch(REPO).unwrap();
    assert_eq!(scene.list_and_prune(), [10_000; 2]);
    assert!(!ours.is_symlink() && fs::read(theirs).unwrap() == b"theirs");
    assert_eq!(fs::read_to_string(scene.root().join("refs/main")).unwrap(), "b".repeat(40));
}

#[test]
#[cfg_attr(windows, ignore = "needs symbolic links")]
fn a_blob_that_another_program_fetched_or_uses_is_not_pruned() {
    let scene = Scene::with_gguf();
    let path = scene.fetch(REPO).unwrap();
    let blob = fs::read_link(&path).unwrap();
    let theirs = scene.link_as_another_program(GGUF, blob.file_name().unwrap().to_str().unwrap());
    assert_eq!(scene.list_and_prune(), [10_000, 0]);

    fs::remove_file(theirs).and_then(|()| fs::remove_dir_all(scene.root().join(".powerinfer"))).unwrap();
    assert_eq!(scene.fetch(REPO).unwrap(), path);
    assert_eq!(scene.list_and_prune(), [0, 0]);
    assert_eq!(fs::read(path).unwrap(), weights());
}

#[test]
fn the_files_of_a_record_of_version_1_are_used_and_listed_but_never_pruned() {
    let scene = Scene::with_gguf();
    let path = scene.fetch(REPO).unwrap();
    fs::remove_dir_all(scene.root().join(".powerinfer/fetched")).unwrap();
    let record = serde_json::json!({"commit": COMMIT, "entry": GGUF, "sizes": {GGUF: 10_000}});
    fs::write(scene.root().join(".powerinfer/default.json"), record.to_string()).unwrap();
    assert_eq!(scene.list_and_prune(), [10_000, 0]);
    scene.assert_no_request_for(REPO, &path);
    assert_eq!(fs::read(path).unwrap(), weights());
}

#[test]
#[cfg_attr(windows, ignore = "needs symbolic links")]
fn a_file_that_a_person_put_in_a_snapshot_is_neither_replaced_nor_pruned() {
    let scene = Scene::new(&[("config.json", LLAMA_CONFIG), ("model.safetensors", b"weights")]);
    let config = scene.fetch(REPO).unwrap().join("config.json");
    fs::remove_file(&config).and_then(|()| fs::write(&config, "edited")).unwrap();
    assert!(scene.error(REPO).contains("left as it is"));
    scene.list_and_prune();
    assert_eq!(fs::read(config).unwrap(), b"edited");
}
