//! Reads the files that `--image` names, and finds their places in a prompt.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use engine::generate::{GenerateError, Placed};
use images::{Header, ImageError, Optics, Picture};
use text::{ImageFrame, ImagePlace, Prompt, Tokenizer};

/// Enough for the most pixels, at four bytes each and with no compression.
const MOST_FILE_MIB: u64 = 272;

/// They are read before the model is compiled or loaded, so that a wrong name fails at once.
pub struct ImageFiles<'a>(Vec<(&'a Path, Vec<u8>)>);

pub struct Pictures {
    optics: Optics,
    all: Vec<Arc<Picture>>,
}

fn refusal(path: &Path, error: ImageError) -> anyhow::Error {
    anyhow!("{} {error}", path.display())
}

impl<'a> ImageFiles<'a> {
    pub fn read(paths: &'a [PathBuf]) -> Result<Self> {
        let read = |path: &'a PathBuf| {
            let mut bytes = Vec::new();
            let len_bytes =
                File::open(path).and_then(|file| file.take((MOST_FILE_MIB << 20) + 1).read_to_end(&mut bytes));
            let len_bytes = len_bytes.with_context(|| format!("cannot read the image {}", path.display()))?;
            ensure!(
                len_bytes as u64 <= MOST_FILE_MIB << 20,
                "{} has over {MOST_FILE_MIB} MiB; scale it down",
                path.display()
            );
            Header::read(&bytes).map_err(|error| refusal(path, error))?;
            Ok((path.as_path(), bytes))
        };
        paths.iter().map(read).collect::<Result<_>>().map(Self)
    }

    /// `None` if there are no files.
    pub fn pictures(self, optics: Option<&Optics>) -> Result<Option<Pictures>> {
        if self.0.is_empty() {
            return Ok(None);
        }
        let optics = optics.ok_or(GenerateError::Blind)?.clone();
        let read = |(path, bytes): (&Path, Vec<u8>)| {
            Picture::read(&bytes, &optics).map(Arc::new).map_err(|error| refusal(path, error))
        };
        Ok(Some(Pictures { all: self.0.into_iter().map(read).collect::<Result<_>>()?, optics }))
    }
}

impl Pictures {
    /// What stands for them all in a message.
    pub fn marks(&self) -> String {
        (0..self.all.len()).map(text::image_mark).collect()
    }

    /// The tokens of a prompt that has their marks, and their places among those.
    pub fn place(&self, prompt: &Prompt, tokenizer: &Tokenizer) -> Result<(Vec<u32>, Vec<Placed>)> {
        let lengths: Vec<usize> = self.all.iter().map(|picture| picture.tokens(&self.optics)).collect();
        let frame = ImageFrame { placeholder: &self.optics.placeholder, around: &self.optics.around };
        let (tokens, places) = prompt.tokens_with_images(tokenizer, frame, &lengths)?;
        let placed = |ImagePlace { image, positions }| Placed { positions, picture: Arc::clone(&self.all[image]) };
        Ok((tokens, places.into_iter().map(placed).collect()))
    }
}
