//! The part of a program that guesses tokens. It runs after a step of the model, on the same buffers.
//!
//! It is stored with bincode, behind the rest of its [`crate::Program`]. Any change to it raises [`crate::CODE_VERSION`].

use serde::{Deserialize, Serialize};

use super::{Schedule, Slice, Step};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Drafting {
    /// Whether its rows are those of the step before, whose states it reads, each with the token that follows.
    pub reads_state: bool,
    /// Whether it keeps keys or state of its own. If not, all its guesses are made from one position.
    pub stores: bool,
    /// Whether only the host runs it.
    pub is_on_host: bool,
    /// It has logits for so many of the first tokens.
    pub vocabulary: usize,
    /// One for each schedule of decoding.
    pub rounds: Vec<Round>,
    /// Only stores its rows, a short chunk's in each wave.
    pub prefill: Schedule,
    /// For each guess, the host's rows of orders and of picks; see [`kernels_ir::picks`].
    pub guesses: Vec<Exchange>,
    /// The padded rows of logits of the last guess that was made.
    pub logits: Slice,
}

/// Its lists of steps run in this order, and may end after any but the second.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Round {
    pub rows: usize,
    /// Takes the rows as far as the last store.
    pub storing: Vec<Step>,
    /// Takes them through the other layers.
    pub body: Vec<Step>,
    /// The first guesses for the rows that want logits. Each other has a row for each of those, and the table of the wave
    /// with its number.
    pub guesses: Vec<Vec<Step>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Exchange {
    pub orders: Slice,
    pub picks: Slice,
}

impl Round {
    pub fn steps(&self) -> impl Iterator<Item = &Step> {
        self.storing.iter().chain(&self.body).chain(self.guesses.iter().flatten())
    }

    /// The most rows in a guess after the first.
    pub fn chains(rows: usize) -> usize {
        rows.min(kernels_ir::picks::MOST_CHAINS)
    }
}
