//! How the last few tokens choose rows of a table of n-grams.

use serde::{Deserialize, Serialize};

const MOST_TOKENS: usize = 8;
const MOST_HEADS: usize = 256;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Hashing {
    /// One for the token itself, and one for each before it.
    pub multipliers: Vec<u64>,
    /// The first row and the number of rows of each. Those for two tokens come first, then as many for three, and so on.
    pub heads: Vec<[u32; 2]>,
    /// A gram does not reach back past this token, which also stands for all that is before it or before the text.
    pub boundary: u32,
}

impl Hashing {
    /// Whether it is well-formed, and stays within so many rows.
    pub fn fits(&self, rows: usize) -> bool {
        (2..=MOST_TOKENS).contains(&self.multipliers.len())
            && (1..=MOST_HEADS).contains(&self.heads.len())
            && self.heads.len().is_multiple_of(self.multipliers.len() - 1)
            && self.heads.iter().all(|&[first, count]| count > 0 && first as usize + count as usize <= rows)
    }

    /// Each head's row, for a token and those before it, the nearest first.
    pub fn rows(&self, token: u32, earlier: impl Iterator<Item = u32>) -> impl Iterator<Item = usize> {
        let earlier = earlier.take_while(|&token| token != self.boundary).chain(std::iter::repeat(self.boundary));
        let own = u64::from(token).wrapping_mul(self.multipliers[0]);
        let hashes = self.multipliers[1..].iter().zip(earlier).scan(own, |hash, (multiplier, token)| {
            *hash ^= u64::from(token).wrapping_mul(*multiplier);
            Some(*hash)
        });
        let heads = self.heads.chunks(self.heads.len() / (self.multipliers.len() - 1));
        hashes.zip(heads).flat_map(|(hash, heads)| {
            heads.iter().map(move |&[first, count]| first as usize + (hash % u64::from(count)) as usize)
        })
    }
}
