//! The images of one prompt.
//!
//! The cache knows an image's tokens by words that come of its digest. So pages, checkpoints and files on disk are found
//! by an image's content, with no more than their own comparison of tokens.

use std::ops::Range;
use std::sync::Arc;

use images::{Optics, Picture};

use crate::{Seen, Shown};

/// Words lie between this and twice this: above every token, and below the aliases of [`super::reuse`].
const FIRST_WORD: u32 = 1 << 30;

/// An image in a prompt.
#[derive(Clone, Debug)]
pub struct Placed {
    /// As many as the picture has tokens. The prompt may have any valid token there, and must go on after them.
    pub positions: Range<usize>,
    pub picture: Arc<Picture>,
}

pub(super) struct Image {
    pub positions: Range<usize>,
    pub picture: Arc<Picture>,
    /// Equal for images that may share one run of the encoder.
    pub key: blake3::Hash,
    /// Held from just before its first step until its last.
    pub seen: Option<Arc<Seen>>,
    /// What the prompt had in its place.
    token: u32,
}

/// They are in order.
pub(super) struct Scene(Vec<Image>);

/// Whether the model may be given this, as opposed to what only the cache knows.
pub(super) fn is_token(token: u32) -> bool {
    token < FIRST_WORD
}

impl Scene {
    /// Whether the images are in order and apart, with a token after the last.
    pub fn fits(images: &[Placed], prompt_tokens: usize) -> bool {
        images.iter().all(|image| !image.positions.is_empty() && image.positions.end < prompt_tokens)
            && images.windows(2).all(|pair| pair[0].positions.end <= pair[1].positions.start)
    }

    /// Puts the images' words into `prompt`, which they must fit. Only scenes of one `circle` share the encoder's work.
    pub fn new(images: Vec<Placed>, prompt: &mut [u32], circle: &[u8; 32]) -> Self {
        let image = |Placed { positions, picture }| {
            let token = prompt[positions.start];
            let mut words = blake3::Hasher::new().update(picture.digest().as_bytes()).finalize_xof();
            for word in &mut prompt[positions.clone()] {
                let mut bytes = [0; 4];
                words.fill(&mut bytes);
                *word = FIRST_WORD + u32::from_le_bytes(bytes) % FIRST_WORD;
            }
            let key = blake3::keyed_hash(circle, picture.digest().as_bytes());
            Image { positions, picture, key, seen: None, token }
        };
        Scene(images.into_iter().map(image).collect())
    }

    pub fn images(&self) -> &[Image] {
        &self.0
    }

    pub fn images_mut(&mut self) -> &mut [Image] {
        &mut self.0
    }

    fn at(&self, position: usize) -> Option<&Image> {
        let image = self.0.get(self.0.partition_point(|image| image.positions.end <= position));
        image.filter(|image| image.positions.start <= position)
    }

    /// The model's token, if an image lies at this position.
    pub fn token_at(&self, position: usize) -> Option<u32> {
        self.at(position).map(|image| image.token)
    }

    /// The positions of the image that the first `length` tokens end inside.
    pub fn cut_by(&self, length: usize) -> Option<Range<usize>> {
        self.at(length).map(|image| image.positions.clone()).filter(|positions| positions.start < length)
    }

    pub fn shown(&self, optics: &Optics) -> Vec<Shown> {
        let shown = |image: &Image| Shown {
            start: image.positions.start,
            grid: image.picture.grid(optics),
            seen: image.seen.clone(),
        };
        self.0.iter().map(shown).collect()
    }

    /// Lets go of the encoder's work on the images that lie within the first `length` tokens.
    pub fn release(&mut self, length: usize) {
        self.0.iter_mut().take_while(|image| image.positions.end <= length).for_each(|image| image.seen = None);
    }
}
