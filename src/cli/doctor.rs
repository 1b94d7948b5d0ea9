//! `powerinfer doctor`: checks and measures this machine.

use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, ensure};
use artifact::{ByteSize, Draft, DraftError, Readers};
use compiler::{Backend, Card, Machine, Measurement, Target};
use engine::NoGpu;
use engine::cpu::Isa;

use super::{print, report};
use crate::cache::Cache;

#[derive(clap::Args)]
pub struct Args {
    /// Write the figures as a target file, to compile for this machine on another
    #[arg(long, value_name = "FILE.toml")]
    save: Option<PathBuf>,
    /// Measure the cards through cuda or vulkan [default: the one that --target auto takes]
    #[arg(long, value_name = "NAME")]
    backend: Option<Backend>,
}

pub fn run(args: Args) -> Result<()> {
    args.save.as_deref().map(check_destination).transpose()?;
    let mut faults = vec![];
    let found = engine::cards();
    match &found {
        Ok(cards) => line("driver", format!("works, and finds {} card(s)", cards.len()))?,
        Err(broken @ NoGpu::Broken(_)) => {
            line("driver", broken)?;
            faults.push("the NVIDIA driver does not work; reinstall it, or reboot if it was just updated");
        }
        Err(absence) => line("driver", absence)?,
    }
    let (mut cards, old): (Vec<_>, Vec<_>) = found.unwrap_or_default().into_iter().partition(Card::is_supported);
    for card in old {
        line(&format!("gpu{}", card.number), format!("{} (sm_{}) lacks dp4a: unused", card.name, card.capability))?;
    }
    show_vulkan()?;
    match args.backend {
        Some(Backend::Vulkan) => {
            cards = Backend::vulkan_gpus().map_err(|absence| anyhow!("{absence}; install the GPU's Vulkan driver"))?;
        }
        None if cards.is_empty() && Backend::may_fall_back() => cards = Backend::vulkan_gpus().unwrap_or_default(),
        _ => {}
    }
    let takes_cuda = cards.first().map(|card| card.dialect.is_none());
    line("backend", takes_cuda.map_or("none, so models run on the CPU", |cuda| if cuda { "cuda" } else { "vulkan" }))?;
    match compiler::find_llvm() {
        Ok(llvm) => line("llvm", llvm)?,
        Err(missing) => {
            line("llvm", format!("{missing}. Vulkan, and serving an artifact, need none"))?;
            faults.extend((takes_cuda == Some(true)).then_some("nothing can be compiled here for CUDA without LLVM"));
        }
    }
    line("cpu", format!("{} physical core(s), {}", system::physical_cores(), Isa::select()?))?;

    let measurement = measure(&cards).map_err(|why| anyhow!("cannot measure: {why}"))?;
    show(&measurement, &cards)?;
    for card in cards.iter().filter(|card| card.dialect.is_none()) {
        let outcome = match engine::try_hand_off(card) {
            Ok(Some(time)) => format!("answers in {} µs", time.as_micros()),
            Ok(None) => "answers only when the driver is asked, so decoding will wait there, which is slower".into(),
            Err(why) => format!("fails, so decoding will wait in the driver, which is slower: {why}"),
        };
        line("hand-off", format!("gpu{} {outcome}", card.number))?;
    }
    let text = measurement.to_toml();
    match keep(&text) {
        Ok(()) => tracing::info!("`--target auto` will use these speeds"),
        Err(error) => tracing::warn!("`--target auto` will not know these speeds: {error:#}"),
    }
    if let Some(path) = &args.save {
        write(path, &text)?;
        tracing::info!("wrote {path:?}; give it to --target");
    }
    ensure!(faults.is_empty(), "{}", faults.join("; "));
    Ok(())
}

/// Measures a machine with a GPU, unless that has been done. The speeds decide how its CPU and its cards share the work.
/// Returns whether it tried, after which `auto` may be out of date.
pub fn measure_once(auto: &Target, backend: Option<Backend>) -> bool {
    let Some(cards) = Cache::machine().cards_to_measure(auto, backend) else { return false };
    tracing::info!("measuring this machine for a few seconds; if it is busy now, run `powerinfer doctor` later");
    let measured = measure(&cards).map_err(|why| anyhow!(why));
    if let Err(error) = measured.and_then(|measurement| keep(&measurement.to_toml())) {
        tracing::warn!("speeds are estimated, since they could not be measured: {error:#}; try `powerinfer doctor`");
    }
    true
}

/// The disk is that of the cache, where artifacts go.
fn measure(cards: &[engine::Card]) -> Result<Measurement, String> {
    let folder = Cache::find().and_then(|cache| cache.make_folder());
    Machine::default().measure(cards, folder.ok().as_deref())
}

fn keep(text: &str) -> Result<()> {
    let cache = Cache::find()?;
    cache.make_folder().and_then(|_| write(&cache.measurement(), text))
}

fn line(subject: &str, text: impl std::fmt::Display) -> Result<()> {
    print(report::plain(&format!("{subject:<11}{text}")))
}

fn show_vulkan() -> Result<()> {
    let cards = match engine::vulkan_cards() {
        Ok(cards) => cards,
        Err(absence) => return line("vulkan", absence),
    };
    for (card, dialect) in cards.iter().filter_map(|card| Some((card, card.dialect?))) {
        let kind = match (dialect.is_software, card.shares_memory) {
            (true, _) => "software, used only by --target lavapipe",
            (false, true) => "shares the CPU's memory",
            (false, false) => "has its own memory",
        };
        line("vulkan", format!("device {}: {} ({kind}): {dialect}", card.number, card.name))?;
    }
    Ok(())
}

fn show(Measurement { target, .. }: &Measurement, found: &[engine::Card]) -> Result<()> {
    let multiplying = target.host.multiply_gops.map(|gops| format!(", and multiply {gops:.0} billion times a second"));
    line("", format!("measured: the cores read {:.1} GB/s{}", target.host.read_gbps, multiplying.unwrap_or_default()))?;
    if let Some(gbps) = target.host.disk_gbps {
        line("disk", format!("measured: the cache's folder reads {gbps:.1} GB/s"))?;
    }
    if let Some((memory, pinned)) = target.host.memory_bytes.zip(target.host.pinned_bytes) {
        line("RAM", format!("{}, of which {} may be pinned", ByteSize(memory), ByteSize(pinned)))?;
    }
    for (card, found) in target.cards.iter().zip(found) {
        let (Card { name, processors, memory_gbps, link_gbps, .. }, architecture) = (card, card.architecture());
        let (free, usable) = (ByteSize(found.free_bytes), ByteSize(card.budget_bytes));
        let display = if found.drives_display { ", drives a display" } else { "" };
        line(
            &format!("gpu{}", found.number),
            format!("{name} ({architecture}, {processors} processors{display}): {free} free, {usable} to use"),
        )?;
        let rated_link = found.link_gbps.map(|rated| format!(" (rated {rated:.1})")).unwrap_or_default();
        let rated = if found.memory_gbps > 0.0 { format!(" (rated {:.0})", found.memory_gbps) } else { String::new() };
        line("", format!("measured: memory {memory_gbps:.1} GB/s{rated}, link {link_gbps:.1} GB/s{rated_link}"))?;
    }
    if target.cards.is_empty() {
        return Ok(());
    }
    line("bus", format!("measured: the cores and links together read {:.1} GB/s", target.host.bus_gbps))
}

/// Only a name that `--target` reads as a file, and never over a file that a person wrote.
fn check_destination(path: &Path) -> Result<()> {
    ensure!(
        path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("toml")),
        "a target file's name ends in .toml, and {path:?} does not; choose another with --save"
    );
    draft(path).map(drop).map_err(|cause| refusal(path, cause))
}

fn draft(path: &Path) -> Result<Draft, DraftError> {
    Draft::create(path, Readers::Anyone, None, Target::is_measurement)
}

/// A compilation that reads the file meanwhile sees the old text or the new.
fn write(path: &Path, text: &str) -> Result<()> {
    let write = || {
        let draft = draft(path)?;
        draft.file().write_all(text.as_bytes())?;
        draft.commit()
    };
    write().map_err(|cause| refusal(path, cause))
}

fn refusal(path: &Path, cause: DraftError) -> anyhow::Error {
    match cause {
        DraftError::InTheWay => {
            anyhow!("{path:?} exists and is not as `doctor` wrote it, so it is left as it is; move it away first")
        }
        cause => anyhow!("cannot write {path:?}: {cause}; check that its folder exists and is writable"),
    }
}
