//! Brings an image file to the size and the form that a model's encoder reads.

mod error;
mod file;
mod framing;
mod picture;
mod sizing;

pub use error::{ImageError, MAX_PIXELS, MAX_RATIO};
pub use file::Header;
pub use kernels_ir::task::{Optics, Sizing};
pub use picture::Picture;
