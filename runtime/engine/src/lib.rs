//! PowerInfer's executor of compiled schedules.
//!
//! An [`Engine`] runs steps over rows of tokens, and knows no architecture. [`generate`] builds replies on top of it.

#[doc(hidden)]
pub mod cpu;
mod error;
mod executor;
pub mod generate;
mod gpu;
mod host;
mod loaded;
mod measure;
mod saving;
mod settings;
mod step;
mod table;
mod watch;

pub use error::{LoadError, NoGpu, StepError};
pub use executor::{Engine, Needs};
pub use gpu::{Card, cards, try_hand_off, vulkan_cards};
pub use kernels_ir::task::{Pooling, Task};
pub use measure::{CardSpeeds, Speeds, measure, measure_disk};
pub use saving::Saving;
pub use settings::{Devices, HandOff, Pinning, Settings};
pub use step::{
    Audience, Drafter, ExpertTraffic, Footprint, Guessing, Limits, Passage, Reader, Row, Seen, Shown, Stepper, Wanted,
};
pub use watch::Watch;
