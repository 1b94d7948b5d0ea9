//! What a GPU tells the host of the experts that a step of decoding chose.
//!
//! The first word of each pair is an expert for the CPU, or has one of these added, or is a still larger number.

/// The expert was in the GPU's cache.
pub const HIT: u32 = 1 << 16;
/// The GPU fetches it into its cache.
pub const FETCHED: u32 = 2 << 16;
