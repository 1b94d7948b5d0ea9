//! PowerInfer's model readers, graphs and f32 reference.
//!
//! A reader ([`gguf`], or the one for safetensors folders) yields a checkpoint: settings and stored tensors under
//! GGUF's names. Its family turns that into a [`graph::Graph`], and a [`Model`] pairs the graph with its weights.

mod builder;
mod checkpoint;
mod config;
mod drafter;
mod error;
mod eyes;
mod families;
mod family;
mod files;
mod folder;
pub mod gguf;
pub mod graph;
pub mod hadamard;
pub mod imatrix;
mod metadata;
mod model;
mod outline;
pub mod predictor;
pub mod reference;
#[doc(hidden)]
pub mod synthetic;
mod tower;
mod towers;
mod types;
mod views;

pub use drafter::Drafter;
pub use error::ModelError;
pub use eyes::Eyes;
pub use folder::files as folder_files;
pub use metadata::{Metadata, Value};
pub use model::{Model, Weights};
pub use outline::Outline;
pub use types::{Quant, WeightType};

type Result<T, E = ModelError> = std::result::Result<T, E>;
