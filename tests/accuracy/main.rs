//! Holds compiled models to the f32 reference on every back end.
//!
//! Tests named `real_gpu` need a card, and those named `fixture` need files, so both are ignored unless asked for.
//! See docs/testing.md.

mod changed_files;
mod changed_sources;
mod conversation;
mod drafting;
mod eight_bit;
mod embedding;
mod experts;
mod families;
mod fixtures;
mod folded;
mod full_size;
mod generated;
mod images;
mod long_chunks;
mod profiles;
mod quants;
mod rig;
mod rounding;
mod routing;
mod sequences;
mod shared_prefill;
mod sparsity;
mod spilled;
mod stalls;
mod streams;
mod tiers;
mod vulkan;
mod windows;
