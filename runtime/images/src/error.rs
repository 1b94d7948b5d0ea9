//! Why an image is refused.

/// The most pixels in a file. A phone's photograph of 64 megapixels fits.
pub const MAX_PIXELS: usize = 1 << 26;
/// The most times that one side may be longer than the other.
pub const MAX_RATIO: usize = 200;

/// Each message goes on from the image's name, as in "cat.png is damaged".
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum ImageError {
    #[error("is not a PNG, JPEG, WebP or GIF file; convert it to one of those")]
    Format,
    #[error("is damaged or cut short ({0}); save it again")]
    Damaged(String),
    #[error("uses a feature that cannot be read ({0}); save it as a PNG file")]
    Unsupported(String),
    #[error("has {width} × {height} pixels, and the most is {MAX_PIXELS} in all; scale it down")]
    Large { width: usize, height: usize },
    #[error("has {width} × {height} pixels, and a side may be at most {MAX_RATIO} times the other; cut it into parts")]
    Narrow { width: usize, height: usize },
}

impl From<image::ImageError> for ImageError {
    fn from(error: image::ImageError) -> Self {
        // A decoder may quote the file's bytes.
        let message = error.to_string().replace(char::is_control, " ");
        let cause = message.trim().chars().take(200).collect();
        match error {
            image::ImageError::Unsupported(_) => Self::Unsupported(cause),
            _ => Self::Damaged(cause),
        }
    }
}
