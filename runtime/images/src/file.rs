//! Decodes an image file, once its header has shown that this is safe.

use std::io::Cursor;
use std::panic::{AssertUnwindSafe, catch_unwind};

use image::metadata::Orientation;
use image::{DynamicImage, ImageDecoder, ImageFormat, ImageReader, Limits, RgbImage};

use crate::error::{ImageError, MAX_PIXELS, MAX_RATIO};
use crate::{Optics, framing, sizing};

/// The most that a decoder holds for a pixel: four channels of 16 bits or of JPEG's coefficients, and the result.
const BYTES_PER_PIXEL: usize = 12;
/// Room for what a decoder unpacks beside the pixels, such as a colour profile.
const METADATA_BYTES: usize = 16 << 20;

/// What is known of an image before it is decoded.
#[derive(Clone, Copy, Debug)]
pub struct Header {
    /// The width and the height, as it is to be seen.
    size: [usize; 2],
    orientation: Orientation,
}

impl Header {
    pub fn read(bytes: &[u8]) -> Result<Self, ImageError> {
        Ok(open(bytes)?.0)
    }

    /// How many tokens its picture has.
    pub fn tokens(&self, optics: &Optics) -> usize {
        sizing::grid(self.size, optics).iter().product()
    }

    /// The size of its picture's pixels.
    pub fn picture_bytes(&self, optics: &Optics) -> usize {
        3 * self.tokens(optics) * optics.side().pow(2)
    }

    /// About the most memory that making its picture takes, beside the file and the picture.
    pub fn scratch_bytes(&self) -> usize {
        BYTES_PER_PIXEL * self.size[0] * self.size[1]
    }
}

/// The first frame, upright, on white where it is transparent.
pub(crate) fn decode(bytes: &[u8]) -> Result<RgbImage, ImageError> {
    let (header, decoder) = open(bytes)?;
    // The decoders trust parts of a file to agree, and we may not know of all such parts.
    let decoded = catch_unwind(AssertUnwindSafe(|| DynamicImage::from_decoder(decoder)));
    let decoded = decoded.map_err(|_| ImageError::Damaged("its decoder failed".into()))??;
    let mut image = DynamicImage::from(on_white(decoded));
    image.apply_orientation(header.orientation);
    Ok(image.into_rgb8())
}

fn open(bytes: &[u8]) -> Result<(Header, impl ImageDecoder), ImageError> {
    let format = image::guess_format(bytes).map_err(|_| ImageError::Format)?;
    match format {
        ImageFormat::Png | ImageFormat::Gif => {}
        ImageFormat::Jpeg => framing::check_jpeg(bytes)?,
        ImageFormat::WebP if bytes.get(8..12) == Some(b"WEBP") => framing::check_webp(bytes)?,
        _ => return Err(ImageError::Format),
    }
    let limits = |bytes: usize| {
        let mut limits = Limits::no_limits();
        limits.max_alloc = Some((bytes + METADATA_BYTES) as u64);
        limits
    };
    let mut reader = ImageReader::with_format(Cursor::new(bytes), format);
    reader.limits(limits(bytes.len()));
    let mut decoder = reader.into_decoder()?;
    let [width, height] = <[u32; 2]>::from(decoder.dimensions()).map(|pixels| pixels as usize);
    if width == 0 || height == 0 {
        return Err(ImageError::Damaged("it has no pixels".into()));
    }
    if width.saturating_mul(height) > MAX_PIXELS {
        return Err(ImageError::Large { width, height });
    }
    if width.max(height) > MAX_RATIO * width.min(height) {
        return Err(ImageError::Narrow { width, height });
    }
    // A GIF's frame has a size of its own, which only this bounds.
    decoder.set_limits(limits(4 * width * height))?;
    let orientation = decoder.orientation()?;
    use Orientation::{Rotate90, Rotate90FlipH, Rotate270, Rotate270FlipH};
    let is_sideways = matches!(orientation, Rotate90 | Rotate270 | Rotate90FlipH | Rotate270FlipH);
    let size = if is_sideways { [height, width] } else { [width, height] };
    Ok((Header { size, orientation }, decoder))
}

fn on_white(image: DynamicImage) -> RgbImage {
    if !image.color().has_alpha() {
        return image.into_rgb8();
    }
    let rgba = image.into_rgba8();
    let mut rgb = RgbImage::new(rgba.width(), rgba.height());
    for (to, from) in rgb.as_chunks_mut::<3>().0.iter_mut().zip(rgba.as_chunks::<4>().0) {
        let [red, green, blue, alpha] = from.map(u32::from);
        *to = [red, green, blue].map(|level| ((level * alpha + 255 * (255 - alpha) + 127) / 255) as u8);
    }
    rgb
}
