//! An image that is ready for its encoder.

use crate::Optics;

/// Its sides are whole tokens.
#[derive(Clone, PartialEq, Eq)]
pub struct Picture {
    width: usize,
    height: usize,
    rgb: Vec<u8>,
    digest: blake3::Hash,
}

impl Picture {
    /// `rgb` has three bytes for each pixel, row after row.
    pub fn new(width: usize, height: usize, rgb: Vec<u8>) -> Self {
        assert_eq!(rgb.len(), 3 * width * height, "a picture has all its pixels");
        let digest = blake3::Hasher::new().update(&(width as u64).to_le_bytes()).update(&rgb).finalize();
        Self { width, height, rgb, digest }
    }

    /// Its width and its height, in pixels.
    pub fn size(&self) -> [usize; 2] {
        [self.width, self.height]
    }

    pub fn rgb(&self) -> &[u8] {
        &self.rgb
    }

    /// Stands for its size and its pixels.
    pub fn digest(&self) -> blake3::Hash {
        self.digest
    }

    /// Its columns and its rows of tokens.
    pub fn grid(&self, optics: &Optics) -> [usize; 2] {
        self.size().map(|pixels| pixels / optics.side())
    }

    pub fn tokens(&self, optics: &Optics) -> usize {
        self.grid(optics).iter().product()
    }
}
