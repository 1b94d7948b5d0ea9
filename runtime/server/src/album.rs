//! Holds a request's images, from their base64 to the pictures in its prompt.
//!
//! Their headers tell how many tokens they take, so none is decoded until the whole prompt is known to fit.

use std::sync::{Arc, Mutex, PoisonError};

use base64::Engine;
use base64::engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig};
use engine::generate::Placed;
use images::{Header, Optics, Picture};
use text::{ImageFrame, ImagePlace, Prompt, Tokenizer};

use crate::error::{ApiError, Result};
use crate::fields::Field;
use crate::visit::Visit;

const BASE64: GeneralPurpose = GeneralPurpose::new(
    &base64::alphabet::STANDARD,
    GeneralPurposeConfig::new().with_decode_padding_mode(DecodePaddingMode::Indifferent),
);
/// Decoding an image may take so much of its request's memory. Larger ones take turns, outside that.
const SMALL_SCRATCH_BYTES: usize = 32 << 20;
static LARGE_TURN: Mutex<()> = Mutex::new(());

pub const ONLY_BYTES: &str = "this server fetches no URL and reads no file, so send the image's bytes in base64";

#[derive(Default)]
pub struct Album {
    optics: Option<Optics>,
    files: Vec<File>,
}

struct File {
    /// Its place in the request.
    param: String,
    bytes: Vec<u8>,
    header: Header,
}

impl Album {
    /// For a model with these optics, or one that reads no images.
    pub fn new(optics: Option<&Optics>) -> Self {
        Album { optics: optics.cloned(), files: Vec::new() }
    }

    pub fn can_see(&self) -> bool {
        self.optics.is_some()
    }

    /// Takes base64, or a data URL of it, and gives the image's mark. The bytes tell the format, whatever the URL says.
    pub fn add(&mut self, field: &Field) -> Result<String> {
        let text = field.required_string()?;
        let encoded = match text.strip_prefix("data:") {
            Some(url) => url.split_once(";base64,").ok_or_else(|| field.must_be("data:image/TYPE;base64,BYTES"))?.1,
            None => text,
        };
        let mut encoded = encoded.as_bytes().to_vec();
        encoded.retain(|byte| !byte.is_ascii_whitespace());
        let bytes = BASE64.decode(encoded).map_err(|_| field.error(format_args!("is not base64; {ONLY_BYTES}")))?;
        let header = Header::read(&bytes).map_err(|error| field.error(error))?;
        self.files.push(File { param: field.path().into(), bytes, header });
        Ok(text::image_mark(self.files.len() - 1))
    }

    fn lengths(&self) -> Vec<usize> {
        self.optics.iter().flat_map(|optics| self.files.iter().map(|file| file.header.tokens(optics))).collect()
    }

    fn lay_out(
        &self,
        prompt: &Prompt,
        tokenizer: &Tokenizer,
        lengths: &[usize],
    ) -> Result<(Vec<u32>, Vec<ImagePlace>)> {
        let Some(Optics { placeholder, around, .. }) = self.optics.as_ref().filter(|_| !self.files.is_empty()) else {
            return Ok((prompt.tokens(tokenizer), Vec::new()));
        };
        let frame = ImageFrame { placeholder, around };
        prompt.tokens_with_images(tokenizer, frame, lengths).map_err(|error| ApiError::from(&error))
    }

    /// The length of a prompt that has these images, however long that is.
    pub fn count(&self, prompt: &Prompt, tokenizer: &Tokenizer) -> Result<usize> {
        let (text, _) = self.lay_out(prompt, tokenizer, &vec![0; self.files.len()])?;
        Ok(text.len() + self.lengths().iter().sum::<usize>())
    }

    /// The tokens of a prompt that has these images, and their places.
    pub fn tokens(
        &self,
        prompt: &Prompt,
        tokenizer: &Tokenizer,
        context: usize,
    ) -> Result<(Vec<u32>, Vec<ImagePlace>)> {
        let lengths = self.lengths();
        let least: usize = lengths.iter().sum();
        if least > 0 && least >= context {
            let message = format!(
                "the prompt's images alone have {least} tokens, but the context holds {context}, including the reply; \
                 send fewer or smaller images, or raise --ctx"
            );
            return Err(ApiError::too_long(message, least, context));
        }
        self.lay_out(prompt, tokenizer, &lengths)
    }

    /// Decodes the images, for a prompt in which `places` are counted from `start`.
    pub fn develop(self, places: Vec<ImagePlace>, start: usize, visit: &Visit) -> Result<Vec<Placed>> {
        let Some(optics) = &self.optics else { return Ok(Vec::new()) };
        let hold = |len_bytes| visit.request.hold_or(len_bytes, "send fewer or smaller images");
        hold(self.files.iter().map(|file| file.header.picture_bytes(optics)).sum())?;
        let develop = |ImagePlace { image, positions }| {
            let File { param, bytes, header } = &self.files[image];
            let is_large = header.scratch_bytes() > SMALL_SCRATCH_BYTES;
            let _turn = is_large.then(|| LARGE_TURN.lock().unwrap_or_else(PoisonError::into_inner));
            visit.go_on()?;
            let scratch_bytes = if is_large { 0 } else { header.scratch_bytes() };
            hold(scratch_bytes)?;
            let picture = Picture::read(bytes, optics).map_err(|error| ApiError::about(param, error))?;
            visit.request.release(scratch_bytes);
            Ok(Placed { positions: start + positions.start..start + positions.end, picture: Arc::new(picture) })
        };
        places.into_iter().map(develop).collect()
    }
}
