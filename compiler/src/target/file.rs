//! The format of target files.
//!
//! Users keep these, so a key may be added, with a default, but never renamed or removed.

use std::cell::LazyCell;
use std::path::Path;

use artifact::Dialect;
use serde::Deserialize;
use toml::{Table, Value};

use super::names::built_in_card;
use super::values::{Architecture, Binding, Count, DotProduct, Size, Speed, Subgroup};
use super::{Card, Host, Measurement, PLAIN_CORES, Target};

/// The second has `multiply_gops`, and the third `pinned` and `disk_gbps`. A file is written as the first that has its keys.
const VERSION: i64 = 3;
const MAX_FILE_MIB: u64 = 1;
/// The built-in cards are one file, so this is well above the cards of a target.
const MAX_GPU_TABLES: usize = 128;
/// As much of a user's text as a message shows.
const SHOWN_CHARS: usize = 200;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct FileTable {
    #[serde(rename = "version")]
    _version: Option<Count>,
    host: Option<HostTable>,
    gpu: Option<Vec<GpuTable>>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table under [host]")]
struct HostTable {
    cores: Option<Count>,
    memory: Option<Size>,
    read_gbps: Option<Speed>,
    bus_gbps: Option<Speed>,
    multiply_gops: Option<Speed>,
    pinned: Option<Size>,
    disk_gbps: Option<Speed>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table under [[gpu]]")]
struct GpuTable {
    name: String,
    architecture: Option<Architecture>,
    processors: Option<Count>,
    memory: Option<Size>,
    memory_gbps: Option<Speed>,
    link_gbps: Option<Speed>,
    shares_memory: Option<bool>,
    subgroup: Option<Subgroup>,
    largest_binding: Option<Binding>,
    dot_product: Option<DotProduct>,
}

#[derive(Debug, PartialEq)]
pub(super) struct Description {
    pub cores: Option<usize>,
    pub host: Host,
    pub cards: Vec<Card>,
}

pub(super) fn read(path: &Path) -> Result<Description, String> {
    let text = text::read_saved_text(path, MAX_FILE_MIB).map_err(|error| error.to_string());
    text.and_then(|text| parse(&text)).map_err(|why| format!("cannot use target file {path:?}: {why}"))
}

/// Whether the file is laid out exactly as a [`Measurement`] is, which one that a person wrote is not.
pub(super) fn is_measurement(path: &Path) -> bool {
    let Ok(text) = text::read_saved_text(path, MAX_FILE_MIB) else { return false };
    parse(&text).is_ok_and(|Description { cores, host, cards }| {
        let target = Target { name: String::new(), cards, host };
        cores.is_some_and(|cores| Measurement { cores, target }.to_toml() == text)
    })
}

pub(super) fn parse(text: &str) -> Result<Description, String> {
    let table = in_lower_case(text.parse().map_err(|error| not_toml(text, &error))?)?;
    // A later version may have keys that this one does not know.
    if let Some(version) = table.get("version").and_then(Value::as_integer).filter(|&version| version > VERSION) {
        return Err(format!("it has version {version}, and this release reads version {VERSION}; upgrade PowerInfer"));
    }
    let file: FileTable = table.try_into().map_err(|error| bad_key_or_value(&error))?;
    if file.host.is_none() && file.gpu.is_none() {
        return Err("it has no [host] and no [[gpu]]; `powerinfer doctor --save FILE` writes them".into());
    }
    let gpus = file.gpu.unwrap_or_default();
    if gpus.len() > MAX_GPU_TABLES {
        return Err(format!("it has {} [[gpu]] tables; write one for each card of the machine", gpus.len()));
    }
    let cards = gpus.iter().map(card).collect::<Result<Vec<_>, _>>()?;
    let stated = file.host.unwrap_or_default();
    let cores = stated.cores.map(|count| count.0);
    let estimate = Host::beside(&cards, cores.unwrap_or(PLAIN_CORES));
    let host = Host {
        read_gbps: stated.read_gbps.map_or(estimate.read_gbps, |speed| speed.0),
        bus_gbps: stated.bus_gbps.map_or(estimate.bus_gbps, |speed| speed.0),
        multiply_gops: stated.multiply_gops.map(|speed| speed.0),
        memory_bytes: stated.memory.map(|size| size.0).or(estimate.memory_bytes),
        pinned_bytes: stated.pinned.map(|size| size.0),
        disk_gbps: stated.disk_gbps.map(|speed| speed.0),
    };
    Ok(Description { cores, host, cards })
}

/// Keys may be in any case.
fn in_lower_case(table: Table) -> Result<Table, String> {
    fn within(value: Value) -> Result<Value, String> {
        match value {
            Value::Table(table) => in_lower_case(table).map(Value::Table),
            Value::Array(items) => items.into_iter().map(within).collect::<Result<_, _>>().map(Value::Array),
            other => Ok(other),
        }
    }
    let mut lowered = Table::new();
    for (key, value) in table {
        let key = key.to_lowercase();
        match (lowered.remove(&key), within(value)?) {
            (None, value) => lowered.insert(key, value),
            (Some(Value::Array(some)), Value::Array(more)) => lowered.insert(key, [some, more].concat().into()),
            _ => return Err(format!("it has {} twice; remove one", shown(&key))),
        };
    }
    Ok(lowered)
}

/// A built-in card's name supplies whatever is left out.
fn card(gpu: &GpuTable) -> Result<Card, String> {
    let name: String = gpu.name.trim().chars().filter(|c| !c.is_control()).take(100).collect();
    if name.is_empty() {
        return Err("a [[gpu]] table needs a name, such as name = \"1050ti\"".into());
    }
    // The built-in cards are read by this function too, and leave nothing out.
    let built_in = LazyCell::new(|| built_in_card(&name).ok());
    let known = |key: &str| {
        built_in.as_ref().ok_or_else(|| format!("{name:?} is not a built-in card, so its table needs {key}"))
    };
    let Architecture { capability, dialect: usual } = match gpu.architecture {
        Some(stated) => stated,
        None => {
            known("architecture").map(|card| Architecture { capability: card.capability, dialect: card.dialect })?
        }
    };
    let is_shared = || match usual {
        Some(dialect) => dialect.is_software || built_in_card(&name).is_ok_and(|card| card.shares_memory),
        None => is_jetson(capability),
    };
    Ok(Card {
        capability,
        dialect: dialect(gpu, usual)?,
        shares_memory: gpu.shares_memory.unwrap_or_else(is_shared),
        processors: gpu.processors.map_or_else(|| known("processors").map(|c| c.processors), |count| Ok(count.0))?,
        budget_bytes: gpu.memory.map_or_else(|| known("memory").map(|c| c.budget_bytes), |size| Ok(size.0))?,
        memory_gbps: gpu.memory_gbps.map_or_else(|| known("memory_gbps").map(|c| c.memory_gbps), |gbps| Ok(gbps.0))?,
        link_gbps: gpu.link_gbps.map_or_else(|| known("link_gbps").map(|c| c.link_gbps), |gbps| Ok(gbps.0))?,
        name: name.clone(),
    })
}

/// Whether only Jetson modules have this compute capability. A file describes a card whose driver cannot be asked.
fn is_jetson(capability: u32) -> bool {
    matches!(capability, 62 | 72 | 87)
}

/// What a Vulkan device offers, where the table differs from what is `usual` for its architecture.
fn dialect(gpu: &GpuTable, usual: Option<Dialect>) -> Result<Option<Dialect>, String> {
    if usual.is_none() && (gpu.subgroup.is_some() || gpu.largest_binding.is_some() || gpu.dot_product.is_some()) {
        return Err(format!("{:?} has a key that only Vulkan takes; add architecture = \"vulkan\"", shown(&gpu.name)));
    }
    Ok(usual.map(|usual| Dialect {
        subgroup: gpu.subgroup.map_or(usual.subgroup, |threads| threads.0),
        binding_bytes: gpu.largest_binding.map_or(usual.binding_bytes, |size| size.0),
        dot: gpu.dot_product.map_or(usual.dot, |dot| dot.0),
        ..usual
    }))
}

fn not_toml(text: &str, error: &toml::de::Error) -> String {
    let before = text.get(..error.span().map_or(0, |span| span.start)).unwrap_or_default();
    let line = before.matches('\n').count();
    format!(
        "line {} ({:?}) is not TOML: {}; write lines such as memory = \"4GiB\" or link_gbps = 9.7",
        line + 1,
        shown(text.lines().nth(line).unwrap_or_default().trim()),
        shown(error.message())
    )
}

fn bad_key_or_value(error: &toml::de::Error) -> String {
    let Some(keys) = error.message().strip_prefix("unknown field ") else {
        return format!("{}; docs/targets.md has an example of each key", shown(error.to_string().trim()));
    };
    // Serde quotes the unknown key, and then the known ones.
    let mut keys = keys.split('`').skip(1).step_by(2);
    let unknown = shown(keys.next().unwrap_or_default());
    let known: Vec<&str> = keys.collect();
    let likeness = |key: &&str| strsim::jaro_winkler(&unknown, key);
    let nearest = known.iter().copied().max_by(|a, b| likeness(a).total_cmp(&likeness(b))).unwrap_or_default();
    format!(
        "it has the unknown key {unknown:?}; did you mean {nearest}? The keys there are {}",
        shown(&known.join(", "))
    )
}

/// On one line, and cut short.
fn shown(text: &str) -> String {
    text.chars().take(SHOWN_CHARS).map(|c| if c.is_control() { ' ' } else { c }).collect()
}

pub(super) fn write(target: &Target, cores: Option<usize>) -> String {
    let Host { read_gbps, bus_gbps, multiply_gops, memory_bytes, pinned_bytes, disk_gbps } = target.host;
    let version =
        if pinned_bytes.is_some() || disk_gbps.is_some() { VERSION } else { 1 + i64::from(multiply_gops.is_some()) };
    let cores = cores.map(|cores| format!("cores = {cores}\n")).unwrap_or_default();
    let mut text = format!("version = {version}\n\n[host]\n{cores}read_gbps = {read_gbps:?}\n");
    if bus_gbps.is_finite() {
        text += &format!("bus_gbps = {bus_gbps:?}\n");
    }
    if let Some(gops) = multiply_gops {
        text += &format!("multiply_gops = {gops:?}\n");
    }
    if let Some(bytes) = memory_bytes {
        text += &format!("memory = \"{}MiB\"\n", bytes >> 20);
    }
    if let Some(bytes) = pinned_bytes {
        text += &format!("pinned = \"{}MiB\"\n", bytes >> 20);
    }
    if let Some(gbps) = disk_gbps {
        text += &format!("disk_gbps = {gbps:?}\n");
    }
    for card in &target.cards {
        let Card { name, processors, budget_bytes, memory_gbps, link_gbps, shares_memory, .. } = card;
        text += &format!(
            "\n[[gpu]]\nname = {}\narchitecture = \"{}\"\nprocessors = {processors}\n\
             memory = \"{}MiB\"\nmemory_gbps = {memory_gbps:?}\nlink_gbps = {link_gbps:?}\n",
            Value::from(name.as_str()),
            card.architecture(),
            budget_bytes >> 20
        );
        if card.dialect.is_some() || *shares_memory != is_jetson(card.capability) {
            text += &format!("shares_memory = {shares_memory}\n");
        }
        if let Some(Dialect { subgroup, binding_bytes, dot, .. }) = card.dialect {
            let kib = binding_bytes >> 10;
            text += &format!("subgroup = {subgroup}\nlargest_binding = \"{kib}KiB\"\ndot_product = \"{dot}\"\n");
        }
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    const PLAIN: &str = "[host]\ncores = 2\nread_gbps = 12.0\n[[gpu]]\nname = \"1050ti\"\nmemory = \"4GiB\"\n";

    #[test]
    fn files_are_read_as_people_save_them() {
        let plain = parse(PLAIN).unwrap();
        assert_eq!((plain.host.read_gbps, plain.cards[0].budget_bytes, plain.cards[0].processors), (12.0, 4 << 30, 6));
        let windows = format!("\u{feff}{}", PLAIN.replace('\n', "\r\n"));
        let utf16 = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
        let typed =
            "[Host] \nCores = 2\nREAD_GBPS = 12\n[[GPU]]\nName = '1050ti '\nMemory = '4 gib'\narchitecture = 'SM_61'";
        for bytes in [utf16, windows.into_bytes(), typed.into()] {
            let file = tempfile::NamedTempFile::new().unwrap();
            std::fs::write(&file, bytes).unwrap();
            assert_eq!(read(file.path()).unwrap(), plain);
        }
    }

    #[test]
    fn a_measurement_is_told_from_a_file_that_a_person_wrote() {
        let file = tempfile::NamedTempFile::new().unwrap();
        for name in ["3060+1050ti", "lavapipe", "orin-nano", "cpu"] {
            let text = Measurement { cores: 2, target: Target::parse(name).unwrap() }.to_toml();
            std::fs::write(&file, &text).unwrap();
            assert!(is_measurement(file.path()), "{text}");
            std::fs::write(&file, format!("# The desk\n{text}")).unwrap();
            assert!(!is_measurement(file.path()));
        }
    }

    #[test]
    fn a_fault_gets_one_line_with_the_remedy() {
        for (from, to, remedy) in [
            ("memory", "memroy", "did you mean memory?"),
            ("[[gpu]]", "[[gpus]]", "did you mean gpu?"),
            ("cores", "link_gbps", "keys there are cores, memory"),
            ("cores = 2", "cores = 2\nCores = 4", "cores twice"),
            ("cores = 2", "cores = 0", "from 1 to 4096"),
            ("\"4GiB\"", "4GiB", "line 6"),
            ("\"4GiB\"", "'4'", "a number and a unit"),
            ("\"4GiB\"", "4", "gpu.memory"),
            ("[[gpu]]", "[[gpu]]\narchitecture = '6.1'", "sm_61"),
            ("[[gpu]]", "[[gpu]]\nsubgroup = 16", "add architecture"),
            ("[[gpu]]", "[[gpu]]\narchitecture = 'vulkan'\nsubgroup = 12", "8, 16 or 32"),
            ("12.0", "nan", "positive number"),
            ("1050ti", " ", "needs a name"),
            ("1050ti", "voodoo", "needs architecture"),
            ("[host]", "Version = 4\n[new]", "upgrade"),
            (PLAIN, "", "no [host]"),
        ] {
            let message = parse(&PLAIN.replace(from, to)).unwrap_err();
            assert!(message.contains(remedy) && !message.contains('\n'), "{to}: {message}");
        }
    }
}
