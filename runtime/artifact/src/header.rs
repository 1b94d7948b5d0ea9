//! Checks what can be checked of an artifact without reading a section: its header, its manifest and its padding.

use std::collections::HashSet;
use std::path::Path;

use crate::{
    ArtifactError, ByteSize, FORMAT_VERSION, HEADER_BYTES, MAGIC, MAX_MANIFEST_BYTES, Manifest, SECTION_ALIGNMENT,
    Section,
};

const MAX_SECTIONS: usize = 1024;
const MAX_GPUS: usize = 64;
/// For any section but weights, since the others are parsed into memory.
const MAX_PARSED_BYTES: u64 = 256 << 20;

/// The manifest, and where in the file the first section starts.
pub(crate) fn read(path: &Path, file: &[u8]) -> Result<(Manifest, u64), ArtifactError> {
    let found = file.len() as u64;
    let truncated = |expected: u64| ArtifactError::Truncated { path: path.into(), found, expected };
    let damaged = |problem: String| ArtifactError::damaged(path, problem);
    if file.starts_with(b"GGUF") {
        return Err(ArtifactError::Model { path: path.into() });
    }
    if file.starts_with(b"version https://git-lfs") {
        return Err(damaged("it is a Git LFS pointer, for which `git lfs pull` fetches the file itself".into()));
    }
    // What is left of a file cut within its magic is reported as truncated.
    if !MAGIC.starts_with(&file[..file.len().min(MAGIC.len())]) {
        return Err(ArtifactError::Foreign { path: path.into() });
    }
    let header = file.get(..HEADER_BYTES).ok_or_else(|| truncated(HEADER_BYTES as u64))?;
    let word = |index: usize| u32::from_le_bytes(header.as_chunks().0[index]);
    if !(1..=FORMAT_VERSION).contains(&word(2)) {
        return Err(ArtifactError::Format { path: path.into(), found: word(2) });
    }
    if word(3) as usize > MAX_MANIFEST_BYTES {
        return Err(damaged(format!("its manifest is over the limit of {} MiB", MAX_MANIFEST_BYTES >> 20)));
    }
    let mut end = (HEADER_BYTES + word(3) as usize) as u64;
    let json = file.get(HEADER_BYTES..end as usize).ok_or_else(|| truncated(end))?;
    if blake3::hash(json).as_bytes() != &header[16..] {
        return Err(damaged("its manifest does not match its hash".into()));
    }
    let manifest: Manifest = serde_json::from_slice(json).map_err(|e| damaged(format!("in its manifest, {e}")))?;
    check_limits(&manifest).map_err(damaged)?;

    // Each byte is under a hash or is a zero between sections, so no change to the file goes unseen.
    let (sections_start, mut gaps) = (end.next_multiple_of(SECTION_ALIGNMENT), Vec::new());
    for section in &manifest.sections {
        let start = sections_start.saturating_add(section.offset);
        if Some(start) != end.checked_next_multiple_of(SECTION_ALIGNMENT) {
            return Err(damaged(format!("its section {:?} is out of place", section.name)));
        }
        gaps.push(end as usize..start as usize);
        end = start.saturating_add(section.len_bytes);
    }
    if found < end {
        return Err(truncated(end));
    }
    if found > end {
        return Err(damaged(format!("it has {found} bytes, and should end after {end}")));
    }
    if gaps.into_iter().any(|gap| file[gap].iter().fold(0, |all, byte| all | byte) != 0) {
        return Err(damaged("the padding between its sections has changed".into()));
    }
    Ok((manifest, sections_start))
}

fn check_limits(Manifest { sections, summary, .. }: &Manifest) -> Result<(), String> {
    for (count, what, limit) in [(sections.len(), "sections", MAX_SECTIONS), (summary.gpus.len(), "GPUs", MAX_GPUS)] {
        if count > limit {
            return Err(format!("it claims {count} {what}, and the limit is {limit}"));
        }
    }
    let mut names = HashSet::new();
    for Section { name, len_bytes, .. } in sections {
        if !names.insert(name) {
            return Err(format!("it has the section {name:?} twice"));
        }
        if !name.contains("weights") && *len_bytes > MAX_PARSED_BYTES {
            return Err(format!("its section {name:?} is over the limit of {}", ByteSize(MAX_PARSED_BYTES)));
        }
    }
    Ok(())
}

impl ArtifactError {
    /// Parsers quote what they read, so the problem is cut short and kept from steering a terminal.
    pub(crate) fn damaged(path: &Path, problem: impl ToString) -> Self {
        let problem = problem.to_string().chars().take(400).map(|c| if c.is_control() { ' ' } else { c }).collect();
        Self::Damaged { path: path.into(), problem }
    }
}
