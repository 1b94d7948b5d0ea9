//! How the engine tells a drafter to pick a guess, and what it gets back. The constants count 32-bit words.

/// A guess is picked among this many tokens: for each remainder of their ids, the likeliest.
pub const CANDIDATES: usize = 256;
/// The most sequences that get more than one guess in a round.
pub const MOST_CHAINS: usize = 2;

/// A row's order is floats: one over the temperature, top-k, top-p, min-p, and then a draw from 0 up to 1.
pub const ORDER_WORDS: usize = 8;

/// In a pick: the token.
pub const TOKEN: usize = 0;
/// In a pick: that token's probability before top-k, top-p and min-p.
pub const CHANCE: usize = 1;
/// In a pick: where the candidates start, each a token and the weight that the draw gave it.
pub const AMONG: usize = 4;
pub const PICK_WORDS: usize = AMONG + 2 * CANDIDATES;
