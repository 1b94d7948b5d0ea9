//! The step table: how the engine tells every kernel which rows a step runs.
//!
//! It is an array of `u32`: a header, then [`ROW_WORDS`] words for each row, then the sequences' page lists.
//! The constants here count words.

/// Positions in a page of the cache.
pub const PAGE_TOKENS: usize = 32;
/// The most rows whose logits one run of the output head computes.
pub const MAX_WANTED: usize = 8;
/// The most rows of a sequence that can be taken back.
pub const MAX_GUESSES: usize = MAX_WANTED - 1;

/// How many rows the step has. A kernel built for more rows leaves the others alone.
pub const ROW_COUNT: usize = 0;
/// How many rows want logits.
pub const WANTED_COUNT: usize = 1;
/// As an `f32`, the bytes of experts that the CPU has lately computed in a second, or 0 to go by the plan.
pub const CPU_PACE: usize = 2;
/// A bit for each row of a step of decoding that may yet be taken back. They are the last of their sequences' rows.
pub const TENTATIVE: usize = 3;
/// The indices of the rows that want logits.
pub const WANTED_ROWS: usize = 4;
/// Where the first row starts.
pub const ROWS: usize = WANTED_ROWS + MAX_WANTED;
pub const ROW_WORDS: usize = 4;

/// In a row: its token.
pub const TOKEN: usize = 0;
/// In a row: its position in its sequence.
pub const POSITION: usize = 1;
/// In a row: the word of the table at which its sequence's page list starts.
pub const PAGE_LIST: usize = 2;
/// In a row: the number of its sequence, which is also its slot of recurrent state.
pub const SEQUENCE: usize = 3;
