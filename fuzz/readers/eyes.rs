//! An input is the header of an `mmproj` file, which is joined to a sound model.

use std::sync::LazyLock;

use compiler::{Compilation, Options, Source, Target};
use models::Eyes;
use models::synthetic::encoders::{Floats, eyes};
use tempfile::NamedTempFile;

use super::{Outcome, file_of, file_with_header, header_of, hybrid};

static MODEL: LazyLock<NamedTempFile> = LazyLock::new(|| {
    let file = file_of(&[]);
    hybrid().write(&file).unwrap();
    file
});

pub fn seeds() -> Vec<Vec<u8>> {
    vec![header_of(&eyes(hybrid().architecture, hybrid().width, Floats::F16))]
}

pub fn read(header: &[u8]) -> Outcome {
    let file = file_with_header(header);
    let eyes = Eyes::open(file.path(), hybrid().architecture)?;
    let mut source = Source::open(MODEL.path(), Default::default())?;
    source.model.set_eyes(&eyes)?;
    Compilation::plan(&source, &Target::parse("cpu")?, &Options { image_tokens: Some(16), ..Options::default() })?;
    Ok(())
}
