//! Describes the machine that the compiler runs on as a target.

use std::path::{Path, PathBuf};

use engine::NoGpu;

use super::{Backend, Card, Host, Measurement, OLDEST_CAPABILITY, Target, file, names, products};

/// Free memory wavers, so it is rounded down: then two compilations on one machine agree.
const STEP_BYTES: u64 = 64 << 20;
/// What a desktop may come to need beyond what it holds now.
const DISPLAY_HEADROOM_BYTES: u64 = 256 << 20;
/// Windows keeps a part of every card from any one program, and moves what is beyond that to the host without a word.
const WDDM_HEADROOM_BYTES: u64 = 512 << 20;
/// Where the CPU shares the card's memory, this process and the system also live in what is free.
const SHARED_HEADROOM_BYTES: u64 = 1 << 30;
/// The GTX 1050 Ti's, for a link of which nothing is known.
const PLAIN_LINK_GBPS: f64 = 9.7;
/// Vulkan does not tell the speed of a card's memory. These are guesses for a card with its own, and for one without.
const PLAIN_MEMORY_GBPS: [f64; 2] = [200.0, 40.0];

/// What `auto` cannot ask the driver.
#[derive(Clone, Debug, Default)]
pub struct Machine {
    /// Where the text of a [`Measurement`] is kept, if one has been made.
    pub measurement: Option<PathBuf>,
    /// The bytes to leave free on every card. By default, some only where a display or the CPU shares its memory.
    pub headroom_bytes: Option<u64>,
}

impl Machine {
    pub(super) fn detect(&self, backend: Option<Backend>) -> Result<Target, String> {
        let cores = system::physical_cores();
        let through_vulkan = |cards: Vec<engine::Card>| {
            let target = self.describe(cores, &cards);
            Target { name: format!("{} through Vulkan", target.name), ..target }
        };
        if backend == Some(Backend::Vulkan) {
            let remedy = |absence| format!("{absence}; install the GPU's Vulkan driver, or leave out --backend");
            return Backend::vulkan_gpus().map(through_vulkan).map_err(remedy);
        }
        let found = engine::cards();
        if let Err(broken @ NoGpu::Broken(_)) = &found {
            return Err(format!("{broken}; mend it, or use --target cpu"));
        }
        let (usable, old): (Vec<_>, Vec<_>) = found.iter().flatten().cloned().partition(Card::is_supported);
        if !usable.is_empty() {
            old.iter().for_each(|card| tracing::warn!("leaving out {}, which lacks dp4a", card.name));
            return Ok(self.describe(cores, &usable));
        }
        let others = match (backend.is_none() && Backend::may_fall_back()).then(Backend::vulkan_gpus) {
            Some(Ok(cards)) => return Ok(through_vulkan(cards)),
            Some(Err(_)) => ", and Vulkan finds no GPU",
            None => "",
        };
        if let Err(absence) = found {
            tracing::info!("compiling for the CPU alone, since {absence}{others}");
        }
        Ok(self.describe(cores, &old))
    }

    /// The CPU alone. Its measured rates hold whatever cards were beside it.
    pub(super) fn cpu(&self) -> Target {
        let cores = system::physical_cores();
        let mut target = self.rated(cores, &[]);
        if let Some((_, kept)) = self.kept().filter(|(_, kept)| kept.cores == Some(cores)) {
            let Host { read_gbps, multiply_gops, disk_gbps, .. } = kept.host;
            target.host = Host { read_gbps, multiply_gops, disk_gbps, ..target.host };
        }
        target
    }

    /// The cards of the target that `auto` gave, if they have yet to be measured. Asking a driver for them takes a while.
    pub fn cards_to_measure(&self, auto: &Target, backend: Option<Backend>) -> Option<Vec<engine::Card>> {
        if !self.lacks_measurement(&auto.cards, backend.is_none() && Backend::may_fall_back()) {
            return None;
        }
        match auto.cards[0].dialect {
            Some(_) => Backend::vulkan_gpus().ok(),
            None => Some(engine::cards().ok()?.into_iter().filter(Card::is_supported).collect()),
        }
    }

    /// Only the machine's usual cards replace others, or commands that choose between two would measure and compile at every
    /// start. A file that is damaged, or that a person has changed, stays.
    fn lacks_measurement(&self, cards: &[Card], are_usual: bool) -> bool {
        let differs = |kept: file::Description| kept.cards.is_empty() || are_usual && !are_alike(&kept.cards, cards);
        let is_outdated = |path: &Path| file::is_measurement(path) && file::read(path).is_ok_and(differs);
        !cards.is_empty() && self.measurement.as_deref().filter(|path| path.exists()).is_none_or(is_outdated)
    }

    /// Measures this machine's cores, these cards, and the disk of any folder, which takes a few seconds.
    pub fn measure(&self, cards: &[engine::Card], folder: Option<&Path>) -> Result<Measurement, String> {
        let cores = system::physical_cores();
        let (mut target, speeds) = (self.rated(cores, cards), engine::measure(cores, cards)?);
        let rounded = |gbps: f64| ((gbps * 10.0).round() / 10.0).max(0.1);
        let unmeasured = |why: &String| tracing::warn!("the disk's speed is estimated, since {why}");
        let by_products = products::read_gbps(cores, speeds.read_bytes).map_err(|error| error.to_string())?;
        let read_gbps = speeds.read_gbps.max(by_products);
        target.host = Host {
            read_gbps: rounded(read_gbps),
            bus_gbps: speeds.bus_gbps.map_or(f64::INFINITY, |gbps| rounded(gbps.max(read_gbps))),
            multiply_gops: Some(rounded(products::multiply_gops(cores).map_err(|error| error.to_string())?)),
            pinned_bytes: speeds.pinned_bytes.or(target.host.pinned_bytes),
            disk_gbps: folder
                .map(engine::measure_disk)
                .and_then(|outcome| outcome.inspect_err(unmeasured).ok())
                .map(rounded),
            ..target.host
        };
        for (card, speeds) in target.cards.iter_mut().zip(speeds.cards) {
            (card.memory_gbps, card.link_gbps) = (rounded(speeds.memory_gbps), rounded(speeds.link_gbps));
        }
        Ok(Measurement { cores, target })
    }

    fn describe(&self, cores: usize, cards: &[engine::Card]) -> Target {
        let mut target = self.rated(cores, cards);
        let Some((path, kept)) = self.kept() else { return target };
        if kept.cores != Some(cores) || !are_alike(&kept.cards, &target.cards) {
            tracing::info!("estimating speeds, since {path:?} is of other cards or cores; run `powerinfer doctor`");
            return target;
        }
        tracing::info!("using the speeds that were measured here; `powerinfer doctor` measures them again");
        // The limit on memory is this process's own, and need not be the one that `doctor` ran under.
        let pinned_bytes = kept.host.pin_limit().or(target.host.pinned_bytes);
        target.host = Host { memory_bytes: target.host.memory_bytes, pinned_bytes, ..kept.host };
        for (card, measured) in target.cards.iter_mut().zip(kept.cards) {
            (card.memory_gbps, card.link_gbps) = (measured.memory_gbps, measured.link_gbps);
        }
        target
    }

    fn kept(&self) -> Option<(&Path, file::Description)> {
        let path = self.measurement.as_deref().filter(|path| path.exists())?;
        let unusable =
            |why: &String| tracing::warn!("{why}. Speeds are estimated; delete that file, and run `powerinfer doctor`");
        Some((path, file::read(path).inspect_err(unusable).ok()?))
    }

    /// With speeds that are estimated from what the driver and the system tell.
    fn rated(&self, cores: usize, cards: &[engine::Card]) -> Target {
        // Windows pins at most half of the memory.
        let divisor = if cards.iter().any(|card| card.has_wddm) { 2 } else { 1 };
        let cards: Vec<Card> = cards.iter().map(|card| self.card(card)).collect();
        let names: Vec<&str> = cards.iter().map(|card| card.name.as_str()).collect();
        let name = if names.is_empty() { "cpu".into() } else { names.join(" + ") };
        let host = Host::beside(&cards, cores);
        let memory_bytes = host.memory_bytes.or_else(usable_bytes);
        let pinned_bytes = memory_bytes.filter(|_| !cards.is_empty()).map(|bytes| bytes / divisor);
        Target { name, host: Host { memory_bytes, pinned_bytes, ..host }, cards }
    }

    fn card(&self, found: &engine::Card) -> Card {
        let profile = names::profile_of(&found.name, found.processors);
        let link_gbps = found.link_gbps.map(|rated| 0.7 * rated).or(profile.as_ref().map(|card| card.link_gbps));
        let mut card = Card {
            name: found.name.clone(),
            capability: found.capability,
            dialect: found.dialect,
            shares_memory: found.shares_memory,
            processors: found.processors,
            budget_bytes: 0,
            memory_gbps: 0.85 * found.memory_gbps,
            link_gbps: link_gbps.unwrap_or(PLAIN_LINK_GBPS),
        };
        if found.dialect.is_some() {
            card.memory_gbps = PLAIN_MEMORY_GBPS[usize::from(card.shares_memory)];
        }
        if let Some(profile) = profile.filter(|_| card.shares_memory || card.dialect.is_some()) {
            card.memory_gbps = profile.memory_gbps;
        }
        // Vulkan does not tell whether a card drives a display, so it may.
        let may_display = found.drives_display || found.dialect.is_some();
        let mut headroom_bytes = if may_display { DISPLAY_HEADROOM_BYTES } else { 0 };
        if found.has_wddm {
            headroom_bytes = WDDM_HEADROOM_BYTES;
        }
        if card.shares_memory {
            (card.link_gbps, headroom_bytes) = (card.memory_gbps, SHARED_HEADROOM_BYTES);
        }
        let left_bytes = found.free_bytes.saturating_sub(self.headroom_bytes.unwrap_or(headroom_bytes));
        Card { budget_bytes: left_bytes / STEP_BYTES * STEP_BYTES, ..card }
    }
}

impl Card {
    /// Whether our kernels can run on a card of this machine.
    pub fn is_supported(card: &engine::Card) -> bool {
        card.dialect.is_some() || card.capability >= OLDEST_CAPABILITY
    }
}

fn are_alike(kept: &[Card], found: &[Card]) -> bool {
    let kinds = |cards: &[Card]| Vec::from_iter(cards.iter().map(|c| (c.name.clone(), c.processors, c.dialect)));
    kinds(kept) == kinds(found)
}

/// Rounded down, since what the kernel keeps for itself wavers from boot to boot.
fn usable_bytes() -> Option<u64> {
    let total_bytes = system::MemoryLimit::read()?.total_bytes;
    let step_bytes = 4 * STEP_BYTES;
    Some(if total_bytes < step_bytes { total_bytes } else { total_bytes / step_bytes * step_bytes })
}

impl Measurement {
    /// As a target file.
    pub fn to_toml(&self) -> String {
        format!(
            "# Measured by `powerinfer doctor`. Speeds are in GB/s.\n{}",
            file::write(&self.target, Some(self.cores))
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn found(name: &str, processors: usize) -> engine::Card {
        let (name, free_bytes) = (name.into(), 4 << 30);
        engine::Card { name, capability: 86, processors, free_bytes, memory_gbps: 200.0, ..Default::default() }
    }

    #[test]
    fn measured_speeds_hold_only_for_the_same_cards_and_cores() {
        let (file, cards) = (tempfile::NamedTempFile::new().unwrap(), [found("A \"card\"", 28)]);
        let machine = Machine { measurement: Some(file.path().into()), headroom_bytes: None };
        let mut target = machine.rated(2, &cards);
        (target.host, target.cards[0].link_gbps) =
            (Host { read_gbps: 11.0, bus_gbps: 12.5, multiply_gops: Some(90.5), ..target.host }, 3.1);
        std::fs::write(&file, Measurement { cores: 2, target: target.clone() }.to_toml()).unwrap();
        assert_eq!(machine.describe(2, &cards), target);

        let roomier = Target { host: Host { memory_bytes: Some(999 << 30), ..target.host }, ..target.clone() };
        std::fs::write(&file, Measurement { cores: 2, target: roomier }.to_toml()).unwrap();
        assert_eq!(machine.describe(2, &cards), target);

        let busier = machine.describe(2, &[engine::Card { free_bytes: 1 << 30, ..cards[0].clone() }]);
        assert_eq!((busier.cards[0].budget_bytes, busier.cards[0].link_gbps), (1 << 30, 3.1));
        for (cores, cards) in [(4, &cards[..]), (2, &[found("Another", 28)]), (2, &[])] {
            assert_eq!(machine.describe(cores, cards), machine.rated(cores, cards));
        }
        std::fs::write(&file, "[host").unwrap();
        assert_eq!(machine.describe(2, &cards), machine.rated(2, &cards));
    }

    #[test]
    fn a_new_card_is_measured_unless_it_is_only_chosen_for_now() {
        let folder = tempfile::TempDir::new().unwrap();
        let [cards, others] = ["Card", "Another"].map(|name| [Machine::default().card(&found(name, 28))]);
        let path = folder.path().join("machine.toml");
        let machine = Machine { measurement: Some(path.clone()), headroom_bytes: None };
        let text = |cards: &[Card]| {
            Measurement { cores: 2, target: Target { cards: cards.to_vec(), ..machine.rated(2, &[]) } }.to_toml()
        };
        assert!(machine.lacks_measurement(&cards, false) && !machine.lacks_measurement(&[], true));
        std::fs::write(&path, text(&[])).unwrap();
        assert!(machine.lacks_measurement(&cards, false));

        std::fs::write(&path, text(&cards)).unwrap();
        assert!(!machine.lacks_measurement(&cards, true));
        assert!(machine.lacks_measurement(&others, true) && !machine.lacks_measurement(&others, false));

        for kept in ["[host", &format!("# Mine\n{}", text(&cards))] {
            std::fs::write(&path, kept).unwrap();
            assert!(!machine.lacks_measurement(&others, true));
        }
    }

    #[test]
    fn a_card_that_vulkan_found_survives_a_target_file() {
        let dialect =
            artifact::Dialect { subgroup: 16, binding_bytes: 1 << 30, dot: artifact::Dot::Signed, is_software: false };
        let card =
            engine::Card { capability: 0, dialect: Some(dialect), shares_memory: true, ..found("Integrated", 16) };
        let target = Machine::default().rated(2, &[card]);
        assert_eq!((target.cards[0].budget_bytes, target.cards[0].memory_gbps), (3 << 30, PLAIN_MEMORY_GBPS[1]));
        assert_eq!(file::parse(&target.to_toml()).unwrap().cards, target.cards);
    }

    #[test]
    fn headroom_is_left_for_a_display_or_as_asked() {
        let budget_mib = |drives_display, headroom_bytes| {
            let card = engine::Card { drives_display, ..found("Card", 6) };
            Machine { measurement: None, headroom_bytes }.card(&card).budget_bytes >> 20
        };
        assert_eq!([budget_mib(false, None), budget_mib(true, None)], [4096, 3840]);
        assert_eq!([budget_mib(true, Some(0)), budget_mib(false, Some(1 << 30))], [4096, 3072]);
        assert_eq!(budget_mib(true, Some(9 << 30)), 0);
        let under_windows = engine::Card { has_wddm: true, ..found("Card", 6) };
        assert_eq!(Machine::default().card(&under_windows).budget_bytes >> 20, 3584);
    }
}
