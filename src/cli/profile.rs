//! `powerinfer profile`: measures what fires, merges profiles, and embeds them.

mod generate;
mod texts;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use artifact::profile::{self as stored, spread};
use artifact::{Artifact, Draft, DraftError, Readers};
use compiler::{Compilation, Options, Profile, Progress, Source};
use models::Model;
use models::graph::Graph;
use text::Tokenizer;

use super::{compile, inspect, load, positive, print, progress};
use crate::cache::Cache;
use crate::hub;

/// Text is read in passages of at most this many tokens, each from a fresh start.
const WINDOW: usize = 512;
/// Fewer tokens than these rank neurons little better than chance does.
const LEAST_TOKENS: usize = 256;
const TEXT_TOKENS: usize = 16_384;
/// Writing a token takes many times as long as reading one.
const GENERATED_TOKENS: usize = 8_192;

#[derive(clap::Args)]
pub struct Args {
    /// A GGUF file, a folder of safetensors, a Hugging Face name, or an artifact
    model: String,
    /// Plain text, or JSON Lines of chats; may be repeated [default: text that the model writes, unless --profile is given]
    #[arg(long, value_name = "FILE")]
    text: Vec<PathBuf>,
    /// The most tokens to profile, taken evenly from all the text [default: 16384, or 8192 that the model writes]
    #[arg(long, value_name = "N", value_parser = token_count)]
    tokens: Option<usize>,
    /// The profile to write. Those given with --profile are merged into it
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
    /// Also write a copy of the GGUF file that holds the profile, without any of its text
    #[arg(long, value_name = "OUT.gguf")]
    embed: Option<PathBuf>,
    /// Print the profile's description as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    load: load::Flags,
    #[command(flatten)]
    compile: compile::Flags,
}

fn token_count(text: &str) -> Result<usize, String> {
    positive(text).ok().filter(|&count| count >= LEAST_TOKENS).ok_or_else(|| format!("give {LEAST_TOKENS} or more"))
}

pub fn run(mut args: Args) -> Result<()> {
    args.compile.ram = args.load.ram;
    // Whatever can fail quickly comes before the model runs.
    let only_merges = !args.compile.profile.is_empty() && args.text.is_empty() && args.tokens.is_none();
    stored::Profile::check_writable(&args.output, if only_merges { Readers::Anyone } else { Readers::Owner })?;
    let texts = args.text.iter().map(|path| texts::read(path)).collect::<Result<Vec<_>>>()?;
    let path = resolve(&args, only_merges)?;
    let mut source = args.compile.open(&path, args.load.ctx)?;
    ensure!(source.model.graph.task.is_generating(), "this model embeds or ranks texts, and needs no profile");
    let copy = args.embed.as_deref().map(|to| start_copy(&source.model, &path, to, &args.output)).transpose()?;

    let given = source.profile.take().filter(|_| !args.compile.profile.is_empty());
    let profile = match given {
        Some(given) if only_merges => given,
        Some(mut given) => {
            given.merge(measure(&args, &source, &path, &texts)?);
            given
        }
        None => measure(&args, &source, &path, &texts)?,
    };
    profile.stored().write(&args.output)?;
    tracing::info!("wrote {:?}", args.output);
    if let Some((copy, to)) = copy.zip(args.embed) {
        profile.embed(&path, &mut copy.file()).with_context(|| format!("cannot write {to:?}"))?;
        copy.commit().map_err(|cause| refusal(&to, cause))?;
        tracing::info!("wrote {to:?}");
    }
    print(inspect::describe_profile(profile.stored(), args.json))
}

/// Nothing is downloaded for a model that could not be measured. Merging needs no plan and no artifact.
fn resolve(args: &Args, only_merges: bool) -> Result<PathBuf> {
    if only_merges || !hub::is_repository(&args.model) {
        return args.compile.resolve_checked(&args.model, None, |_| Ok(()));
    }
    let target = args.compile.target()?;
    args.compile.resolve_checked(&args.model, Some(&Cache::find()?.make_folder()?), |graph| {
        target.forecast(graph, &options(args, Path::new(&args.model), graph)?)?;
        Ok(())
    })
}

fn context(args: &Args, graph: &Graph) -> usize {
    args.load.ctx.unwrap_or(graph.max_context.min(generate::PARALLEL * WINDOW))
}

fn options(args: &Args, path: &Path, graph: &Graph) -> Result<Options> {
    let parallel = if args.text.is_empty() { generate::PARALLEL } else { 1 };
    let options = args.compile.options(path, Some(context(args, graph)), Some(parallel))?;
    // A profile is of the model itself, and fitting a budget would need one already.
    Ok(Options { max_kl: None, ..options })
}

/// It may replace the model itself or an earlier copy of it, since then no weight is lost.
fn start_copy(model: &Model, from: &Path, to: &Path, output: &Path) -> Result<Draft> {
    ensure!(
        from.is_file() && !Artifact::is_one(from) && model.metadata.integer("split.count").unwrap_or(0) < 2,
        "--embed copies a model that is one GGUF file, and {from:?} is not; give the profile to --profile instead"
    );
    ensure!(std::path::absolute(to)? != std::path::absolute(output)?, "-o and --embed name one file; give two");
    // A link in Hugging Face's cache leads to a file that is named for its hash, and that other programs share.
    ensure!(!to.is_symlink(), "{to:?} is a link, so it is left as it is; choose another name with --embed");
    let from = from.canonicalize()?;
    let may_replace = move |old: &Path| old == from || Profile::is_embedded_copy(&from, old);
    let notes = Cache::options().draft_notes;
    Draft::create(to, Readers::Anyone, notes.as_deref(), may_replace).map_err(|cause| refusal(to, cause))
}

fn refusal(to: &Path, cause: DraftError) -> anyhow::Error {
    match cause {
        DraftError::InTheWay => {
            anyhow!("{to:?} exists and is not this model, so it is left as it is; choose another name with --embed")
        }
        cause => anyhow!("cannot write {to:?}: {cause}; check that its folder exists and is writable"),
    }
}

fn measure(args: &Args, source: &Source, path: &Path, texts: &[texts::Text]) -> Result<Profile> {
    let tokenizer = Arc::new(source.tokenizer()?);
    let window = WINDOW.min(context(args, &source.model.graph));
    let read = (!texts.is_empty()).then(|| passages_of(args, texts, &tokenizer, window)).transpose()?;

    let options = options(args, path, &source.model.graph)?;
    let compilation = Compilation::plan(source, &args.compile.target()?, &options)?.with_samples();
    let cache = Cache::find()?;
    cache.tidy();
    let bar = compile::packing(&compilation);
    let artifact = Arc::new(compilation.write_temporary(&cache.make_folder()?, &mut |bytes| bar.inc(bytes))?);
    drop(bar);

    let settings = engine::Settings { context: Some(window), ..args.load.settings() };
    let passages = match read {
        Some(passages) => passages,
        None => generate::passages(&artifact, &settings, &tokenizer, args.tokens.unwrap_or(GENERATED_TOKENS), window)?,
    };
    let tokens = passages.iter().map(Vec::len).sum::<usize>();
    tracing::info!("profiling {tokens} tokens on {}", super::report::plain(&artifact.manifest().summary.target));
    let reading = progress("profiling", tokens as u64, "{pos}/{len} tokens");
    let training = std::sync::OnceLock::new();
    let show = |done| match done {
        Progress::Tokens(count) => reading.inc(count as u64),
        Progress::Training(count) => {
            reading.finish_and_clear();
            tracing::info!("training {count} predictors");
            training.get_or_init(|| progress("training", count as u64, "{pos}/{len} layers")).tick();
        }
        Progress::Trained => training.get().into_iter().for_each(|bar| bar.inc(1)),
    };
    Ok(Profile::measure(&source.model, &artifact, &settings, &passages, &show)?)
}

fn passages_of(args: &Args, texts: &[texts::Text], tokenizer: &Arc<Tokenizer>, window: usize) -> Result<Vec<Vec<u32>>> {
    let passages = texts.iter().map(|text| text.passages(tokenizer, window)).collect::<Result<Vec<_>>>()?.concat();
    let (total, most) = (passages.iter().map(Vec::len).sum::<usize>(), args.tokens.unwrap_or(TEXT_TOKENS));
    ensure!(
        total >= LEAST_TOKENS,
        "the text has {total} tokens, which is too short to profile; give at least {LEAST_TOKENS}, and {TEXT_TOKENS} if \
         you can, or leave --text out"
    );
    if total > most && args.tokens.is_none() {
        tracing::info!("the text has {total} tokens, so passages are taken evenly from it; --tokens takes more");
    }
    Ok(spread(passages, most))
}
