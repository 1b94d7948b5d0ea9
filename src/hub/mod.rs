//! Turns the `MODEL` argument into a local path, downloading from Hugging Face what is not yet in its cache.

mod cache;
mod client;
mod download;
mod header;
mod inventory;
mod name;
mod pick;
mod quants;
mod rate_limit;
mod safe_names;
mod settings;
mod survey;
#[cfg(test)]
mod tests;
mod xet;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use models::graph::Graph;
use models::{Drafter, Eyes, Model, ModelError, Quant};

use cache::{RepoCache, Selection};
use client::{Client, Listing, RemoteFile};
pub use inventory::Download;
use name::RepoName;
use pick::{Companions, Vet};
pub use quants::models_among;
use safe_names::is_safe_name;
use settings::Settings;
pub use survey::Offer;

const CONFIG: &str = "config.json";
const WEIGHTS: &str = "model.safetensors";
const SHARD_INDEX: &str = "model.safetensors.index.json";
/// Lists what `sentence-transformers` does to a model's output. Each step may have a folder with its own config.
const MODULES: &str = "modules.json";
const MOST_MODULES: usize = 16;
/// What a safetensors model may have beside its config and weights.
const SIDE_FILES: &[&str] = &[
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "config_sentence_transformers.json",
    "generation_config.json",
    "hadamard_packing.json",
    MODULES,
    "preprocessor_config.json",
    "processor_config.json",
    "sentence_bert_config.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
];

/// What a model is fetched for, so that no download starts in vain.
#[derive(Default)]
pub struct Purpose<'a> {
    /// The folder in which its artifact must fit too.
    pub artifacts: Option<&'a Path>,
    /// Whether to take safetensors from a repository that also has GGUF files.
    pub wants_safetensors: bool,
    /// Whether to leave out the `mtp-*.gguf` that goes with it.
    pub skips_drafter: bool,
    /// Whether to leave out its `mmproj*.gguf`.
    pub skips_mmproj: bool,
    pub check_gguf: Option<CheckGraph<'a>>,
}

type CheckGraph<'a> = &'a dyn Fn(&Graph) -> Result<()>;

/// An existing path as it is, or the file or folder that `owner/repo` or `owner/repo:QUANT` stands for.
///
/// A model that is complete in the cache costs no request, and a download starts only if the model will serve the
/// purpose. Progress goes to standard error.
pub fn resolve_for(model: &str, purpose: &Purpose) -> Result<PathBuf> {
    let path = Path::new(model);
    if exists(path).with_context(|| format!("cannot read {model:?}"))? {
        return Ok(path.into());
    }
    let name = RepoName::parse(model)?;
    let settings = Settings {
        artifacts: purpose.artifacts.map(Path::to_owned),
        wants_safetensors: purpose.wants_safetensors,
        wants_encoder: !purpose.skips_mmproj,
        ..Settings::from_environment()?
    };
    fetch(&name, &settings, &|client, commit, files| {
        let outline = header::outline(client, commit, files)?;
        purpose.check_gguf.map_or(Ok(()), |check| check(&outline.graph))?;
        let architecture = outline.graph.architecture.as_str();
        Ok(Companions {
            drafter: !purpose.skips_drafter && Drafter::may_serve(architecture),
            encoder: settings.wants_encoder && Eyes::may_serve(architecture),
            finer: match outline.graph.task.is_generating() {
                true => &[],
                false if Quant::usual_for(architecture) == Quant::F16 => &["F16", "Q8_0"],
                false => &["Q8_0"],
            },
        })
    })
}

/// Windows takes a name with a colon in it for a faulty path.
fn exists(path: &Path) -> std::io::Result<bool> {
    path.try_exists()
        .or_else(|error| if error.kind() == std::io::ErrorKind::InvalidFilename { Ok(false) } else { Err(error) })
}

/// Whether `model` names a repository, and no path.
pub fn is_repository(model: &str) -> bool {
    matches!(exists(Path::new(model)), Ok(false)) && RepoName::parse(model).is_ok()
}

/// Gives `visit` each of a repository's quants, and how many there are. Only headers are fetched.
pub fn survey(repository: &str, visit: &mut dyn FnMut(Offer, usize)) -> Result<()> {
    survey::survey(&RepoName::parse(repository)?, &Settings::from_environment()?, visit)
}

/// The same as [`resolve_for`], for a model that is here already.
pub fn resolve_without_download(model: &str) -> Result<PathBuf> {
    if Path::new(model).exists() {
        return Ok(model.into());
    }
    let name = RepoName::parse(model)?;
    let cached =
        fetch(
            &name,
            &Settings { offline: true, ..Settings::from_environment()? },
            &|_, _, _| Ok(Companions::default()),
        );
    cached.map_err(|_| {
        anyhow::anyhow!(
            "{name} is not downloaded yet, and --dry-run writes nothing; \
             leave the flag out, or run `powerinfer inspect {name}`"
        )
    })
}

/// The repositories in the cache from which PowerInfer has fetched a model.
pub fn downloads() -> Result<Vec<Download>> {
    Ok(Download::all_in(&Settings::from_environment()?.cache))
}

fn fetch(name: &RepoName, settings: &Settings, vet: Vet) -> Result<PathBuf> {
    let mut cache = RepoCache::new(&settings.cache, name);
    cache.artifacts.clone_from(&settings.artifacts);
    if let Some(commit) = cache.folder_to_complete().filter(|_| !settings.offline) {
        match fetch_folder(&Client::new(settings, name), &cache, &commit) {
            Ok(selection) => return cache.record(&selection),
            Err(error) => {
                eprintln!("Using the cached files of {name}, without checking that none is missing: {error:#}")
            }
        }
    }
    if let Some(selection) = cache.without_encoder().filter(|_| settings.wants_encoder && !settings.offline)
        && let Err(error) = add_encoder(&Client::new(settings, name), &cache, selection)
    {
        eprintln!("Using the cached files of {name}, without any encoder of images that it may have: {error:#}");
    }
    if let Some(path) = cache.recorded().or_else(|| quant_from_other_tools(name, &cache, settings)) {
        return Ok(path);
    }
    if settings.offline {
        return folder_from_other_tools(name, &cache).with_context(|| {
            format!("{name} is not in {}, and HF_HUB_OFFLINE is set; unset it to download", settings.cache.display())
        });
    }
    let client = Client::new(settings, name);
    let listing = match client.listing() {
        Ok(listing) => listing,
        Err(error) => {
            let Some(folder) = folder_from_other_tools(name, &cache) else { return Err(error) };
            eprintln!("Using the cached files of {name}, without checking that none is missing: {error:#}");
            return Ok(folder);
        }
    };
    let mut selection = match listing {
        Some(listing) => fetch_listed(&client, &cache, listing, name, settings, vet)?,
        // Mirrors may serve files without listing them. A missing or gated repository is also reported from here.
        None if name.quant.is_none() => fetch_folder(&client, &cache, "main")?,
        None => {
            client.describe("main", CONFIG)?;
            return Err(client.not_listed());
        }
    };
    selection.sought_encoder = settings.wants_encoder;
    cache.record(&selection)
}

fn add_encoder(client: &Client, cache: &RepoCache, mut selection: Selection) -> Result<()> {
    let model = Model::open(&cache.path_of(&selection), Quant::default());
    if model.is_ok_and(|model| Eyes::may_serve(&model.graph.architecture))
        && let Some((listing, entry)) = client.listing()?.zip(selection.entry.as_ref())
        && let Some(name) = quants::encoder_for(&listing.files, entry)
        && let Some(file) = client.describe(&selection.commit, name)?
    {
        download::all(client, cache, &selection.commit, std::slice::from_ref(&file))?;
        selection.add(&file);
    }
    selection.sought_encoder = true;
    cache.record(&selection).map(drop)
}

fn has_safetensors(files: &[String]) -> bool {
    let has = |name| files.iter().any(|file| file == name);
    has(CONFIG) && (has(WEIGHTS) || has(SHARD_INDEX))
}

/// A GGUF that another program put in the cache. Its name and those of its parts show that it is complete.
fn quant_from_other_tools(name: &RepoName, cache: &RepoCache, settings: &Settings) -> Option<PathBuf> {
    let (folder, files) = cache.current_snapshot()?;
    Some(folder.join(quants::among_some(&files, name, settings.offline)?))
}

/// Safetensors that another program put in the cache. Only the server can tell whether a side file is missing.
fn folder_from_other_tools(name: &RepoName, cache: &RepoCache) -> Option<PathBuf> {
    let (folder, files) = cache.current_snapshot()?;
    (name.quant.is_none() && has_safetensors(&files)).then_some(folder)
}

fn fetch_listed(
    client: &Client,
    cache: &RepoCache,
    listing: Listing,
    name: &RepoName,
    settings: &Settings,
    vet: Vet,
) -> Result<Selection> {
    let may_take_folder = name.quant.is_none() && has_safetensors(&listing.files);
    if may_take_folder && (settings.wants_safetensors || !quants::has_models(&listing.files)) {
        return fetch_folder(client, cache, &listing.commit);
    }
    match pick::pick(client, &listing, name, vet) {
        Ok(files) => {
            download::all(client, cache, &listing.commit, &files)?;
            Ok(Selection::new(listing.commit, files.first().map(|file| file.name.clone()), &files))
        }
        Err(error) if may_take_folder && header::is_refusal(&error) => {
            eprintln!("Taking the safetensors of {name}, since {error:#}");
            fetch_folder(client, cache, &listing.commit)
        }
        Err(error) => Err(error),
    }
}

fn fetch_folder(client: &Client, cache: &RepoCache, revision: &str) -> Result<Selection> {
    let config = client.describe(revision, CONFIG)?.ok_or_else(|| client.not_listed())?;
    let commit = config.commit.clone().context("the server does not name the model's commit; check HF_ENDPOINT")?;
    let single = client.describe(&commit, WEIGHTS)?;
    let mut files = vec![config];
    for name in SIDE_FILES.iter().chain(single.is_none().then_some(&SHARD_INDEX)) {
        files.extend(client.describe(&commit, name)?);
    }
    download::all(client, cache, &commit, &files)?;
    let folder = cache.snapshot(&commit);
    if files.iter().any(|file| file.name == MODULES) {
        let first = files.len();
        for name in module_configs(&folder.join(MODULES))? {
            files.extend(client.describe(&commit, &name)?);
        }
        download::all(client, cache, &commit, &files[first..])?;
    }

    // The config alone can rule a model out, before gigabytes are fetched.
    if let Err(error @ (ModelError::UnknownArchitecture { .. } | ModelError::UnknownSetting { .. })) =
        Model::open(&folder, Quant::default())
    {
        return Err(error.into());
    }
    let weights: Vec<RemoteFile> = match single {
        Some(file) => vec![file],
        None if files.iter().any(|file| file.name == SHARD_INDEX) => {
            let shards = shard_names(&folder.join(SHARD_INDEX))?;
            shards.iter().map(|shard| client.require(&commit, shard)).collect::<Result<_>>()?
        }
        None => return Err(client.not_listed()),
    };
    download::all(client, cache, &commit, &weights)?;
    files.extend(weights);
    Ok(Selection::new(commit, None, &files))
}

fn module_configs(list: &Path) -> Result<BTreeSet<String>> {
    #[derive(serde::Deserialize)]
    struct Module {
        #[serde(default)]
        path: String,
    }
    let text = text::read_saved_text(list, 1).with_context(|| format!("cannot read {list:?}"))?;
    let modules: Vec<Module> =
        serde_json::from_str(&text).with_context(|| format!("{list:?} is not a list of modules; use another copy"))?;
    ensure!(modules.len() <= MOST_MODULES, "{list:?} lists over {MOST_MODULES} modules; use another model");
    let folders =
        modules.iter().map(|module| module.path.trim_end_matches('/')).filter(|path| !["", "."].contains(path));
    let names: BTreeSet<String> = folders.map(|path| format!("{path}/{CONFIG}")).collect();
    if let Some(name) = names.iter().find(|name| !is_safe_name(name)) {
        bail!("the model's {MODULES} needs {name:?}, which is not a file of its own; use another copy");
    }
    Ok(names)
}

fn shard_names(index: &Path) -> Result<BTreeSet<String>> {
    #[derive(serde::Deserialize)]
    struct Index {
        weight_map: std::collections::BTreeMap<String, String>,
    }
    const MAX_MIB: u64 = 64;
    let text = text::read_saved_text(index, MAX_MIB).with_context(|| format!("cannot read {index:?}"))?;
    let parsed: Index =
        serde_json::from_str(&text).with_context(|| format!("{} is not an index of shards", index.display()))?;
    let names: BTreeSet<String> = parsed.weight_map.into_values().collect();
    if let Some(name) = names.iter().find(|name| !is_safe_name(name) || !name.ends_with(".safetensors")) {
        bail!("the model's index lists {name:?}, which is not a safetensors file of its own; use another copy");
    }
    Ok(names)
}
