//! An image that is ready for its encoder.

use fast_image_resize::images::{TypedImage, TypedImageRef};
use fast_image_resize::pixels::U8x3;
use fast_image_resize::{FilterType, ResizeAlg, ResizeOptions, Resizer};

use crate::{ImageError, Optics, Sizing, file, sizing};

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

    /// Decodes a PNG, JPEG, WebP or GIF file, and resizes it as the model's own processor does.
    pub fn read(bytes: &[u8], optics: &Optics) -> Result<Self, ImageError> {
        let image = file::decode(bytes)?;
        let size = [image.width() as usize, image.height() as usize];
        let [width, height] = sizing::grid(size, optics).map(|tokens| tokens * optics.side());
        let filter = if optics.sizing == Sizing::Square { FilterType::Bilinear } else { FilterType::CatmullRom };
        // Each pass clips its result, so their order shows at sharp edges. The processors go across first.
        let across = resize(image.into_raw(), size, [width, size[1]], filter);
        Ok(Self::new(width, height, resize(across, [width, size[1]], [width, height], filter)))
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

impl std::fmt::Debug for Picture {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "Picture({} × {}, {})", self.width, self.height, self.digest)
    }
}

fn resize(rgb: Vec<u8>, from: [usize; 2], to: [usize; 2], filter: FilterType) -> Vec<u8> {
    if from == to {
        return rgb;
    }
    let mut resized = vec![0; 3 * to[0] * to[1]];
    let source = TypedImageRef::<U8x3>::from_buffer(from[0] as u32, from[1] as u32, &rgb).expect("it has its size");
    let mut target = TypedImage::from_buffer(to[0] as u32, to[1] as u32, &mut resized).expect("it has its size");
    let options = ResizeOptions::new().resize_alg(ResizeAlg::Convolution(filter));
    Resizer::new().resize_typed(&source, &mut target, &options).expect("nothing is cropped");
    resized
}
