//! What a Vulkan device offers, and so what SPIR-V that was emitted for it takes for granted.

use std::fmt;
use std::str::FromStr;

use kernels_ir::Extent;
use serde::{Deserialize, Serialize};

use crate::{ByteSize, Capacity};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Dialect {
    /// Threads that shuffles work across: a power of two from 8 to 32. The hardware's subgroups may be wider.
    pub subgroup: u32,
    /// The most that one binding reaches: a power of two. A larger parameter takes several *windows* of this size.
    pub binding_bytes: u64,
    pub dot: Dot,
    /// Whether the device is a program on the CPU.
    pub is_software: bool,
}

/// The instruction that multiplies four bytes by four.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Dot {
    /// Unsigned by signed, which is what products need.
    Mixed,
    /// Signed by signed only.
    Signed,
    None,
}

impl Dialect {
    /// The shared memory that kernels keep within.
    pub const SHARED_BYTES: usize = 32 << 10;
    /// NVIDIA's cards from sm_61 on.
    pub const NVIDIA: Self = Self { subgroup: 32, binding_bytes: 2 << 30, dot: Dot::Mixed, is_software: false };
    /// Mesa's software device, on a CPU with AVX.
    pub const LAVAPIPE: Self = Self { subgroup: 8, binding_bytes: 128 << 20, dot: Dot::Mixed, is_software: true };

    /// How many bindings a parameter takes, in a program that was planned for this capacity. A kernel's bindings are
    /// numbered through its parameters' windows in turn.
    pub fn windows(&self, extent: Extent, planned: Capacity) -> usize {
        let len_bytes = match extent {
            Extent::Bytes(bytes) => bytes,
            Extent::PerPage(bytes) => bytes * planned.pages as u64,
            Extent::PerSlot(bytes) => bytes * planned.slots as u64,
            Extent::Table | Extent::Items { .. } => 0,
        };
        len_bytes.div_ceil(self.binding_bytes.max(1)).max(1) as usize
    }

    /// Whether a device that offers this can run code in another dialect.
    pub fn covers(&self, code: &Self) -> bool {
        self.subgroup >= code.subgroup
            && self.binding_bytes >= code.binding_bytes
            && (self.dot != Dot::None || code.dot == Dot::None)
    }

    /// As target files and manifests name it.
    pub fn architecture(&self) -> &'static str {
        if self.is_software { "lavapipe" } else { "vulkan" }
    }
}

impl fmt::Display for Dialect {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { subgroup, binding_bytes, dot, .. } = *self;
        let dot = if dot == Dot::None { "no".into() } else { dot.to_string() };
        write!(f, "subgroups of {subgroup}, bindings of {}, {dot} dot products", ByteSize(binding_bytes))
    }
}

impl fmt::Display for Dot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Mixed => "mixed",
            Self::Signed => "signed",
            Self::None => "none",
        })
    }
}

impl FromStr for Dot {
    type Err = ();

    fn from_str(text: &str) -> Result<Self, ()> {
        [Self::Mixed, Self::Signed, Self::None]
            .into_iter()
            .find(|dot| text.eq_ignore_ascii_case(&dot.to_string()))
            .ok_or(())
    }
}
