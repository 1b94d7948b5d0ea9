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
/// How many rows want logits. In an encoder, how many there are once they are merged.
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

/// In a program with an encoder, each row also has a *spot* of so many words. The word before its sequence's page list, plus
/// this many times its position, is where that starts. The sum may wrap.
pub const SPOT_WORDS: usize = 4;
/// In a spot: how many positions of its text lie before it, and in the high half how many of its text or image lie after.
pub const SIGHT: usize = 0;
/// In a spot: the position that it turns by.
pub const TURN: usize = 1;
/// In a spot: its row in its image, and in the high half its column.
pub const CELL: usize = 2;
/// In a spot: its image's rows, and in the high half its columns. For a text it is the row's segment.
pub const SHAPE: usize = 3;

/// The most that spots add to a table of so many rows.
pub const fn spot_bytes(rows: usize) -> usize {
    4 * (rows * SPOT_WORDS + MAX_WANTED)
}

/// The most that a table takes without those. Sequences may share pages, so each may list all of them.
pub const fn plain_bytes(rows: usize, pages: usize) -> usize {
    4 * (ROWS + rows * ROW_WORDS + MAX_WANTED * pages)
}
