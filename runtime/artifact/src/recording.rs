//! A second program for the same weights, whose extra steps count what fires.
//!
//! It lies in a section of its own, so an engine that does not record neither reads nor allocates any of it.

use std::ops::Range;

use kernels_ir::layout::padded;
use serde::{Deserialize, Serialize};

use crate::profile::Profile;
use crate::{Artifact, ArtifactError, Contents, Program, Slice, check};

const SECTION: &str = "recording";
/// Holds the model's profile of no tokens, in JSON.
const BLANK: &str = "recording.blank";
const MAX_BYTES: usize = 1 << 29;

/// It is stored with bincode, so any change to it raises [`crate::CODE_VERSION`].
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Recording {
    /// Each GPU's kernels start with those of the artifact's usual program.
    pub program: Program,
    /// Each holds two f32 sums for each of its units. For a neuron they are of its magnitude and of its square, and for
    /// an expert of 1 and of its weight, over the rows that chose it. A unit may be in several.
    pub counters: Vec<Tap>,
    /// Padded rows of f32 that a prefill leaves behind, which only `powerinfer profile` asks for. With units they are
    /// those neurons' activations, and without they are the residual stream before the layer's FFN or experts.
    pub samples: Vec<Tap>,
    /// Samples are of the first of each this many rows.
    pub stride: usize,
    /// The model's profile before any token.
    #[serde(skip)]
    pub blank: Profile,
}

/// Lasting memory that speaks of some neurons or experts.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Tap {
    /// An index into a profile's layers.
    pub layer: usize,
    pub units: Vec<Range<usize>>,
    pub slice: Slice,
}

impl Tap {
    pub fn count(&self) -> usize {
        self.units.iter().map(ExactSizeIterator::len).sum()
    }

    /// The size of a counter of this many units.
    pub fn counter_bytes(units: usize) -> u64 {
        8 * padded(units) as u64
    }
}

impl Recording {
    /// Hands the kernels that it shares over to `usual`, and gives the sections that hold the rest.
    pub fn into_sections(mut self, usual: &mut Program) -> [(&'static str, Vec<u8>); 2] {
        for (own, usual) in self.program.gpus.iter_mut().zip(&mut usual.gpus) {
            usual.kernels = own.kernels.drain(..usual.kernels.len()).collect();
            usual.gather.clone_from(&own.gather);
        }
        let bytes = bincode::serde::encode_to_vec(&self, bincode::config::standard());
        let blank = serde_json::to_vec(&self.blank).expect("a profile holds only plain data");
        [(SECTION, bytes.expect("a program holds only plain data")), (BLANK, blank)]
    }
}

impl Artifact {
    /// The program that records, once it has passed the checker. An artifact need not have one.
    pub fn recording(&self) -> Result<Option<Recording>, ArtifactError> {
        let usual = self.program().and_then(|_| self.program_alone())?;
        if self.manifest().sections.iter().all(|section| section.name != SECTION) {
            return Ok(None);
        }
        let config = bincode::config::standard().with_limit::<MAX_BYTES>();
        let (mut recording, _): (Recording, _) =
            bincode::serde::decode_from_slice(self.section(SECTION)?, config).map_err(|e| self.damaged(e))?;
        recording.blank = serde_json::from_slice(self.section(BLANK)?).map_err(|e| self.damaged(e))?;
        let Recording { program, counters, blank, .. } = &mut recording;
        (program.drafting, program.banks) = (usual.drafting, usual.banks);
        let has_same_gpus = program.gpus.len() == usual.gpus.len();
        for (own, usual) in program.gpus.iter_mut().zip(usual.gpus) {
            own.kernels.splice(..0, usual.kernels);
        }
        check(program).map_err(|e| self.damaged(e))?;
        self.house_encoder(program)?;
        let fits = |tap: &Tap| {
            let layer = blank.layers.get(tap.layer).filter(|layer| layer.count <= 1 << 20);
            layer.is_some_and(|layer| tap.units.iter().all(|run| run.end <= layer.count))
                && check::in_bounds(program, tap.slice).is_ok()
                && program.buffer(tap.slice.buffer).contents == Contents::Lasting
                && tap.slice.len_bytes == Tap::counter_bytes(tap.count())
        };
        let covers = |layer: usize| counters.iter().any(|tap| tap.layer == layer);
        if !has_same_gpus || !counters.iter().all(fits) || !(0..blank.layers.len()).all(covers) {
            return Err(self.damaged("its counters do not match its program"));
        }
        Ok(Some(recording))
    }
}
