//! `powerinfer-compile`, and the flags that other commands share with it.

pub mod earlier;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use artifact::{Artifact, ByteSize, Summary};
use compiler::{Backend, CacheType, Compilation, Machine, Options, Predictor, Profile, Source, Split, Target};
use models::graph::Graph;
use models::{Eyes, Quant};

use super::{positive, print, progress, report, tokens};
use crate::cache::names::{self, name_of};
use crate::cache::{Cache, file_stem};
use crate::hub;

/// Compiles a model into an artifact that is specialised for some hardware.
#[derive(clap::Parser)]
#[command(name = "powerinfer-compile", version)]
pub struct Args {
    /// A GGUF file, a folder of safetensors, a Hugging Face name such as owner/repo:Q4_K_M, or an artifact
    model: String,
    #[command(flatten)]
    flags: Flags,
    /// Tokens of cache to leave room for, such as 64k [default: the most, up to 32768, that costs under 10% of speed]
    #[arg(long, value_name = "N", value_parser = tokens)]
    ctx: Option<usize>,
    /// Sequences to leave room for [default: 4, fewer where that would slow the model, or an artifact's own]
    #[arg(long, value_name = "N", value_parser = positive)]
    parallel: Option<usize>,
    /// The most RAM to use when it runs, such as 12GiB; weights past that stay on disk [default: most of the target's, or an artifact's own]
    #[arg(long, value_name = "SIZE")]
    ram: Option<ByteSize>,
    /// Compile an artifact again for this release, with the target and the options that it has
    #[arg(long, conflicts_with_all = ["compile", "ctx", "parallel", "ram"])]
    migrate: bool,
    /// The artifact to write [default: the model's name with .pinfer, in this folder]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Print the plan from the model's header, and write nothing
    #[arg(long)]
    dry_run: bool,
    /// Print the plan as JSON
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Debug, PartialEq, clap::Parser)]
#[command(about = None, long_about = None)]
#[group(id = "compile")]
pub struct Flags {
    /// auto (this machine), cpu, a TOML file, or cards such as 2x1050ti or 3060:8GiB+1050ti [default: auto]
    #[arg(long)]
    target: Option<String>,
    /// Memory that --target auto leaves free on each card [default: 512MiB under Windows, or 256MiB on one that drives a display]
    #[arg(long, value_name = "SIZE", value_parser = headroom)]
    headroom: Option<ByteSize>,
    /// A profile or an imatrix of this model, which tells what is hot; repeat it to merge several
    #[arg(long, value_name = "FILE")]
    pub profile: Vec<PathBuf>,
    /// Skip cold work for speed, at a mean KL of at most this on the profile's text [default: 0, or an artifact's own]
    #[arg(long, value_name = "KL", value_parser = fraction)]
    max_kl: Option<f64>,
    /// Whether to guess experts a layer ahead: auto (where they come from disk, or the profile shows a gain), on (its MLP), router, or off [default: auto]
    #[arg(long, value_name = "WHEN")]
    predictor: Option<Predictor>,
    /// What guesses tokens: a small model with the same vocabulary, a drafter's file, none, or always [default: auto, the model's own where that is predicted to pay]
    #[arg(long, value_name = "MODEL")]
    draft: Option<String>,
    /// The encoder that reads images: an mmproj file, or none [default: auto, the one that comes with the model]
    #[arg(long, value_name = "FILE")]
    mmproj: Option<PathBuf>,
    /// The most tokens for an image; larger ones are scaled down [default: the model's usual number, within half the context]
    #[arg(long, value_name = "N", value_parser = positive)]
    image_tokens: Option<usize>,
    /// The type that safetensors are quantised to [default: Q8_0, or F16 for a BERT]
    #[arg(long, value_name = "TYPE")]
    quant: Option<Quant>,
    /// The most of the FFN or expert bytes to keep on the GPUs, from 0 to 1
    #[arg(long, value_name = "F", value_parser = fraction)]
    hot_fraction: Option<f64>,
    /// Let the CPU compute all cold weights while decoding, so that none cross the link
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    no_stream: Option<bool>,
    /// How several GPUs divide the model [default: auto]
    #[arg(long, value_parser = ["auto", "layers", "neurons"])]
    split: Option<String>,
    /// The type of the cache: f16, or q8, which takes about half the memory and loses a little quality [default: f16, or an artifact's own]
    #[arg(long, value_name = "TYPE", value_parser = cache_type)]
    kv: Option<CacheType>,
    /// Reach a --ctx past the model's own with YaRN, if its makers prescribe that; short texts lose a little quality
    #[arg(long)]
    yarn: bool,
    /// What runs the kernels: cuda or vulkan [default: cuda, for cards that have it]
    #[arg(long, value_name = "NAME")]
    pub backend: Option<Backend>,
    /// Loading takes this flag too, so each command passes it on.
    #[arg(skip)]
    pub ram: Option<ByteSize>,
}

fn fraction(text: &str) -> Result<f64, String> {
    text.parse()
        .ok()
        .filter(|fraction| (0.0..=1.0).contains(fraction))
        .ok_or_else(|| "give a number from 0 to 1".into())
}

/// llama.cpp's name for the 8-bit cache is `q8_0`.
pub fn cache_type(text: &str) -> Result<CacheType, String> {
    match text.trim().to_ascii_lowercase().as_str() {
        "q8_0" => Ok(CacheType::Q8),
        name => name.parse(),
    }
}

fn headroom(text: &str) -> Result<ByteSize, String> {
    if text.trim() == "0" { Ok(ByteSize(0)) } else { text.parse() }
}

impl Default for Flags {
    fn default() -> Self {
        clap::Parser::parse_from([""])
    }
}

impl Flags {
    pub fn is_auto(&self) -> bool {
        self.target.as_ref().is_none_or(|target| target.trim().eq_ignore_ascii_case("auto"))
    }

    pub fn choose_target(&self) -> bool {
        self.target.is_some() || self.headroom.is_some() || self.backend.is_some()
    }

    /// Whether they ask for nothing but the defaults.
    pub fn are_plain(&self) -> bool {
        self.is_auto() && *self == Self { target: self.target.clone(), ram: self.ram, ..Self::default() }
    }

    pub fn target(&self) -> Result<Target> {
        let machine = Machine { headroom_bytes: self.headroom.map(|size| size.0), ..Cache::machine() };
        Ok(Target::parse_for(self.target.as_deref().unwrap_or("auto"), &machine, self.backend)?)
    }

    /// The model's path. A GGUF file is downloaded only once a plan has been made from its header.
    pub fn resolve(
        &self,
        model: &str,
        target: &Target,
        context: Option<usize>,
        parallel: Option<usize>,
        artifacts: Option<&Path>,
    ) -> Result<PathBuf> {
        self.resolve_checked(model, artifacts, |graph| {
            let mut graph = graph.clone();
            self.stretch(&mut graph, context)?;
            target.forecast(&graph, &self.options(Path::new(model), context, parallel)?)?;
            Ok(())
        })
    }

    /// The model's path. A GGUF file is downloaded only if the graph in its header passes the check.
    pub fn resolve_checked(
        &self,
        model: &str,
        artifacts: Option<&Path>,
        check: impl Fn(&Graph) -> Result<()>,
    ) -> Result<PathBuf> {
        if let Some(named) = names::find(Path::new(model)) {
            return Ok(named.entry.path);
        }
        let check = |graph: &Graph| {
            ensure!(
                self.quant.is_none(),
                "--quant applies to safetensors, and this is quantised already; leave it out"
            );
            check(graph)
        };
        let skips_drafter = !matches!(self.draft.as_deref(), None | Some("auto" | "always"));
        hub::resolve_for(
            model,
            &hub::Purpose {
                artifacts,
                wants_safetensors: self.quant.is_some(),
                skips_drafter,
                skips_mmproj: self.mmproj.as_deref().is_some_and(|path| path != "auto"),
                check_gguf: Some(&check),
            },
        )
    }

    fn stretch(&self, graph: &mut Graph, context: Option<usize>) -> Result<()> {
        let own = graph.max_context;
        let Some(context) = context.filter(|_| self.yarn) else {
            ensure!(!self.yarn, "--yarn needs a --ctx past the model's own {own} tokens; give one, or leave it out");
            return Ok(());
        };
        ensure!(
            context <= own || graph.stretched_context().is_some(),
            "--yarn is for Qwen's models, from files that have no scaling yet, and this one's context is at most {own} \
             tokens; change --ctx"
        );
        graph.stretch(context);
        Ok(())
    }

    pub fn open(&self, path: &Path, context: Option<usize>) -> Result<Source> {
        ensure!(
            self.quant.is_none() || path.is_dir(),
            "--quant applies to safetensors, and {path:?} is quantised already; leave it out"
        );
        let mut source = Source::open(path, self.quant.unwrap_or_default())?;
        self.stretch(&mut source.model.graph, context)?;
        self.choose_drafter(&mut source)?;
        self.choose_eyes(&mut source, path)?;
        if !self.profile.is_empty() {
            source.profile = Some(Profile::read(&source.model, &self.profile)?);
        }
        Ok(source)
    }

    fn choose_eyes(&self, source: &mut Source, model: &Path) -> Result<()> {
        let Some(path) = self.mmproj.as_deref().filter(|path| *path != "auto") else {
            source.find_eyes(model);
            return Ok(());
        };
        if path == "none" {
            source.model.drop_eyes();
            return Ok(());
        }
        let joined = Eyes::open(path, &source.model.graph.architecture).and_then(|eyes| source.model.set_eyes(&eyes));
        joined.with_context(|| format!("cannot read images with {path:?}"))
    }

    fn choose_drafter(&self, source: &mut Source) -> Result<()> {
        match self.draft.as_deref().unwrap_or("auto") {
            "auto" => source.model.graph.entries.draft.iter_mut().for_each(|own| own.is_wanted &= self.draft.is_none()),
            "none" => source.model.graph.drop_drafter(),
            "always" => source.insist_on_drafter()?,
            model => {
                let drafter = drafter_files(model).and_then(|path| Ok(source.drafter_at(&path)?));
                source.set_drafter(&drafter.with_context(|| format!("cannot draft with {model:?}"))?)?;
                source.insist_on_drafter()?;
            }
        }
        Ok(())
    }

    pub fn options(&self, path: &Path, context: Option<usize>, parallel: Option<usize>) -> Result<Options> {
        let earlier = Artifact::is_one(path).then(|| Artifact::open(path)).transpose()?;
        let earlier = earlier.as_ref().map(|artifact| &artifact.manifest().summary);
        let earlier_kv = earlier.and_then(|summary| summary.kv.parse().ok());
        Ok(Options {
            context,
            kv: self.kv.or(earlier_kv).unwrap_or_default(),
            hot_fraction: self.hot_fraction,
            max_kl: self.max_kl.or(earlier.and_then(|summary| summary.max_kl)).filter(|&max_kl| max_kl > 0.0),
            stream: self.no_stream != Some(true),
            ram: self.ram.map(|size| size.0),
            predictor: self.predictor.unwrap_or_default(),
            split: self.split.as_ref().and_then(|split| split.parse::<Split>().ok()),
            parallel,
            image_tokens: self.image_tokens,
            ..Cache::options()
        })
    }
}

/// A drafter is read from its own files, so a cached model's name stands for those.
fn drafter_files(model: &str) -> Result<PathBuf> {
    let remedy = "give --draft its GGUF file, its folder or its repository";
    let path = match names::find(Path::new(model)) {
        Some(named) => PathBuf::from(named.label.path),
        None => {
            hub::resolve_for(model, &hub::Purpose { skips_drafter: true, skips_mmproj: true, ..Default::default() })?
        }
    };
    ensure!(path.exists(), "the files that it was compiled from are gone; {remedy}");
    ensure!(!Artifact::is_one(&path), "it is compiled already; {remedy}");
    Ok(path)
}

pub fn write(compilation: Compilation<'_>, path: &Path) -> Result<Summary> {
    // What a killed compilation left may hold the space that this one needs.
    Cache::find().iter().for_each(Cache::tidy);
    let compilation = compilation.fit(path)?;
    let bar = packing(&compilation);
    Ok(compilation.write(path, &mut |bytes| bar.inc(bytes))?)
}

pub fn packing(compilation: &Compilation<'_>) -> indicatif::ProgressBar {
    progress("packing", compilation.weight_bytes(), "{bytes}/{total_bytes}")
}

pub fn run(mut args: Args) -> Result<()> {
    args.flags.ram = args.ram;
    let named = names::find(Path::new(&args.model));
    if let Some(named) = &named {
        args.model = named.entry.path.to_string_lossy().into();
    }
    let target = if args.migrate { own_target(Path::new(&args.model))? } else { args.flags.target()? };
    let path = if args.dry_run {
        hub::resolve_without_download(&args.model)?
    } else {
        args.flags.resolve(&args.model, &target, args.ctx, args.parallel, None)?
    };
    let source = args.flags.open(&path, args.ctx)?;
    let mut options = args.flags.options(&path, args.ctx, args.parallel)?;
    if Artifact::is_one(&path) {
        earlier::keep(&Artifact::open(&path)?.manifest().summary, &args.flags, &target, &mut options);
    }
    let compilation = Compilation::plan(&source, &target, &options)?;
    let mut summary = compilation.summary().clone();
    if !args.dry_run {
        let name = named.map_or_else(|| model_name(&args.model, &path), |named| named.label.name);
        let output = args.output.clone().unwrap_or_else(|| format!("{}.pinfer", file_stem(&name)).into());
        if args.output.is_none() {
            check_default_output(&output, &path, &summary, &source)?;
        }
        summary = write(compilation, &output)?;
        tracing::info!("wrote {output:?}");
    }
    print(if args.json { serde_json::to_string(&summary)? } else { report::plan(&summary) })
}

/// Nobody named the file, and an artifact may be the only copy of its model.
fn check_default_output(output: &Path, model: &Path, new: &Summary, source: &Source) -> Result<()> {
    ensure!(
        output.canonicalize().ok() != model.canonicalize().ok(),
        "the new artifact would replace {model:?}; name it with -o"
    );
    let Ok(artifact) = Artifact::open(output) else { return Ok(()) };
    let old = &artifact.manifest().summary;
    // A damaged artifact holds no model.
    let has_same_weights = || Source::open(output, Quant::default()).map_or(true, |old| old.is_same_model(source));
    ensure!(
        old.model == new.model && old.parameters == new.parameters && has_same_weights(),
        "{output:?} holds another model, {:?}, so it is left as it is; name the new artifact with -o",
        old.model
    );
    Ok(())
}

fn own_target(path: &Path) -> Result<Target> {
    ensure!(
        Artifact::is_one(path) || !path.exists(),
        "--migrate takes an artifact, and {path:?} is none; leave it out"
    );
    Ok(Target::of(&Artifact::open(path)?)?)
}

/// The name of the model's file, or for a folder from Hugging Face, of its repository.
pub fn model_name(model: &str, path: &Path) -> String {
    match model.split(':').next().and_then(|repository| Path::new(repository).file_name()) {
        Some(name) if path.is_dir() && !Path::new(model).exists() => name.to_string_lossy().into(),
        _ if path.is_dir() => name_of(&path.canonicalize().unwrap_or(path.into())),
        _ => name_of(path),
    }
}
