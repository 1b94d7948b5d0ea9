//! `powerinfer inspect`: describes a model, a repository, a profile or an artifact.

mod chart;
mod memory;
mod page;
mod profile;
mod repository;
mod timeline;

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use artifact::profile::Profile;
use artifact::{Artifact, ByteSize, Summary};
use models::imatrix::{self, Imatrix};
use models::{Model, Quant};
pub use profile::describe_profile;
use serde_json::{Value, json};

use super::{print, report};
use crate::hub;

#[derive(clap::Args)]
pub struct Args {
    /// A model, a profile, an imatrix file, an artifact, or a Hugging Face name such as owner/repo
    #[arg(value_parser = super::path_or_name())]
    file: PathBuf,
    /// Print the description as JSON
    #[arg(long)]
    json: bool,
    /// Write an artifact's kernels and routines to this folder, as IR, and as PTX or SPIR-V
    #[arg(long, value_name = "DIR")]
    emit: Option<PathBuf>,
    /// Write a web page of an artifact's placement, predicted timeline and heat
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    #[command(flatten)]
    repository: repository::Flags,
}

pub fn run(args: Args) -> Result<()> {
    let repository = args.file.to_str().filter(|name| hub::is_repository(name));
    ensure!(
        repository.is_some() || args.repository == repository::Flags::default(),
        "a target and its options apply to a repository's name, and {:?} is none; \
         for a file's plan, use `powerinfer-compile --dry-run`",
        args.file
    );
    if Artifact::is_one(&args.file) {
        let artifact = Artifact::open(&args.file)?;
        if let Some(folder) = &args.emit {
            emit(&artifact, folder)?;
        }
        if let Some(path) = &args.html {
            write_page(&artifact, path)?;
        }
        let summary = &artifact.manifest().summary;
        return print(if args.json {
            serde_json::to_string(summary)?
        } else {
            format!("{}\n{}\n\n{}", report::plan(summary), needs(summary), report::layers(summary))
        });
    }
    ensure!(args.emit.is_none(), "only an artifact has kernels to emit; compile {:?} first", args.file);
    ensure!(args.html.is_none(), "only an artifact has a plan to show as a page; compile {:?} first", args.file);
    if let Some(name) = repository {
        return print(repository::describe(name, &args.repository, args.json)?);
    }
    if Profile::is_one(&args.file) {
        return print(describe_profile(&Profile::read(&args.file)?, args.json));
    }
    let facts = match Model::open(&args.file, Quant::default()) {
        Ok(model) => model_facts(&model, compiler::Profile::embedded(&model, &args.file)?.as_ref()),
        Err(error) => imatrix_facts(&imatrix::read(&args.file).map_err(|_| error)?),
    };
    if args.json {
        return print(facts);
    }
    facts
        .as_object()
        .into_iter()
        .flatten()
        .try_for_each(|(key, value)| print(report::plain(&format!("{key:<14}{}", spelled(key, value)))))
}

/// What a machine must have to run the artifact. Its cards may come in any order.
fn needs(summary: &Summary) -> String {
    let used = summary.gpus.iter().filter(|gpu| gpu.planned_bytes > 0);
    let kind = |architecture: &str| match architecture {
        "vulkan" => "a Vulkan GPU".to_owned(),
        "lavapipe" => "a software Vulkan device".to_owned(),
        _ => format!("a GPU of {architecture} or newer"),
    };
    let gpus: Vec<String> =
        used.map(|gpu| format!("{} with {} free, ", kind(&gpu.architecture), ByteSize(gpu.planned_bytes))).collect();
    let gpus = if gpus.is_empty() { "no GPU, ".into() } else { gpus.concat() };
    report::plain(&format!("needs      {gpus}and {} of RAM", ByteSize(summary.host_bytes)))
}

/// Whether writing there loses nothing, or only a file whose start `is_ours` knows. A pipe or a device passes.
fn is_free_or(path: &Path, is_ours: impl Fn(&[u8]) -> bool) -> bool {
    const START_BYTES: u64 = 1 << 10;
    let mut start = Vec::new();
    !path.is_file()
        || File::open(path).and_then(|file| file.take(START_BYTES).read_to_end(&mut start)).is_ok()
            && (start.is_empty() || is_ours(&start))
}

fn write_page(artifact: &Artifact, path: &Path) -> Result<()> {
    ensure!(
        is_free_or(path, page::is_one),
        "{path:?} exists and is not the page of a plan, so it is left as it is; give --html another name"
    );
    let (summary, program) = (&artifact.manifest().summary, &artifact.program()?);
    ensure!(
        summary.task.is_generating(),
        "--html shows how a model writes text, and this one embeds or ranks; leave it out"
    );
    let (target, (graph, profile)) = (&compiler::Target::of(artifact)?, compiler::read_graph_and_profile(artifact)?);
    let page = page::Page { summary, program, target, graph: &graph, profile: profile.as_ref() };
    std::fs::write(path, page.to_html()).with_context(|| format!("cannot write {path:?}"))?;
    tracing::info!("wrote {path:?}");
    Ok(())
}

fn spelled(key: &str, value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        Value::Number(bytes) if key.ends_with("bytes") => ByteSize(bytes.as_u64().unwrap_or(0)).to_string(),
        Value::Object(counts) => {
            counts.iter().map(|(name, count)| format!("{count} × {name}")).collect::<Vec<_>>().join(", ")
        }
        other => other.to_string(),
    }
}

fn model_facts(model: &Model, profile: Option<&compiler::Profile>) -> Value {
    let (graph, mut types) = (&model.graph, BTreeMap::<&str, usize>::new());
    graph.tensors.iter().for_each(|tensor| *types.entry(&tensor.type_name).or_default() += 1);
    let matrices = graph.tensors.iter().filter(|tensor| tensor.rows > 1);
    json!({
        "kind": "model",
        "model": model.name,
        "architecture": graph.architecture,
        "parameters": graph.tensors.iter().map(|tensor| tensor.rows * tensor.cols).sum::<usize>(),
        "layers": graph.layer_count(),
        "width": graph.width,
        "vocabulary": graph.vocabulary_size(),
        "max_context": graph.max_context,
        "packed_bytes": matrices.map(|tensor| tensor.layout.matrix_bytes(tensor.rows, tensor.cols)).sum::<usize>(),
        "tensors": types,
        "profiled": profile.is_some(),
    })
}

fn imatrix_facts(imatrix: &Imatrix) -> Value {
    let layers: Vec<&[f32]> = imatrix
        .tensor_names()
        .filter(|name| name.contains("ffn_down"))
        .filter_map(|name| imatrix.mean_squares(name))
        .collect();
    json!({
        "kind": "profile",
        "matrices": imatrix.tensor_names().count(),
        "ffns": layers.len(),
        "neurons": layers.iter().map(|heat| heat.len()).sum::<usize>(),
        "top_fifth": profile::mean(layers.iter().copied().map(profile::top_fifth)),
    })
}

fn emit(artifact: &Artifact, folder: &Path) -> Result<()> {
    let files = code_files(artifact)?;
    for (name, bytes) in &files {
        let path = folder.join(name);
        // The IR's keyword, LLVM's banner and SPIR-V's magic number each show in the first word of a file.
        let first_word = &bytes[..bytes.len().min(4)];
        ensure!(
            is_free_or(&path, |old| old.starts_with(first_word)),
            "{path:?} exists and is not emitted code, so it is left as it is; give --emit another folder"
        );
    }
    std::fs::create_dir_all(folder)
        .and_then(|()| files.iter().try_for_each(|(name, bytes)| std::fs::write(folder.join(name), bytes)))
        .with_context(|| format!("cannot write to {folder:?}"))
}

/// Each with its name.
fn code_files(artifact: &Artifact) -> Result<Vec<(String, Vec<u8>)>> {
    let program = artifact.program()?;
    let stem = |device: &str, index: usize, kernel: &kernels_ir::Kernel| {
        // Verifying it shows that its name is safe in a path.
        let kernel = kernels_ir::verify(kernel.clone()).map_err(|error| artifact.damaged(error))?;
        anyhow::Ok(format!("{device}_{index:03}_{}", kernel.name))
    };
    let spirv = |words: &[u32]| words.iter().flat_map(|word| word.to_le_bytes()).collect::<Vec<u8>>();
    let mut files = Vec::new();
    for (gpu, code) in program.gpus.iter().enumerate() {
        for (index, kernel) in code.kernels.iter().enumerate() {
            let stem = stem(&format!("gpu{gpu}"), index, &kernel.ir)?;
            files.push((format!("{stem}.ir"), kernel.ir.to_string().into()));
            files.push(match code.dialect {
                Some(_) => (format!("{stem}.spv"), spirv(&kernel.spirv)),
                None => (format!("{stem}.ptx"), kernel.ptx.clone().into()),
            });
        }
        if code.dialect.is_some() {
            files.push((format!("gpu{gpu}_gather.spv"), spirv(&code.gather)));
        }
    }
    for (index, routine) in program.routines.iter().enumerate() {
        files.push((format!("{}.ir", stem("cpu", index, routine)?), routine.to_string().into()));
    }
    Ok(files)
}
