//! `powerinfer pull`, `list` and `rm`: the models that are kept by name.

use std::collections::HashMap;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use artifact::{Artifact, ByteSize};
use engine::generate::DiskCache;
use serde_json::{Value, json};

use super::up::{self, Wish};
use super::{compile, positive, print, report, tokens};
use crate::cache::names::Named;
use crate::cache::{Cache, len_bytes, remove_unless_held, trades};
use crate::hub;

#[derive(clap::Args)]
pub struct Pull {
    /// Hugging Face names such as owner/repo:Q4_K_M, models' files, or folders of models
    #[arg(required = true)]
    models: Vec<String>,
    /// Tokens of cache to leave room for, such as 64k [default: the most, up to 32768, that costs under 10% of speed]
    #[arg(long, value_name = "N", value_parser = tokens)]
    ctx: Option<usize>,
    /// Sequences to leave room for [default: 4, or fewer where that would slow the model]
    #[arg(long, value_name = "N", value_parser = positive)]
    parallel: Option<usize>,
    /// The most RAM to use when it runs, such as 12GiB; weights past that stay on disk [default: most of the target's]
    #[arg(long, value_name = "SIZE")]
    ram: Option<ByteSize>,
    #[command(flatten)]
    compile: compile::Flags,
}

#[derive(clap::Args)]
pub struct List {
    /// Print the list as JSON
    #[arg(long)]
    json: bool,
}

#[derive(clap::Args)]
pub struct Remove {
    /// Names that `powerinfer list` shows
    #[arg(required = true)]
    names: Vec<String>,
}

pub fn pull(mut args: Pull) -> Result<()> {
    args.compile.ram = args.ram;
    let wish = Wish { flags: &args.compile, context: args.ctx, parallel: args.parallel, is_kept: true };
    let models = up::expand(&args.models)?;
    for model in &models {
        let pulled = up::find_or_compile(&model.to_string_lossy(), &wish);
        let pulled = if models.len() > 1 { pulled.with_context(|| format!("cannot pull {model:?}")) } else { pulled };
        print(report::plain(&pulled?.0))?;
    }
    Ok(())
}

pub fn list(args: List) -> Result<()> {
    let all = Cache::find()?.named();
    let describe = |(index, Named { label, entry }): (usize, &Named)| {
        let summary = entry.summary.clone().unwrap_or_default();
        json!({
            "name": label.name, "source": label.source, "spare": index > 0 && all[index - 1].label.name == label.name,
            "quant": summary.quant, "target": summary.target, "context": summary.context, "flags": trades(&summary).join(" "),
            "bytes": len_bytes(&entry.path), "path": entry.path.to_string_lossy(),
        })
    };
    let models: Vec<Value> = all.iter().enumerate().map(describe).collect();
    let size = |model: &Value| model["bytes"].as_u64().unwrap_or(0);
    let files: HashMap<&Value, u64> = models.iter().map(|model| (&model["path"], size(model))).collect();
    let total_bytes: u64 = files.values().sum();
    if args.json {
        return print(json!({"models": models, "total_bytes": total_bytes}));
    } else if models.is_empty() {
        return print("no models yet; get one with `powerinfer pull OWNER/REPO`");
    }
    let row = |model: &Value| {
        let text = |key: &str| model[key].as_str().filter(|text| !text.is_empty()).unwrap_or("unknown").to_owned();
        [
            text("name") + if model["spare"] == true { " (spare)" } else { "" },
            text("source"),
            text("quant"),
            text("target"),
            format!("{} {}", model["context"], model["flags"].as_str().unwrap_or_default()).trim_end().into(),
            ByteSize(size(model)).to_string(),
        ]
    };
    let mut rows: Vec<[String; 6]> = models.iter().map(row).collect();
    rows.push(["total", "", "", "", "", &ByteSize(total_bytes).to_string()].map(String::from));
    print(report::table(["NAME", "SOURCE", "QUANT", "TARGET", "CONTEXT", "SIZE"], &rows))
}

pub fn remove(args: Remove) -> Result<()> {
    let cache = Cache::find()?;
    // A wrong name must be refused before anything is removed.
    let find = |name: &String| {
        let found = cache.with_name(name);
        if found.is_empty() {
            bail!("there is no model named {name:?}; `powerinfer list` shows the names");
        }
        Ok(found)
    };
    let doomed: Vec<Vec<Named>> = args.names.iter().map(find).collect::<Result<_>>()?;
    for (name, artifacts) in args.names.iter().zip(doomed) {
        let freed_bytes = artifacts.iter().map(|named| remove_one(named, &cache)).sum::<Result<u64>>()?;
        print(report::plain(&format!("removed {name}, and freed {}", ByteSize(freed_bytes))))?;
    }
    cache.tidy();
    Ok(())
}

/// Returns the bytes that were freed. An artifact that has another name too stays under that.
fn remove_one(Named { label, entry }: &Named, cache: &Cache) -> Result<u64> {
    let records = || cache.entries().into_iter().filter_map(|entry| Some((entry.path, entry.record?)));
    let mut record = records().find(|(path, _)| *path == entry.path).map(|(_, record)| record);
    record.iter_mut().for_each(|record| record.labels.retain(|other| other.name != label.name));
    let mut freed_bytes = match record.filter(|record| !record.labels.is_empty()) {
        Some(record) => cache.write_record(&entry.path, &record).map(|()| 0)?,
        None => remove_artifact(&entry.path, cache).with_context(|| format!("cannot remove {:?}", label.name))?,
    };
    let in_use: Vec<String> = records().flat_map(|(_, record)| record.labels).map(|label| label.path).collect();
    for download in hub::downloads()? {
        let folder = std::path::absolute(&download.folder)?;
        let holds = |path: &String| Path::new(path).starts_with(&folder);
        if holds(&label.path) && !in_use.iter().any(holds) {
            freed_bytes += download.remove()?;
        }
    }
    Ok(freed_bytes)
}

/// Its saved conversations go too.
fn remove_artifact(path: &Path, cache: &Cache) -> Result<u64> {
    let identity = Artifact::open(path).ok().map(|artifact| artifact.identity());
    let mut freed_bytes = len_bytes(path);
    ensure!(remove_unless_held(path)?, "it is in use; stop the server or the command that has it");
    for file in identity.iter().flat_map(|&identity| DiskCache::files(&cache.conversations(), Some(identity))) {
        freed_bytes += len_bytes(&file);
        remove_unless_held(&file)?;
    }
    Ok(freed_bytes)
}
