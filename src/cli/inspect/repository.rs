//! Lists a repository's quants, each with its size, its fit and its predicted speed on a target.

use anyhow::Result;
use artifact::ByteSize;
use compiler::{Backend, CacheType, Options, Target};
use serde::Serialize;
use tracing::subscriber::{NoSubscriber, with_default};

use crate::cache::Cache;
use crate::cli::{positive, progress, report};
use crate::hub::{self, Offer};

#[derive(Default, PartialEq, clap::Args)]
#[command(next_help_heading = "For a repository")]
pub struct Flags {
    /// auto (this machine), cpu, a TOML file, or cards such as 2x1050ti [default: auto]
    #[arg(long)]
    target: Option<String>,
    /// What runs the kernels: cuda or vulkan [default: cuda, for cards that have it]
    #[arg(long, value_name = "NAME")]
    backend: Option<Backend>,
    /// Tokens of cache to leave room for [default: as in compiling]
    #[arg(long, value_name = "N", value_parser = crate::cli::tokens)]
    ctx: Option<usize>,
    /// The type of the cache: f16 or q8 [default: f16]
    #[arg(long, value_name = "TYPE", value_parser = crate::cli::compile::cache_type)]
    kv: Option<CacheType>,
    /// Sequences to leave room for [default: 4, or fewer where that would slow the model]
    #[arg(long, value_name = "N", value_parser = positive)]
    parallel: Option<usize>,
    /// The most RAM to use, such as 12GiB [default: as in compiling]
    #[arg(long, value_name = "SIZE")]
    ram: Option<ByteSize>,
}

#[derive(Serialize)]
struct Listing<'a> {
    kind: &'static str,
    repository: &'a str,
    target: &'a str,
    quants: Vec<Row>,
}

#[derive(Serialize)]
struct Row {
    quant: String,
    files: Vec<String>,
    size_bytes: Option<u64>,
    #[serde(flatten)]
    fit: Fit,
}

#[derive(Serialize)]
#[serde(tag = "fit", rename_all = "snake_case")]
enum Fit {
    Gpu(Prediction),
    Split(Prediction),
    Cpu(Prediction),
    /// The host's share exceeds its memory, so some weights are read from disk.
    OverMemory(Prediction),
    Refused {
        reason: String,
    },
}

#[derive(Serialize)]
struct Prediction {
    context: usize,
    gpu_bytes: u64,
    host_bytes: u64,
    disk_bytes_per_token: u64,
    gpu_share: f64,
    predicted_decode_tps: f64,
    predicted_prefill_tps: f64,
}

pub fn describe(repository: &str, flags: &Flags, as_json: bool) -> Result<String> {
    let target = Target::parse_for(flags.target.as_deref().unwrap_or("auto"), &Cache::machine(), flags.backend)?;
    let options = Options {
        context: flags.ctx,
        kv: flags.kv.unwrap_or_default(),
        parallel: flags.parallel,
        ram: flags.ram.map(|size| size.0),
        ..Options::default()
    };
    let bar = progress("reading headers", 1, "{pos}/{len}");
    let mut quants = Vec::new();
    hub::survey(repository, &mut |offer, count| {
        let Offer { selector, files, len_bytes, outline } = offer;
        let fit = outline.and_then(|outline| fit(&outline.graph, &target, &options));
        let fit = fit.unwrap_or_else(|error| Fit::Refused { reason: format!("{error:#}") });
        quants.push(Row { quant: selector, files, size_bytes: len_bytes, fit });
        bar.set_length(count as u64);
        bar.inc(1);
    })?;
    bar.finish_and_clear();
    quants.sort_by_key(|row| row.size_bytes);
    let listing = Listing { kind: "repository", repository, target: &target.name, quants };
    Ok(if as_json { serde_json::to_string(&listing)? } else { table(&listing) })
}

fn fit(graph: &models::graph::Graph, target: &Target, options: &Options) -> Result<Fit> {
    // The planner's warnings do not say which quant they are about, and its row tells the same.
    let forecast = with_default(NoSubscriber::default(), || target.forecast(graph, options))?;
    let prediction = Prediction {
        context: forecast.context,
        gpu_bytes: forecast.gpu_bytes,
        host_bytes: forecast.host_bytes,
        disk_bytes_per_token: forecast.disk_bytes_per_token,
        gpu_share: forecast.gpu_share,
        predicted_decode_tps: forecast.decode_tps,
        predicted_prefill_tps: forecast.prefill_tps,
    };
    Ok(if forecast.is_all_on_gpus {
        Fit::Gpu(prediction)
    } else if forecast.disk_bytes_per_token > 0 {
        Fit::OverMemory(prediction)
    } else if target.cards.is_empty() {
        Fit::Cpu(prediction)
    } else {
        Fit::Split(prediction)
    })
}

fn table(listing: &Listing) -> String {
    let Listing { repository, target, quants, .. } = listing;
    let width = quants.iter().map(|row| row.quant.chars().count()).fold("quant".len(), usize::max);
    let mut lines = vec![
        format!("repository {repository}"),
        format!("target     {target}"),
        String::new(),
        format!("{:<width$}  {:>10}  {:<16}  context  predicted tokens a second", "quant", "size", "fit"),
    ];
    for row in quants {
        let size = row.size_bytes.map_or("?".into(), |bytes| ByteSize(bytes).to_string());
        lines.push(format!("{:<width$}  {size:>10}  {}", row.quant, spelled(&row.fit)));
    }
    lines.iter().map(|line| report::plain(line)).collect::<Vec<_>>().join("\n")
}

fn spelled(fit: &Fit) -> String {
    let (place, prediction) = match fit {
        Fit::Gpu(prediction) => ("all on the GPU".into(), prediction),
        Fit::Split(prediction) => (format!("{:.0}% on the GPU", (100.0 * prediction.gpu_share).floor()), prediction),
        Fit::Cpu(prediction) => ("on the CPU".into(), prediction),
        Fit::OverMemory(prediction) => ("partly on disk".into(), prediction),
        Fit::Refused { reason } => return format!("cannot run: {reason}"),
    };
    let Prediction { context, predicted_decode_tps, predicted_prefill_tps, .. } = prediction;
    format!("{place:<16}  {context:>7}  {predicted_decode_tps:.1} in decoding, {predicted_prefill_tps:.0} in prefill")
}
