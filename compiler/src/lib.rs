//! PowerInfer's planner, packer and code emitters.
//!
//! ```text
//! Source ─→ stages ─→ plan ─→ lower ─→ Compilation ─→ emit ─→ pack ─→ artifact
//! ```
//!
//! Each pass imports only those before it. The loops that run several in turn are `driver` and `sparsity`.
//!
//! [`Compilation::plan`] reads only the model's header. [`Compilation::write`] streams its weights, and runs the model
//! only to fit a KL budget.

mod driver;
mod emit;
mod encoders;
mod error;
mod forecast;
mod lower;
mod pack;
mod plan;
mod profile;
mod quant_name;
mod source;
mod sparsity;
mod stages;
mod stored;
mod summary;
mod target;

use std::path::{Path, PathBuf};

use artifact::{Artifact, Destination, Encoder, Program, Readers, Summary, Summing, Writer};
pub use emit::find_llvm;
pub use error::CompileError;
pub use forecast::Forecast;
use lower::{Lowered, LoweredEncoder};
use models::Model;
use pack::Catalog;
use plan::{Plan, Sparsity};
pub use plan::{Predictor, Split};
pub use profile::{Mlp, Profile, Progress};
pub use source::{Source, read_graph_and_profile, read_vocabulary};
use sparsity::Scratch;
use stages::Staged;
pub use target::{Backend, Card, Host, Machine, Measurement, Target};
pub use templates::ops::CacheType;

/// The rows of a short chunk, which is enough to fill a GPU. A plan with cold weights may also have longer ones.
pub const PREFILL_ROWS: usize = 512;

#[derive(Clone, Debug)]
pub struct Options {
    /// Tokens of cache to leave room for. By default, the planner chooses.
    pub context: Option<usize>,
    /// How attention's keys and values are stored.
    pub kv: CacheType,
    /// Caps the share of FFN or expert bytes that is resident on the GPUs.
    pub hot_fraction: Option<f64>,
    /// The mean KL that skipping cold work may cost. By default nothing is skipped.
    pub max_kl: Option<f64>,
    /// Whether cold weights may cross the link during decoding.
    pub stream: bool,
    /// The most RAM for the process that runs the artifact, in bytes. By default, most of the target's memory.
    pub ram: Option<u64>,
    pub predictor: Predictor,
    /// By default, whichever is predicted to be faster.
    pub split: Option<Split>,
    /// Sequences whose recurrent state and windows to leave room for. By default, the planner chooses.
    pub parallel: Option<usize>,
    /// The rows of a long chunk of prefill, in whole short ones. By default, the planner chooses.
    pub prefill_chunk: Option<usize>,
    /// The most tokens for an image. By default the model's usual number, or fewer where that would fill the context.
    pub image_tokens: Option<usize>,
    /// Where emitted kernels are kept from one compilation to the next.
    pub kernel_cache: Option<PathBuf>,
    /// Where a file that is being written is noted, if it has a name; see [`artifact::Draft`].
    pub draft_notes: Option<PathBuf>,
    /// Without PTX or SPIR-V, only the simulator can run the artifact's kernels.
    pub emits_code: bool,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            context: None,
            kv: CacheType::F16,
            hot_fraction: None,
            max_kl: None,
            stream: true,
            ram: None,
            predictor: Predictor::Auto,
            split: None,
            parallel: None,
            prefill_chunk: None,
            image_tokens: None,
            kernel_cache: None,
            draft_notes: None,
            emits_code: true,
        }
    }
}

/// A model planned for a target, and ready to be written.
pub struct Compilation<'a> {
    source: &'a Source,
    staged: Staged<'a>,
    target: Target,
    options: Options,
    plan: Plan,
    lowered: Lowered,
    /// It is the whole model if that embeds or ranks, and otherwise reads the model's images.
    encoder: Option<LoweredEncoder>,
    summary: Summary,
    /// Which rows of a prefill the recording program samples, if any.
    stride: Option<usize>,
}

impl<'a> Compilation<'a> {
    pub fn plan(source: &'a Source, target: &Target, options: &Options) -> Result<Self, CompileError> {
        if options.image_tokens.is_some() && source.model.eyes.is_none() {
            let lacking =
                "this model has no encoder for images; give it one with --mmproj, or leave out --image-tokens";
            return Err(CompileError::Option(lacking.into()));
        }
        let staged = Staged::new(&source.model.graph)?;
        if !source.model.graph.task.is_generating() {
            let (plan, lowered, encoder) = encoders::choose(&staged, target, options)?;
            return Self::checked(source, staged, target.clone(), options.clone(), plan, (lowered, Some(encoder)));
        }
        options.max_kl.map_or(Ok(()), |max_kl| sparsity::check(source, max_kl))?;
        let (plan, lowered) = driver::choose(&staged, source.profile.as_ref(), target, options)?;
        let eyes =
            source.model.eyes.as_ref().map(|eyes| encoders::beside(&eyes.graph, (&plan, &lowered.program), options));
        Self::checked(source, staged, target.clone(), options.clone(), plan, (lowered, eyes.transpose()?))
    }

    fn checked(
        source: &'a Source,
        staged: Staged<'a>,
        target: Target,
        options: Options,
        plan: Plan,
        (lowered, encoder): (Lowered, Option<LoweredEncoder>),
    ) -> Result<Self, CompileError> {
        artifact::check(&lowered.program).map_err(|e| CompileError::Unsupported(e.to_string()))?;
        let housed = encoders::housed(&lowered.program, encoder.as_ref())?;
        let summary = summary::summarise(source, &staged, &target, &options, &plan, &housed);
        Ok(Self { source, staged, target, options, plan, lowered, encoder, summary, stride: None })
    }

    /// The model and then any encoder of its images, each with where its weights go.
    fn packed(&self) -> Vec<(&Model, &Catalog)> {
        let (model, encoded) = (&self.source.model, self.encoder.as_ref().map(|lowered| &lowered.catalog));
        let own = encoded.filter(|_| !model.graph.task.is_generating()).unwrap_or(&self.lowered.catalog);
        [(model, own)].into_iter().chain(model.eyes.as_deref().zip(encoded)).collect()
    }

    /// Makes the artifact one that [`Profile::measure`] can train predictors with.
    pub fn with_samples(self) -> Self {
        Self { stride: Some(profile::stride(&self.source.model.graph)), ..self }
    }

    pub fn summary(&self) -> &Summary {
        &self.summary
    }

    /// Its kernels have no PTX or SPIR-V yet.
    #[doc(hidden)]
    pub fn program(&self) -> &Program {
        &self.lowered.program
    }

    /// The bytes of packed weights, which are nearly all of the artifact.
    pub fn weight_bytes(&self) -> u64 {
        self.packed().iter().flat_map(|(_, catalog)| &catalog.sections).map(|section| section.len_bytes).sum()
    }

    /// Equal for two plans of one [`Source`] that would run alike, however they were asked for.
    pub fn fingerprint(&self) -> blake3::Hash {
        let limits = (self.options.ram, self.summary.pin_limit);
        let described = serde_json::to_vec(&(&self.lowered.catalog, self.options.max_kl, self.summary.context, limits));
        let described = described.expect("a catalog holds only plain data");
        let encoder = self.encoder.as_ref().map(|lowered| lowered.encoder.to_bytes()).unwrap_or_default();
        blake3::Hasher::new().update(&described).update(&self.lowered.program.to_bytes()).update(&encoder).finalize()
    }

    /// Fails now if the artifact cannot be written there. Under a KL budget it keeps the profile's text.
    pub fn destination(&self, path: &Path) -> Result<Destination, CompileError> {
        let readers = if self.options.max_kl.is_some() { Readers::Owner } else { Readers::Anyone };
        Ok(Destination::new(path, readers, self.options.draft_notes.as_deref())?)
    }

    /// Fits a KL budget, unless there is none or it has been fitted. That runs the model, from files beside `path`.
    pub fn fit(mut self, path: &Path) -> Result<Self, CompileError> {
        let Some(Sparsity { max_kl, fit: None }) = self.plan.sparsity else { return Ok(self) };
        // Fitting takes minutes, which a bad path would waste.
        self.destination(path)?;
        let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
        let scratch = Scratch { folder, notes: self.options.draft_notes.as_deref() };
        let fit = sparsity::fit(self.source, &self.staged, &self.plan, max_kl, scratch)?;
        self.plan.sparsity = Some(Sparsity { max_kl, fit: Some(fit) });
        let lowered = lower::lower(&self.staged, self.source.profile.as_ref(), &self.plan);
        Self::checked(self.source, self.staged, self.target, self.options, self.plan, (lowered, self.encoder))
    }

    /// Writes the artifact, and tells `progress` of each run of weight bytes. After a failure, `path` is as it was.
    pub fn write(self, path: &Path, progress: &mut (dyn FnMut(u64) + Send)) -> Result<Summary, CompileError> {
        let fitted = self.fit(path)?;
        let summary = fitted.summary.clone();
        let destination = fitted.destination(path)?;
        fitted.fill(destination, progress)?.finish()?;
        Ok(summary)
    }

    /// Writes the artifact to the disk of `folder`, where it has no name and lasts until it is dropped.
    pub fn write_temporary(
        self,
        folder: &Path,
        progress: &mut (dyn FnMut(u64) + Send),
    ) -> Result<Artifact, CompileError> {
        if self.options.max_kl.is_some() {
            return Err(CompileError::Option("a temporary artifact takes no KL budget; leave it out".into()));
        }
        let destination = Destination::temporary(folder, self.options.draft_notes.as_deref())?;
        Ok(self.fill(destination, progress)?.finish_unnamed()?)
    }

    fn fill(
        mut self,
        destination: Destination,
        progress: &mut (dyn FnMut(u64) + Send),
    ) -> Result<Writer, CompileError> {
        let Self { source, staged, target, options, plan, lowered, encoder, stride, .. } = &mut self;
        let emit = |program: &mut Program| match options.emits_code {
            true => emit::emit(program, options.kernel_cache.as_deref()),
            false => Ok(()),
        };
        let mut described = vec![(target::SECTION, target.to_toml().into())];
        if source.model.graph.task.is_generating() {
            let mut recording = lower::recording(&source.model, staged, source.profile.as_ref(), plan, *stride);
            // The recording program has all the usual one's kernels, and hands them back.
            emit(&mut recording.program)?;
            described.extend(recording.into_sections(&mut lowered.program));
        } else {
            emit(&mut lowered.program)?;
        }
        if let Some(LoweredEncoder { encoder, .. }) = encoder {
            emit(&mut encoder.program)?;
            described.push((Encoder::SECTION, encoder.to_bytes()));
        }
        let packed = self.packed();
        described.extend(self.source.stored_sections(&packed, self.options.max_kl.is_some()));
        write_sections(&self.lowered.program, &packed, described, self.summary.clone(), destination, progress)
    }
}

/// `described` has the small sections, but for the program.
fn write_sections(
    program: &Program,
    packed: &[(&Model, &Catalog)],
    described: Vec<(&str, Vec<u8>)>,
    summary: Summary,
    destination: Destination,
    progress: &mut (dyn FnMut(u64) + Send),
) -> Result<Writer, CompileError> {
    let small: Vec<_> = [(artifact::PROGRAM, program.to_bytes())].into_iter().chain(described).collect();
    let sections = packed.iter().flat_map(|(_, catalog)| &catalog.sections);
    let weights = sections.map(|section| (section.name.as_str(), section.len_bytes));
    let (mut summing, sums_bytes) = Summing::new(weights.clone().map(|(_, len_bytes)| len_bytes));
    let sizes = small.iter().map(|(name, bytes)| (*name, bytes.len() as u64)).chain(weights);
    let sizes: Vec<_> = sizes.chain([(artifact::CHECKSUMS, sums_bytes)]).collect();
    let mut writer = Writer::new(destination, summary, &sizes)?;
    small.iter().try_for_each(|(_, bytes)| writer.write(bytes))?;
    for (model, catalog) in packed {
        pack::write(model, catalog, &mut |bytes| {
            progress(bytes.len() as u64);
            summing.add(bytes);
            Ok(writer.write(bytes)?)
        })?;
    }
    writer.write(&summing.finish())?;
    Ok(writer)
}
