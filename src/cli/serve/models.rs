//! Finds the artifacts that a server is given, and describes each to it.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::UNIX_EPOCH;

use anyhow::{Context, Result, bail, ensure};
use artifact::{Artifact, ByteSize};
use engine::generate::DiskCache;
use engine::{Engine, Settings, Stepper};
use server::{About, Model, Parts};
use text::Vocabulary;

use crate::cache::{Cache, entries, len_bytes, names};
use crate::cli::{PARALLEL, migrate};
use crate::runner;

pub struct Served {
    /// Without one, it goes by the model's own.
    pub name: Option<String>,
    pub path: PathBuf,
}

impl Served {
    pub fn under_its_name(path: PathBuf) -> Self {
        Served { name: path.file_stem().map(|stem| stem.to_string_lossy().into_owned()), path }
    }
}

/// Each argument is an artifact, a folder of them, or a name in the cache.
pub fn find(arguments: &[PathBuf]) -> Result<Vec<Served>> {
    let mut served = Vec::new();
    for argument in arguments {
        if let Some(named) = names::find(argument) {
            served.push(Served { name: Some(named.label.name), path: named.entry.path });
        } else if argument.is_dir() {
            let mut artifacts = entries(argument);
            artifacts.retain(|path| path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("pinfer")));
            ensure!(!artifacts.is_empty(), "{argument:?} holds no .pinfer file; for other models, use `powerinfer up`");
            served.extend(artifacts.into_iter().map(Served::under_its_name));
        } else if arguments.len() == 1 {
            served.push(Served { name: None, path: argument.clone() });
        } else {
            served.push(Served::under_its_name(argument.clone()));
        }
    }
    Ok(served)
}

/// Each is a name, and where it came from.
pub fn check_names<'a>(named: impl Iterator<Item = (&'a str, &'a Path)>) -> Result<()> {
    let mut seen = std::collections::HashMap::new();
    for (name, path) in named {
        if let Some(other) = seen.insert(name, path) {
            bail!("{other:?} and {path:?} would both be served as {name:?}; rename one, or leave it out");
        }
    }
    Ok(())
}

struct Loader {
    artifact: Arc<Artifact>,
    settings: Settings,
}

impl Parts for Loader {
    fn vocabulary(&self) -> Result<Vocabulary, String> {
        runner::vocabulary(&self.artifact).map_err(|error| format!("{error:#}"))
    }

    fn load(&self) -> Result<Box<dyn Stepper>, String> {
        runner::load(&self.artifact, &self.settings)
    }

    fn lacks_gpu_memory(&self) -> bool {
        Engine::lacks_gpu_memory(&self.artifact, &self.settings)
    }
}

pub fn open(served: &Served) -> Result<Arc<Artifact>> {
    Ok(Arc::new(migrate::open(&served.path)?))
}

pub fn describe(
    served: Served,
    artifact: Arc<Artifact>,
    mut settings: Settings,
    disk_cache: Option<ByteSize>,
) -> Result<Model> {
    let summary = &artifact.manifest().summary;
    let planned = Some(summary.state_slots).filter(|&slots| slots > 0);
    let parallel = *settings.parallel.get_or_insert(planned.unwrap_or(PARALLEL));
    let needs = Engine::needs(&artifact, &settings).with_context(|| format!("cannot serve {:?}", served.path))?;
    let modified = served.path.metadata().and_then(|file| file.modified()).ok();
    let about = About {
        name: served.name.unwrap_or_else(|| summary.model.clone()),
        architecture: summary.architecture.clone(),
        parameters: summary.parameters,
        task: summary.task.clone(),
        dimensions: summary.dimensions,
        images: summary.images.clone(),
        quant: summary.quant.clone(),
        digest: artifact.identity().to_hex().to_string(),
        file_bytes: len_bytes(&served.path),
        modified_at: modified.and_then(|time| time.duration_since(UNIX_EPOCH).ok()).map_or(0, |time| time.as_secs()),
        context: needs.context,
        host_bytes: needs.host_bytes,
        gpu_bytes: needs.gpu_bytes,
    };
    let disk_cache = disk_cache.filter(|size| size.0 > 0).map(|size| open_disk_cache(size, &artifact)).transpose()?;
    Ok(Model { about, parallel, disk_cache, parts: Box::new(Loader { artifact, settings }) })
}

fn open_disk_cache(size: ByteSize, artifact: &Artifact) -> Result<DiskCache> {
    let folder = Cache::find()?.conversations();
    DiskCache::open(&folder, size.0, artifact.identity()).with_context(|| {
        format!("cannot keep conversations in {folder:?}; set POWERINFER_CACHE to a folder of your own")
    })
}
