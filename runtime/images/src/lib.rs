//! Brings an image file to the size and the form that a model's encoder reads.

mod picture;

pub use kernels_ir::task::{Optics, Sizing};
pub use picture::Picture;
