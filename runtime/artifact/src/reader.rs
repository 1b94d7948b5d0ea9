//! Opens an artifact, and hands out its sections once their hashes match.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use rayon::prelude::*;
use system::{MappedFile, Stamp};

use crate::{
    ArtifactError, ByteSize, Contents, Encoder, MAGIC, Manifest, PROGRAM, Program, RUNNABLE_CODE, Section, check,
    header,
};

const PIECE_BYTES: usize = 16 << 20;

pub struct Artifact {
    map: MappedFile,
    manifest: Manifest,
    sections_start: u64,
    /// Of a temporary one. Windows removes a file only once it is no longer mapped.
    pub(crate) name: Option<crate::draft::Name>,
}

impl Artifact {
    /// Whether the file starts as an artifact does.
    pub fn is_one(path: &Path) -> bool {
        let mut magic = [0; MAGIC.len()];
        path.is_file() && File::open(path).and_then(|mut file| file.read_exact(&mut magic)).is_ok() && magic == MAGIC
    }

    /// Reads and checks the manifest. Sections are checked when they are asked for.
    pub fn open(path: &Path) -> Result<Self, ArtifactError> {
        let path = path.to_owned();
        let map = match path.metadata() {
            Ok(metadata) if metadata.is_dir() && path.join("config.json").exists() => {
                return Err(ArtifactError::Model { path });
            }
            Ok(metadata) if !metadata.is_file() => return Err(ArtifactError::Foreign { path }),
            _ => MappedFile::open(&path).map_err(|cause| ArtifactError::Read { path: path.clone(), cause })?,
        };
        let (manifest, sections_start) = header::read(&path, &map)?;
        Ok(Self { map, manifest, sections_start, name: None })
    }

    pub fn path(&self) -> &Path {
        self.map.path()
    }

    /// At most [`crate::FORMAT_VERSION`].
    pub fn format_version(&self) -> u32 {
        u32::from_le_bytes(self.map.as_chunks().0[MAGIC.len() / 4])
    }

    /// Equal for two artifacts only if their weights and their code are, since the manifest has every section's hash.
    pub fn identity(&self) -> blake3::Hash {
        let mut hasher = blake3::Hasher::new();
        for section in &self.manifest.sections {
            hasher.update(section.name.as_bytes()).update(b"\0").update(section.blake3.as_bytes());
        }
        hasher.finalize()
    }

    pub fn manifest(&self) -> &Manifest {
        &self.manifest
    }

    pub fn damaged(&self, problem: impl ToString) -> ArtifactError {
        if self.map.may_have_changed() { self.changed() } else { ArtifactError::damaged(self.path(), problem) }
    }

    /// The error for a file that no longer holds what it did when it was opened.
    pub fn changed(&self) -> ArtifactError {
        let cause = "it changed on disk while it was in use; restart to use the new file, and next time write it under \
                     another name and move it into place";
        ArtifactError::Read { path: self.path().to_owned(), cause: io::Error::other(cause) }
    }

    pub(crate) fn unreadable(&self, cause: io::Error) -> ArtifactError {
        if cause.kind() == io::ErrorKind::UnexpectedEof {
            return self.changed();
        }
        ArtifactError::Read { path: self.path().to_owned(), cause }
    }

    /// Another program may change the file, so sections that were checked hold only while this stays the same.
    pub fn stamp(&self) -> Result<Stamp, ArtifactError> {
        self.map.stamp().map_err(|cause| self.unreadable(cause))
    }

    /// Whether all that has been read of the file is what it held when it was opened.
    pub fn is_unchanged(&self) -> bool {
        let is_sound = |section: &Section| self.check_section(&section.name).is_ok();
        !self.map.may_have_changed() || !self.map.has_faulted() && self.manifest.sections.iter().all(is_sound)
    }

    fn find(&self, name: &str) -> Result<&Section, ArtifactError> {
        let found = self.manifest.sections.iter().find(|section| section.name == name);
        found.ok_or_else(|| self.damaged(format!("it has no section {name:?}")))
    }

    pub(crate) fn file(&self) -> &File {
        self.map.file()
    }

    /// Where a section starts in the file.
    pub(crate) fn start_of(&self, section: &Section) -> u64 {
        self.sections_start + section.offset
    }

    /// A section's bytes, unchecked. Use it only after [`Self::section`] has passed them.
    pub fn section_again(&self, name: &str) -> Result<&[u8], ArtifactError> {
        let section = self.find(name)?;
        Ok(&self.map[(self.sections_start + section.offset) as usize..][..section.len_bytes as usize])
    }

    /// A section's bytes, which are read once here to check them.
    pub fn section(&self, name: &str) -> Result<&[u8], ArtifactError> {
        let bytes = self.section_again(name)?;
        self.verify(name, bytes).map(|()| bytes)
    }

    /// Holds only a piece of it at a time.
    pub fn check_section(&self, name: &str) -> Result<(), ArtifactError> {
        let mut hasher = blake3::Hasher::new();
        for piece in self.section_again(name)?.chunks(PIECE_BYTES) {
            hasher.update_rayon(piece);
            self.release(piece);
        }
        self.compare(name, &hasher)
    }

    /// Reads a section into memory of its size, and checks it there. For a large one that is much quicker than copying
    /// from the mapping, which would fault in every page.
    pub fn read_section(&self, name: &str, out: &mut [u8]) -> Result<(), ArtifactError> {
        let start = self.sections_start + self.find(name)?.offset;
        let pieces = out.par_chunks_mut(PIECE_BYTES).enumerate();
        let read = |(index, piece): (usize, &mut [u8])| {
            system::read_exact_at(self.map.file(), piece, start + (index * PIECE_BYTES) as u64)
        };
        pieces.try_for_each(read).map_err(|cause| self.unreadable(cause))?;
        self.verify(name, out)
    }

    /// Hands out a buffer's section a piece at a time, with each piece's offset, and has the system forget each
    /// piece's pages. The hash is checked last, so after an error the pieces must be thrown away.
    pub fn stream_section<E: From<ArtifactError>>(
        &self,
        buffer: &crate::Buffer,
        mut take: impl FnMut(usize, &[u8]) -> Result<(), E>,
    ) -> Result<(), E> {
        let (name, section) = (&buffer.name, self.find(&buffer.name)?);
        if section.len_bytes != buffer.len_bytes {
            return Err(self.damaged(format!("its section {name:?} has the wrong size")).into());
        }
        let (start, len_bytes) = (self.sections_start + section.offset, section.len_bytes as usize);
        let (mut memory, mut hasher) = (vec![0; PIECE_BYTES.min(len_bytes)], blake3::Hasher::new());
        for offset in (0..len_bytes).step_by(PIECE_BYTES) {
            let piece = &mut memory[..PIECE_BYTES.min(len_bytes - offset)];
            let read = system::read_exact_at(self.map.file(), piece, start + offset as u64);
            read.map_err(|cause| self.unreadable(cause))?;
            // The system keeps a group of pages that reaches past the range, so each range starts a piece earlier.
            let (first, end) =
                (start + offset.saturating_sub(PIECE_BYTES) as u64, start + (offset + piece.len()) as u64);
            system::forget_pages(self.map.file(), first..end);
            hasher.update_rayon(piece);
            take(offset, piece)?;
        }
        Ok(self.compare(name, &hasher)?)
    }

    fn verify(&self, name: &str, bytes: &[u8]) -> Result<(), ArtifactError> {
        self.compare(name, blake3::Hasher::new().update_rayon(bytes))
    }

    fn compare(&self, name: &str, hasher: &blake3::Hasher) -> Result<(), ArtifactError> {
        if hasher.finalize().to_hex().as_str() != self.find(name)?.blake3 {
            return Err(self.damaged(format!("its section {name:?} does not match its hash")));
        }
        Ok(())
    }

    /// Lets the system drop the pages of some of this artifact's bytes, once they have been copied elsewhere.
    pub fn release(&self, bytes: &[u8]) {
        self.map.release(bytes);
    }

    /// The program, once it has passed the checker and is known to keep to the manifest's budgets.
    ///
    /// This checks every section but those that fill the program's buffers, which are checked as they are loaded. So an
    /// artifact that runs is also sound enough to be compiled again.
    pub fn program(&self) -> Result<Program, ArtifactError> {
        let mut program = self.program_alone()?;
        self.house_encoder(&mut program)?;
        let buffers = program.buffers.iter().filter(|buffer| buffer.contents == Contents::Section);
        let checked_elsewhere: Vec<&str> =
            buffers.map(|buffer| buffer.name.as_str()).chain([PROGRAM, Encoder::SECTION]).collect();
        for section in self.manifest.sections.iter().filter(|s| !checked_elsewhere.contains(&s.name.as_str())) {
            self.check_section(&section.name)?;
        }
        Ok(program)
    }

    pub(crate) fn house_encoder(&self, program: &mut Program) -> Result<(), ArtifactError> {
        if self.find(Encoder::SECTION).is_ok() || program.schedules.is_empty() {
            let encoder = Encoder::from_bytes(self.section(Encoder::SECTION)?).map_err(|e| self.damaged(e))?;
            program.house(encoder).map_err(|e| self.damaged(e))?;
        }
        Ok(())
    }

    /// Without its encoder.
    pub(crate) fn program_alone(&self) -> Result<Program, ArtifactError> {
        if !RUNNABLE_CODE.contains(&self.manifest.code_version) {
            return Err(ArtifactError::Code { path: self.path().to_owned(), found: self.manifest.code_version });
        }
        let program = Program::from_bytes(self.section(PROGRAM)?, self.manifest.code_version);
        let program = program.map_err(|e| self.damaged(e))?;
        let planned: Vec<_> = self.manifest.summary.gpus.iter().filter(|gpu| gpu.planned_bytes > 0).collect();
        if planned.len() != program.gpus.len() {
            return Err(self.damaged("its program and its manifest have different GPUs"));
        }
        check(&program).map_err(|e| self.damaged(e))?;
        for (index, gpu) in planned.into_iter().enumerate() {
            let (needed, budget) = (ByteSize(program.gpu_bytes(index, program.capacity)), ByteSize(gpu.budget_bytes));
            if needed > budget {
                return Err(self.damaged(format!("its program takes {needed} on a GPU, over its budget of {budget}")));
            }
        }
        Ok(program)
    }
}
