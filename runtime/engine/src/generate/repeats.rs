//! Guesses a sequence's next tokens from what followed its last few where they stood before.
//!
//! Every token that comes shows whether the guess for it was right, checked or not. So the odds of a guess are learned
//! for nothing, for this text at this temperature.

use std::collections::HashMap;

use text::Guess;

/// How many of a pair's latest occurrences are compared with the end of the text.
const MOST_CANDIDATES: usize = 32;
/// A longer match makes a guess no likelier.
const LONG_MATCH: usize = 33;
/// The odds that a match goes on before any was seen to, for lengths up to 2, 4, 8, 16, 32 and beyond.
const FIRST_ODDS: [f32; 6] = [0.25, 0.4, 0.55, 0.7, 0.8, 0.9];
/// The first odds count as this many outcomes.
const FIRST_WEIGHT: f32 = 4.0;
/// About this many outcomes are remembered, since a reply may turn from copying to writing.
const MOST_WEIGHT: f32 = 24.0;

/// The `length` tokens before `next` are also the text's last.
#[derive(Clone, Copy)]
struct Match {
    next: usize,
    length: usize,
}

pub(super) struct Repeats {
    /// For each pair of tokens, the position that follows its latest occurrence.
    latest: HashMap<[u32; 2], u32>,
    /// For each position, the one before it that follows the same pair, or 0.
    earlier: Vec<u32>,
    source: Option<Match>,
    /// The odds and their weight, for each class of length.
    records: [(f32, f32); FIRST_ODDS.len()],
}

fn class(length: usize) -> usize {
    (length.min(LONG_MATCH) - 1).ilog2() as usize
}

impl Repeats {
    pub fn new() -> Self {
        let records = FIRST_ODDS.map(|odds| (odds, FIRST_WEIGHT));
        Repeats { latest: HashMap::new(), earlier: vec![0; 2], source: None, records }
    }

    /// Takes the text after each new token. The first call takes the prompt too.
    pub fn follow(&mut self, tokens: &[u32]) {
        if let Some(Match { next, length }) = self.source {
            let (is_hit, (odds, weight)) = (tokens[next] == tokens[tokens.len() - 1], &mut self.records[class(length)]);
            *weight = (*weight + 1.0).min(MOST_WEIGHT);
            *odds += (f32::from(is_hit) - *odds) / *weight;
            self.source = is_hit.then_some(Match { next: next + 1, length: length + 1 });
        }
        for next in self.earlier.len()..=tokens.len() {
            self.earlier.push(self.latest.insert([tokens[next - 2], tokens[next - 1]], next as u32).unwrap_or(0));
        }
        let before = |&next: &usize| Some(self.earlier[next] as usize).filter(|&next| next > 0);
        for next in std::iter::successors(Some(tokens.len()), before).skip(1).take(MOST_CANDIDATES) {
            let pairs = tokens[..next].iter().rev().zip(tokens.iter().rev());
            let length = pairs.take(LONG_MATCH).take_while(|(a, b)| a == b).count();
            if self.source.is_none_or(|source| length > source.length) {
                self.source = Some(Match { next, length });
            }
        }
    }

    /// Up to `most` tokens that may follow those last given to [`Self::follow`]. A guess's chance is that it and all before it are right.
    pub fn draft(&self, tokens: &[u32], most: usize) -> Vec<Guess> {
        let Some(Match { next, length }) = self.source else { return Vec::new() };
        let mut odds = 1.0;
        // A copy that reaches the end of the text goes on to copy itself.
        let guesses = tokens[next..].iter().cycle().zip(length..).take(most).map(|(&token, length)| {
            odds *= self.records[class(length)].0;
            Guess { token, chance: odds, among: Vec::new() }
        });
        guesses.collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn after(prompt: &str, reply: &str) -> (String, f32) {
        let (mut repeats, tokens) = (Repeats::new(), Vec::from_iter([prompt, reply].concat().bytes().map(u32::from)));
        (prompt.len()..=tokens.len()).for_each(|end| repeats.follow(&tokens[..end]));
        let draft = repeats.draft(&tokens, 4);
        (draft.iter().map(|guess| guess.token as u8 as char).collect(), draft.first().map_or(0.0, |guess| guess.chance))
    }

    #[test]
    fn the_longest_match_is_copied_and_then_the_latest() {
        assert_eq!(after("a", "bcb").0, "");
        assert_eq!(after("xab1234 yab5678 ", "xab").0, "1234");
        assert_eq!(after("xab1234 yab5678 ", "zab").0, "5678");
        assert_eq!(after("abc", "ab").0, "cabc");
    }

    #[test]
    fn the_odds_follow_the_outcomes() {
        let (copied, misled) = (after("ab", &"ab".repeat(40)).1, after("ab0", "ab1ab2ab3ab4ab5ab6ab7ab8ab").1);
        assert!(copied > 0.97 && misled < 0.1, "{copied} and {misled}");
    }
}
