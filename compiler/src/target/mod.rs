//! The hardware that a model is compiled for.

mod backend;
mod file;
mod machine;
mod names;
mod products;
mod values;

use std::path::Path;

use artifact::{Artifact, ByteSize, Dialect, GpuCode};
pub use backend::Backend;
pub use machine::Machine;

use crate::CompileError;

/// The section of an artifact that holds its target.
pub(crate) const SECTION: &str = "target";
/// The first with `dp4a`.
const OLDEST_CAPABILITY: u32 = 61;
/// What LLVM is asked for. A card runs the PTX of any capability up to its own.
const EMITTED_CAPABILITIES: [u32; 8] = [61, 70, 75, 80, 86, 87, 89, 90];
const MAX_CARDS: usize = 8;
/// The CPU that is assumed beside cards of which only the names are known.
const PLAIN_CORES: usize = 4;
/// About what one core reads. A target has only their total.
pub(crate) const CORE_GBPS: f64 = 7.0;

#[derive(Clone, Debug, PartialEq)]
pub struct Target {
    /// For messages and the manifest.
    pub name: String,
    pub cards: Vec<Card>,
    pub host: Host,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Card {
    pub name: String,
    /// Under CUDA, 61 for sm_61. Under Vulkan it is 0.
    pub capability: u32,
    /// What it offers, if Vulkan runs it.
    pub dialect: Option<Dialect>,
    /// Whether its memory is the host's, so that its budget is for both.
    pub shares_memory: bool,
    pub processors: usize,
    /// What may be allocated, beyond the driver's own context.
    pub budget_bytes: u64,
    /// What a large read reaches.
    pub memory_gbps: f64,
    /// What a large copy from pinned memory reaches.
    pub link_gbps: f64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Host {
    /// What all the cores together read from memory.
    pub read_gbps: f64,
    /// What the memory delivers to the cores and the links together.
    pub bus_gbps: f64,
    /// The billions of multiplications that the cores do in a second of prefill, where that is known.
    pub multiply_gops: Option<f64>,
    /// The machine's memory, where it is known.
    pub memory_bytes: Option<u64>,
    /// The most of it that the system lets be pinned, where that is known.
    pub pinned_bytes: Option<u64>,
    /// What many large reads at once get from the disk that holds artifacts, where that is known.
    pub disk_gbps: Option<f64>,
}

impl Host {
    /// An estimate. It only sets how the CPU and the links share the cold weights, and the predicted speed.
    fn beside(cards: &[Card], cores: usize) -> Self {
        let shared = cards.iter().find(|card| card.shares_memory);
        Self {
            read_gbps: (CORE_GBPS * cores as f64).min(45.0),
            bus_gbps: shared.map_or(f64::INFINITY, |c| c.memory_gbps),
            multiply_gops: None,
            memory_bytes: shared.map(|card| card.budget_bytes),
            pinned_bytes: None,
            disk_gbps: None,
        }
    }
}

impl Card {
    /// As a target file names it.
    pub fn architecture(&self) -> String {
        self.dialect.map_or_else(|| format!("sm_{}", self.capability), |dialect| dialect.architecture().into())
    }

    pub(crate) fn emitted_capability(&self) -> u32 {
        EMITTED_CAPABILITIES.into_iter().rfind(|&known| known <= self.capability).unwrap_or(0)
    }

    /// The least that runs the code which it gets.
    pub(crate) fn emitted_architecture(&self) -> String {
        Self { capability: self.emitted_capability(), ..self.clone() }.architecture()
    }

    /// Its part of a program, with no kernels yet.
    pub(crate) fn code(&self) -> GpuCode {
        let Self { dialect, shares_memory, .. } = *self;
        GpuCode { capability: self.emitted_capability(), dialect, shares_memory, kernels: vec![], gather: vec![] }
    }

    pub(crate) fn templates(&self) -> templates::gpu::Gpu {
        templates::gpu::Gpu {
            processors: self.processors,
            subgroup: self.dialect.map_or(32, |dialect| dialect.subgroup as usize),
            shared_bytes: self.dialect.map_or(48 << 10, |_| Dialect::SHARED_BYTES),
            tensor_cores: self.has_tensor_cores(),
            float_mma: self.capability >= 80,
            rounds_inputs: false,
        }
    }

    /// Volta's lack integers. Some of Turing's cards have none, and take their instructions at a crawl, which only the
    /// name tells.
    pub(crate) fn has_tensor_cores(&self) -> bool {
        self.capability >= 80 || self.capability == 75 && names::is_turing_with_tensor_cores(&self.name)
    }
}

/// This machine, with speeds that were measured.
#[derive(Clone, Debug)]
pub struct Measurement {
    pub cores: usize,
    pub target: Target,
}

impl Target {
    /// Takes `auto`, `cpu`, a TOML file, or cards joined by `+`, each `[COUNTx]NAME[:MEMORY]`.
    pub fn parse(text: &str) -> Result<Self, CompileError> {
        Self::parse_on(text, &Machine::default())
    }

    /// The same, with more knowledge of this machine for `auto` and `cpu`. It measures nothing.
    pub fn parse_on(text: &str, machine: &Machine) -> Result<Self, CompileError> {
        Self::parse_for(text, machine, None)
    }

    /// The same, under a back end. By default, that is CUDA for cards that have it.
    pub fn parse_for(text: &str, machine: &Machine, backend: Option<Backend>) -> Result<Self, CompileError> {
        let target = match simplified(text).as_str() {
            "auto" => machine.detect(backend),
            _ if machine.headroom_bytes.is_some() => {
                Err("--headroom applies to --target auto; for a named card, state its memory: 1050ti:3.5GiB".into())
            }
            "cpu" => Ok(machine.cpu()),
            name if name.ends_with(".toml") || text.contains(std::path::is_separator) => {
                let name = Path::new(text).file_stem().unwrap_or_default().to_string_lossy().into_owned();
                file::read(Path::new(text)).map(|file| Self { name, cards: file.cards, host: file.host })
            }
            name => name.split('+').map(named_cards).collect::<Result<Vec<_>, _>>().map(|cards| {
                let cards = cards.concat();
                Self { name: name.into(), host: Host::beside(&cards, PLAIN_CORES), cards }
            }),
        };
        target.and_then(|target| target.through(backend)).and_then(Self::checked).map_err(CompileError::Target)
    }

    pub fn built_in() -> Vec<Card> {
        file::parse(include_str!("cards.toml")).expect("the built-in cards are well-formed").cards
    }

    /// Whether a file holds the text of a [`Measurement`], with nothing that a person added.
    pub fn is_measurement(path: &Path) -> bool {
        file::is_measurement(path)
    }

    /// As a target file, which is how an artifact stores it.
    pub(crate) fn to_toml(&self) -> String {
        file::write(self, None)
    }

    /// The target that an artifact was compiled for.
    pub fn of(artifact: &Artifact) -> Result<Self, CompileError> {
        let summary = &artifact.manifest().summary;
        let text = String::from_utf8_lossy(artifact.section(SECTION)?);
        let file::Description { cards, host, .. } = file::parse(&text).map_err(|why| artifact.damaged(why))?;
        if cards.len() != summary.gpus.len() {
            return Err(artifact.damaged("its target and its plan have different cards").into());
        }
        Ok(Self { name: summary.target.clone(), cards, host })
    }

    fn checked(self) -> Result<Self, String> {
        let is_too_old = |card: &&Card| card.dialect.is_none() && card.capability < OLDEST_CAPABILITY;
        if let Some(Card { name, capability, .. }) = self.cards.iter().find(is_too_old) {
            return Err(format!(
                "{name} (sm_{capability}) lacks dp4a, which came with sm_{OLDEST_CAPABILITY}; use --backend vulkan or --target cpu"
            ));
        }
        if self.cards.len() > MAX_CARDS {
            return Err(format!("a target has at most {MAX_CARDS} cards, not {}", self.cards.len()));
        }
        Ok(self)
    }
}

fn simplified(text: &str) -> String {
    text.split_whitespace().collect::<String>().to_lowercase()
}

/// One `[COUNTx]NAME[:MEMORY]`.
fn named_cards(term: &str) -> Result<Vec<Card>, String> {
    let counted = term.split_once('x').and_then(|(count, rest)| Some((count.parse::<usize>().ok()?, rest)));
    let (count, rest) = counted.unwrap_or((1, term));
    if !(1..=MAX_CARDS).contains(&count) {
        return Err(format!("a target has 1 to {MAX_CARDS} cards, not {count}; for none, use --target cpu"));
    }
    let (name, memory) = rest.split_once(':').map_or((rest, None), |(name, memory)| (name, Some(memory)));
    let mut card = names::built_in_card(name)?;
    if let Some(memory) = memory {
        card.budget_bytes = memory.parse::<ByteSize>()?.0;
    }
    Ok(vec![card; count])
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cards(text: &str) -> Vec<(String, u64)> {
        Target::parse(text).unwrap().cards.into_iter().map(|card| (card.name, card.budget_bytes >> 20)).collect()
    }

    #[test]
    fn cards_are_named_as_people_write_them() {
        assert_eq!(cards("2x GTX 1050 Ti"), vec![("1050ti".to_owned(), 3200); 2]);
        assert_eq!(cards("RTX3060:8GiB + h100:3.5 GiB"), [("3060".to_owned(), 8192), ("h100".to_owned(), 3584)]);
        assert_eq!(cards(" CPU "), []);
    }

    #[test]
    fn every_built_in_card_is_found_by_its_name() {
        for card in Target::built_in() {
            assert_eq!(Target::parse(&card.name).unwrap().cards, [card]);
        }
    }

    #[test]
    fn built_in_cards_claim_no_more_than_real_ones_have_free() {
        for (name, free_mib) in
            [("1050ti", 3353), ("1650", 3226), ("2060", 5069), ("4060", 7015), ("2080ti", 10_121), ("3060", 11_213)]
        {
            assert!(cards(name)[0].1 <= free_mib, "{name}");
        }
    }

    #[test]
    fn a_card_gets_only_the_code_that_it_can_run() {
        let code = |name: &str| {
            let card = &Target::parse(name).unwrap().cards[0];
            (card.emitted_capability(), card.templates().tensor_cores)
        };
        assert_eq!(["GTX 1660 Super", "RTX 2060", "T4"].map(code), [(75, false), (75, true), (75, true)]);
        assert_eq!(["1080ti", "RTX 3060 Ti", "5090"].map(code), [(61, false), (86, true), (90, true)]);
    }

    #[test]
    fn a_jetson_has_one_memory_for_its_cores_and_its_gpu() {
        let Target { cards, host, .. } = Target::parse("Jetson Orin Nano").unwrap();
        assert_eq!(cards[0].budget_bytes, 6_000_000_000);
        assert_eq!([cards[0].link_gbps, host.bus_gbps], [cards[0].memory_gbps; 2]);
    }

    #[test]
    fn bad_targets_name_their_fault() {
        for (text, fault) in [("voodoo", "1050ti"), ("0x1050ti", "1 to 8"), ("1050ti:4", "3.5GiB"), ("", "no card")] {
            let message = Target::parse(text).unwrap_err().to_string();
            assert!(message.contains(fault), "{text}: {message}");
        }
    }
}
