//! What can be chosen when an artifact is loaded.

use std::str::FromStr;
use std::sync::mpsc::Sender;

use artifact::profile::Profile;

use crate::cpu::Isa;

#[derive(Clone, Debug, Default)]
pub struct Settings {
    /// By default, one for each physical core.
    pub threads: Option<usize>,
    pub devices: Devices,
    /// The most tokens in one sequence. By default, what the plan left room for.
    pub context: Option<usize>,
    /// The most sequences with recurrent state. By default, what the plan left room for.
    pub parallel: Option<usize>,
    /// The guesses that each step of a reply checks. By default, timing decides.
    pub draft_tokens: Option<usize>,
    /// By default, what `POWERINFER_CPU` names, or else the best that this CPU has.
    pub isa: Option<Isa>,
    /// By default, what `POWERINFER_HANDOFF` names, or else flags.
    pub hand_off: Option<HandOff>,
    /// The most weights to pin, in bytes. By default, what `POWERINFER_PIN_LIMIT` says, or else the target's limit.
    pub pin_limit: Option<u64>,
    /// The most RAM for the whole process, in bytes. By default, what was stated to the compiler, or else what is free.
    pub ram: Option<u64>,
    /// What conversations that wait for reuse may take of that, if the user has said.
    pub reuse_bytes: Option<u64>,
    /// The bytes of experts that the CPU computes in a second, or 0 for the plan's figure. By default the engine times that.
    pub cpu_pace: Option<f32>,
    /// Under Vulkan. By default, what `POWERINFER_PINNING` names, or else what suits the drivers.
    pub pinning: Option<Pinning>,
    /// With this the engine counts what fires, and sends profiles of it at intervals and when it is dropped.
    pub reports: Option<Sender<Profile>>,
}

/// Which cards stand for the planned GPUs.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Devices {
    /// Any that have the capability and the memory.
    #[default]
    Auto,
    /// The driver's number of the card for each planned GPU.
    Cards(Vec<usize>),
    /// The IR interpreter.
    Simulated,
}

/// How signals and waits between the host and a GPU are carried out while decoding.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HandOff {
    /// The host launches recorded graphs as their inputs become ready, and watches flags that they set in its memory.
    Flags,
    /// The host submits the steps one by one, and waits on events. A profiler then sees each kernel by itself.
    Segments,
}

/// How the host and Vulkan devices come to share memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pinning {
    /// The host allocates it, and each device imports it.
    Import,
    /// The driver of the device that uses it allocates it.
    Allocate,
}

impl FromStr for Devices {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.trim() {
            "auto" => Ok(Self::Auto),
            "sim" => Ok(Self::Simulated),
            list => list
                .split(',')
                .map(|card| card.trim().parse())
                .collect::<Result<_, _>>()
                .map(Self::Cards)
                .map_err(|_| format!("{text:?} is no list of devices; give card numbers such as 0,1, or sim")),
        }
    }
}

impl FromStr for HandOff {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text {
            "flags" => Ok(Self::Flags),
            "segments" => Ok(Self::Segments),
            _ => Err(format!("{text:?} is neither flags nor segments")),
        }
    }
}

impl FromStr for Pinning {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text {
            "import" => Ok(Self::Import),
            "allocate" => Ok(Self::Allocate),
            _ => Err(format!("{text:?} is neither import nor allocate")),
        }
    }
}
