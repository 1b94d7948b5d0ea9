//! An input is an image file.

use std::io::Cursor;

use image::{DynamicImage, ImageFormat, RgbaImage};
use images::{Header, Optics, Picture, Sizing};

use super::Outcome;

/// Larger ones are as sound, and only slow.
const MOST_SCRATCH_BYTES: usize = 4 << 20;

pub fn seeds() -> Vec<Vec<u8>> {
    let image =
        DynamicImage::from(RgbaImage::from_fn(21, 13, |x, y| [x * 12, y * 19, x * y, 255 - x].map(|v| v as u8).into()));
    let forms = [
        (image.clone(), ImageFormat::Png),
        (image.to_luma16().into(), ImageFormat::Png),
        (image.to_rgb8().into(), ImageFormat::Jpeg),
        (image.clone(), ImageFormat::WebP),
        (image, ImageFormat::Gif),
    ];
    let file = |(image, format): (DynamicImage, ImageFormat)| {
        let mut file = Cursor::new(Vec::new());
        image.write_to(&mut file, format).unwrap();
        file.into_inner()
    };
    forms.map(file).into()
}

pub fn read(input: &[u8]) -> Outcome {
    let header = Header::read(input)?;
    let optics = Optics {
        patch: 2,
        merge: 2,
        sizing: [Sizing::Nearest { least_tokens: 4 }, Sizing::Filling, Sizing::Square][input.len() % 3],
        tokens: 16,
        mean: [0.5; 3],
        deviation: [0.5; 3],
        placeholder: String::new(),
        around: Default::default(),
        is_mutual: false,
        has_axes: false,
    };
    assert!((1..=optics.tokens).contains(&header.tokens(&optics)));
    if header.scratch_bytes() <= MOST_SCRATCH_BYTES {
        assert_eq!(Picture::read(input, &optics)?.rgb().len(), header.picture_bytes(&optics));
    }
    Ok(())
}
