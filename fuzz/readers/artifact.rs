//! An input is a byte that picks one part of a sound artifact, and then what replaces that part.
//!
//! The hashes are made to match, since otherwise no input would get past them.

use std::sync::LazyLock;

use artifact::{Artifact, Encoder, Manifest, PROGRAM};
use compiler::{Compilation, Options, Source, Target};
use models::Eyes;
use models::synthetic::Spec;
use models::synthetic::encoders::{Floats, eyes};
use tempfile::NamedTempFile;

use super::{Outcome, dense, file_of, hybrid, read_outer_rows, source_of};

const ALIGNMENT: u64 = 64 << 10;
const MANIFEST: &str = "manifest";
const RECORDING: &str = "recording";
/// The vocabulary, the profile and the target have entry points of their own.
const PARTS: [&str; 4] = [MANIFEST, PROGRAM, RECORDING, "model"];
/// Each part of each artifact, and the first one's encoder.
const CHOICES: usize = 2 * PARTS.len() + 1;

pub struct Sound {
    format_version: u32,
    manifest: Manifest,
    sections: Vec<Vec<u8>>,
    /// Without PTX, which is most of the section and is only passed on.
    bare_program: Vec<u8>,
}

static SOUND: LazyLock<[Sound; 2]> = LazyLock::new(|| [compiled(&hybrid(), "cpu"), compiled(&dense(), "1050ti")]);

fn compiled(spec: &Spec, target: &str) -> Sound {
    let (mut source, file, encoder) = (source_of(spec), file_of(&[]), file_of(&[]));
    if target == "cpu" {
        eyes(spec.architecture, spec.width, Floats::F16).write(&encoder).unwrap();
        source.model.set_eyes(&Eyes::open(encoder.path(), spec.architecture).unwrap()).unwrap();
    }
    let options = match target {
        "cpu" => Options { image_tokens: Some(16), ..Options::default() },
        _ => Options { hot_fraction: Some(0.4), ..Options::default() },
    };
    let compilation = Compilation::plan(&source, &Target::parse(target).unwrap(), &options).unwrap();
    let bare_program = compilation.program().to_bytes();
    compilation.write(file.path(), &mut |_| ()).unwrap();
    Sound { bare_program, ..Sound::of(&file) }
}

impl Sound {
    pub fn of(file: &NamedTempFile) -> Self {
        let artifact = Artifact::open(file.path()).unwrap();
        let manifest = artifact.manifest().clone();
        let sections =
            manifest.sections.iter().map(|section| artifact.section(&section.name).unwrap().into()).collect();
        Self { format_version: artifact.format_version(), manifest, sections, bare_program: vec![] }
    }

    pub fn part(&self, name: &str) -> Vec<u8> {
        match name {
            MANIFEST => serde_json::to_vec(&self.manifest).unwrap(),
            PROGRAM => self.bare_program.clone(),
            _ => self.sections[self.manifest.sections.iter().position(|s| s.name == name).unwrap()].clone(),
        }
    }

    pub fn with(&self, part: &str, replacement: &[u8]) -> NamedTempFile {
        let (mut manifest, mut end) = (self.manifest.clone(), 0u64);
        let mut contents: Vec<&[u8]> = self.sections.iter().map(Vec::as_slice).collect();
        for (section, bytes) in manifest.sections.iter_mut().zip(&mut contents) {
            if section.name == part {
                (*bytes, section.blake3) = (replacement, blake3::hash(replacement).to_string());
            }
            (section.offset, section.len_bytes) = (end.next_multiple_of(ALIGNMENT), bytes.len() as u64);
            end = section.offset + section.len_bytes;
        }
        let json = if part == MANIFEST { replacement.into() } else { serde_json::to_vec(&manifest).unwrap() };
        let words = [self.format_version, json.len() as u32].map(u32::to_le_bytes);
        let head = [b"PINFER\r\n", words.as_flattened(), blake3::hash(&json).as_bytes(), &json].concat();
        let (file, start) = (file_of(&head), (head.len() as u64).next_multiple_of(ALIGNMENT));
        file.as_file().set_len(start + end).unwrap();
        for (section, bytes) in manifest.sections.iter().zip(contents) {
            system::write_all_at(file.as_file(), bytes, start + section.offset).unwrap();
        }
        file
    }
}

fn picked(choice: u8) -> (&'static Sound, &'static str) {
    match usize::from(choice) % CHOICES {
        last if last + 1 == CHOICES => (&SOUND[0], Encoder::SECTION),
        choice => (&SOUND[choice / PARTS.len()], PARTS[choice % PARTS.len()]),
    }
}

pub fn seeds() -> Vec<Vec<u8>> {
    let seed = |choice| {
        let (sound, part) = picked(choice);
        [vec![choice], sound.part(part)].concat()
    };
    (0..CHOICES as u8).map(seed).collect()
}

pub fn read(input: &[u8]) -> Outcome {
    let (&choice, replacement) = input.split_first().ok_or("there is no input")?;
    let (sound, part) = picked(choice);
    let file = sound.with(part, replacement);
    let artifact = Artifact::open(file.path())?;
    Target::of(&artifact)?;
    if part == RECORDING {
        return Ok(artifact.recording().map(drop)?);
    }
    if part == PROGRAM || part == Encoder::SECTION {
        let program = artifact.program()?;
        program.host_bytes(program.capacity);
        let kernels = program.gpus.into_iter().flat_map(|gpu| gpu.kernels).map(|kernel| kernel.ir);
        for kernel in kernels.chain(program.routines) {
            kernels_ir::verify(kernel).map_err(|error| artifact.damaged(error))?;
        }
        return Ok(());
    }
    let source = Source::open(file.path(), Default::default())?;
    read_outer_rows(&source.model);
    if part != MANIFEST {
        Compilation::plan(&source, &Target::parse("cpu")?, &Options::default())?;
    }
    Ok(())
}
