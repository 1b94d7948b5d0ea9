//! `powerinfer up`: from a model's name to a running server.

mod beside;
mod folder;

use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context, Result, ensure};
use artifact::Artifact;
use compiler::{Card, Compilation, Options, Source, Target};

use super::serve::models::{Served, check_names};
use super::{compile, doctor, migrate, progress, report, serve};
use crate::cache::names::{self, Named, name_of};
use crate::cache::{Cache, Label, Record, Wanted, hold, short_hash};

#[derive(clap::Args)]
pub struct Args {
    /// Names that `list` shows, Hugging Face names such as owner/repo:Q4_K_M, models' files, or folders of models
    #[arg(default_value = "HuggingFaceTB/SmolLM2-135M-Instruct")]
    models: Vec<String>,
    #[command(flatten)]
    compile: compile::Flags,
    #[command(flatten)]
    serve: serve::Flags,
}

/// What a command asks of the artifact that it runs.
pub struct Wish<'a> {
    pub flags: &'a compile::Flags,
    pub context: Option<usize>,
    pub parallel: Option<usize>,
    /// Whether the cache is to keep it until it is removed.
    pub is_kept: bool,
}

impl Wish<'_> {
    fn pulled_at(&self) -> Option<SystemTime> {
        self.is_kept.then(SystemTime::now)
    }
}

/// The models that arguments stand for, of which a folder may hold several.
pub fn expand(arguments: &[String]) -> Result<Vec<PathBuf>> {
    let mut models = Vec::new();
    for argument in arguments {
        match Path::new(argument) {
            path if path.is_dir() && !folder::is_model(path) => models.extend(folder::models_in(path)?),
            path => models.push(path.to_owned()),
        }
    }
    Ok(models)
}

pub fn run(mut args: Args) -> Result<()> {
    args.compile.ram = args.serve.load.ram;
    let models = expand(&args.models)?;
    // Compiling takes minutes, so what can be refused is refused first.
    args.serve.check_count(models.len())?;
    let local: Vec<(String, &Path)> =
        models.iter().filter(|path| path.exists()).map(|path| (name_of(path), &**path)).collect();
    check_names(local.iter().map(|(name, path)| (name.as_str(), *path)))?;
    let wish =
        Wish { flags: &args.compile, context: args.serve.load.ctx, parallel: args.serve.parallel, is_kept: false };
    // Among several models, the flags are for those that have yet to be compiled.
    let has_sources = models.iter().any(|path| !Artifact::is_one(path));
    let served = |model: &PathBuf, wish: &Wish<'_>| match Artifact::is_one(model) {
        true if has_sources => Ok(Served::under_its_name(model.clone())),
        true => check_compiled(model, wish.flags).map(|()| Served::under_its_name(model.clone())),
        false => {
            let given = model.to_string_lossy();
            let (listed, path) = find_or_compile(&given, wish)?;
            // A file is served under its own name, even if the cache has that for another.
            Ok(Served { name: Some(if model.exists() { compile::model_name(&given, model) } else { listed }), path })
        }
    };
    let served = match &models[..] {
        [only] => vec![served(only, &wish)?],
        _ => serve_together(&models, &wish, served)?,
    };
    serve::serve(served, args.serve)
}

/// The wish is for the chat models, or if there is none, for all.
fn serve_together(
    models: &[PathBuf],
    wish: &Wish<'_>,
    served: impl Fn(&PathBuf, &Wish<'_>) -> Result<Served>,
) -> Result<Vec<Served>> {
    let failure = |model: &PathBuf| format!("cannot serve {model:?}");
    let generates = |model: &PathBuf| beside::generates(&model.to_string_lossy()).with_context(|| failure(model));
    let are_chatting: Vec<bool> = models.iter().map(generates).collect::<Result<_>>()?;
    let has_chat = are_chatting.contains(&true);
    let mut cards = beside::Cards::default();
    let mut all = Vec::new();
    for (model, is_chatting) in models.iter().zip(are_chatting) {
        let is_first = is_chatting || !has_chat || Artifact::is_one(model);
        let own = is_first.then(|| served(model, wish)).transpose().with_context(|| failure(model))?;
        own.iter().filter(|_| is_chatting).for_each(|own| cards.add_chat_model(&own.path));
        all.push(own);
    }
    let mut beside = |model: &PathBuf| {
        let flags = cards.place(&model.to_string_lossy(), wish.flags)?;
        served(model, &Wish { flags: &flags, context: None, parallel: None, is_kept: false })
    };
    let fill =
        |(own, model): (Option<Served>, _)| own.map_or_else(|| beside(model).with_context(|| failure(model)), Ok);
    all.into_iter().zip(models).map(fill).collect()
}

fn check_compiled(path: &Path, flags: &compile::Flags) -> Result<()> {
    ensure!(flags.are_plain(), "{path:?} is compiled already; give those flags to powerinfer-compile");
    Ok(())
}

/// An artifact as it is, or a model compiled as `up` would.
pub fn artifact_or_compiled(
    model: &str,
    flags: &compile::Flags,
    context: Option<usize>,
    parallel: Option<usize>,
) -> Result<PathBuf> {
    match Path::new(model) {
        path if Artifact::is_one(path) => check_compiled(path, flags).map(|()| path.to_owned()),
        _ => Ok(find_or_compile(model, &Wish { flags, context, parallel, is_kept: false })?.1),
    }
}

/// The model's name in the cache, and a cached artifact of it that fits the target, compiled now if there is none.
///
/// A cached model that is called by its name is compiled again only if it has to be, and then from its artifact, so its own
/// files are not needed.
pub fn find_or_compile(model: &str, wish: &Wish<'_>) -> Result<(String, PathBuf)> {
    let Some(Named { label, entry }) = names::find(Path::new(model)) else {
        return compiled(model, None, None, wish);
    };
    let cache = Cache::find()?;
    hold(&entry.path);
    let summary = entry.summary.unwrap_or_default();
    let has_room = wish.context.is_none_or(|context| context <= summary.context)
        && wish.parallel.is_none_or(|parallel| summary.state_slots == 0 || parallel <= summary.state_slots);
    let mut as_compiled = compile::Flags::default();
    as_compiled.ram = wish.flags.ram.filter(|ram| summary.stated.ram == Some(ram.0));
    let is_variant = *wish.flags != as_compiled || !has_room && (wish.is_kept || !summary.gpus.is_empty());
    let label = Label { pulled_at: wish.pulled_at(), is_variant: !wish.is_kept, ..label };
    let name = label.name.clone();
    let own = entry.record.clone().map(|old| Record { labels: vec![label], ..old });
    if is_variant {
        return compiled(model, Some(&entry.path), own, wish);
    }
    cache.note_use(&entry.path);
    if let Some((mut own, old)) = own.zip(entry.record).filter(|_| wish.is_kept) {
        own.inherit(&old);
        cache.write_record(&entry.path, &own)?;
    }
    Ok((name, migrate::open(&entry.path)?.path().to_owned()))
}

/// `named` is the cached artifact that `model` names, if it names one, and `parent` the record to start from.
fn compiled(model: &str, named: Option<&Path>, parent: Option<Record>, wish: &Wish<'_>) -> Result<(String, PathBuf)> {
    let &Wish { flags, context, parallel, .. } = wish;
    let cache = Cache::find()?;
    let earlier = named.map(Artifact::open).transpose()?;
    let own_target = earlier.as_ref().filter(|_| !flags.choose_target()).map(Target::of).transpose()?;
    let is_auto = own_target.is_none() && flags.is_auto();
    let mut target = own_target.map_or_else(|| flags.target(), Ok)?;
    if is_auto && doctor::measure_once(&target, flags.backend) {
        target = flags.target()?;
    }
    let path = match named {
        Some(path) => path.to_owned(),
        None => flags.resolve(model, &target, context, parallel, Some(&cache.make_folder()?))?,
    };
    // Taken first, so that a change at any later time shows. A bad model is better described by its reader.
    let stamps = Cache::stamps(&path);
    let source = flags.open(&path, context)?;
    let stamps = stamps?;
    let mut options = flags.options(&path, context, parallel)?;
    earlier.iter().for_each(|old| compile::earlier::keep(&old.manifest().summary, flags, &target, &mut options));
    let compilation = Compilation::plan(&source, &target, &options)?;
    let summary = compilation.summary().clone();
    let own = match parent {
        Some(parent) => Record { release: Record::release(), ..parent },
        None => {
            let digest = cache.digest(&stamps, |len_bytes| progress("hashing", len_bytes, "{bytes}/{total_bytes}"))?;
            let own = Record::new(&path, &digest, if path.is_dir() { &summary.quant } else { "" })?;
            let name = cache.name_for(&compile::model_name(model, &path), &own, &summary.quant);
            let whole_path = std::path::absolute(&path)?;
            let given = if Path::new(model).exists() { whole_path.to_string_lossy() } else { model.into() };
            let label = Label { pulled_at: wish.pulled_at(), ..Label::new(name, given.into(), &whole_path) };
            Record { labels: vec![label], ..own }
        }
    };
    let name = own.labels[0].name.clone();
    let record = Record { request: request(&source, &target, is_auto, &options), speeds: speeds(&target), ..own };
    let plan = format!("{} {}", source.fingerprint(), compilation.fingerprint());
    let output = cache.path_for(&summary.model, &record, &plan);
    let wanted = Wanted { path: &output, record: &record, summary: &summary, len_bytes: compilation.weight_bytes() };
    let found = cache.find_or_add(&wanted, || {
        eprintln!("{}", report::plan(&summary));
        compile::write(compilation, &output)?;
        if Cache::stamps(&path).ok().as_ref() != Some(&stamps) {
            std::fs::remove_file(&output)?;
            anyhow::bail!("{path:?} changed while it was compiled; run this again once it is complete");
        }
        Ok(())
    })?;
    Ok((name, found))
}

/// What was asked for, apart from the context, and whatever the flags' spelling.
fn request(source: &Source, target: &Target, is_auto: bool, options: &Options) -> String {
    let Options { kv, hot_fraction, max_kl, stream, predictor, split, ram, .. } = options;
    // This machine's free memory and measured speeds change, and the request stays the same.
    let kind = |card: &Card| Card { budget_bytes: 0, memory_gbps: 0.0, link_gbps: 0.0, ..card.clone() };
    let cards: Vec<Card> = if is_auto { target.cards.iter().map(kind).collect() } else { target.cards.clone() };
    let host = Some(target.host).filter(|_| !is_auto && !cards.is_empty());
    let choices = (kv, hot_fraction, max_kl, stream, predictor, split, ram);
    short_hash(format!("{} {choices:?} {cards:?} {host:?}", source.fingerprint()))
}

/// The speeds that decide how the CPU and the cards share the work.
fn speeds(target: &Target) -> String {
    let links: Vec<f64> = target.cards.iter().map(|card| card.link_gbps).collect();
    let host = [target.host.read_gbps, target.host.bus_gbps].into_iter().chain(target.host.multiply_gops);
    let host = Some(Vec::from_iter(host)).filter(|_| !links.is_empty());
    format!("{links:?} {host:?}")
}
