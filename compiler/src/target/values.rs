//! The values of a target file, each checked as serde reads it.

use artifact::{ByteSize, Dialect, Dot};
use serde::Deserialize;

const MAX_COUNT: usize = 4096;

#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "usize")]
pub(super) struct Count(pub usize);

impl TryFrom<usize> for Count {
    type Error = String;

    fn try_from(count: usize) -> Result<Self, String> {
        let is_valid = (1..=MAX_COUNT).contains(&count);
        is_valid.then_some(Self(count)).ok_or_else(|| format!("{count} is not a whole number from 1 to {MAX_COUNT}"))
    }
}

/// In GB/s.
#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "f64")]
pub(super) struct Speed(pub f64);

impl TryFrom<f64> for Speed {
    type Error = String;

    fn try_from(gbps: f64) -> Result<Self, String> {
        let is_valid = (0.01..1e6).contains(&gbps);
        is_valid
            .then_some(Self(gbps))
            .ok_or_else(|| format!("{gbps:?} is not a positive number from 0.01 to a million, such as 9.7"))
    }
}

/// In bytes.
#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "String")]
pub(super) struct Size(pub u64);

impl TryFrom<String> for Size {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        Ok(Self(text.parse::<ByteSize>()?.0))
    }
}

/// In bytes, rounded down to a power of two.
#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "Size")]
pub(super) struct Binding(pub u64);

impl TryFrom<Size> for Binding {
    type Error = String;

    fn try_from(Size(bytes): Size) -> Result<Self, String> {
        if bytes < 64 << 10 {
            return Err(format!("{} is not a size of 64KiB or more", ByteSize(bytes)));
        }
        Ok(Self(1 << bytes.ilog2().min(31)))
    }
}

#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "u32")]
pub(super) struct Subgroup(pub u32);

impl TryFrom<u32> for Subgroup {
    type Error = String;

    fn try_from(threads: u32) -> Result<Self, String> {
        [8, 16, 32].contains(&threads).then_some(Self(threads)).ok_or_else(|| format!("{threads} is not 8, 16 or 32"))
    }
}

#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "String")]
pub(super) struct DotProduct(pub Dot);

impl TryFrom<String> for DotProduct {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.trim().parse().map(Self).map_err(|()| format!("{text:?} is not \"mixed\", \"signed\" or \"none\""))
    }
}

#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "String")]
pub(super) struct Architecture {
    /// Under Vulkan it is 0.
    pub capability: u32,
    pub dialect: Option<Dialect>,
}

impl TryFrom<String> for Architecture {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let name = text.trim().to_ascii_lowercase();
        let dialect = [Dialect::NVIDIA, Dialect::LAVAPIPE].into_iter().find(|dialect| dialect.architecture() == name);
        match name.strip_prefix("sm_").and_then(|number| number.parse().ok()) {
            Some(capability @ 10..1000) => Ok(Self { capability, dialect: None }),
            _ if dialect.is_some() => Ok(Self { capability: 0, dialect }),
            _ => Err(format!("{text:?} is neither \"vulkan\" nor an architecture such as \"sm_61\"")),
        }
    }
}
