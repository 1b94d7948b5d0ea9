//! Keeps apart the caches of requests that must not learn of each other's prompts.
//!
//! Pages and checkpoints are found by their tokens, from the first on. So a sequence whose first token goes under an
//! alias matches only those that have the same alias.

use std::collections::HashMap;

/// Above every token, and every word of an image.
const FIRST_ALIAS: u32 = 1 << 31;
/// Forgetting an alias only loses what was cached under it.
const MOST_REMEMBERED: usize = 1 << 16;

/// Whose cached tokens a request may use, and who may use its own.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Reuse {
    /// Every request that says so too.
    #[default]
    Freely,
    /// Those that have this secret.
    Among([u8; 32]),
    Never,
}

impl Reuse {
    /// What those who share with each other have in common, if there are any.
    pub(super) fn circle(self) -> Option<[u8; 32]> {
        match self {
            Reuse::Freely => Some([0; 32]),
            Reuse::Among(secret) => Some(blake3::hash(&secret).into()),
            Reuse::Never => None,
        }
    }
}

pub(super) fn is_alias(token: u32) -> bool {
    token >= FIRST_ALIAS
}

#[derive(Default)]
pub(super) struct Aliases {
    known: HashMap<([u8; 32], u32), u32>,
    given: u32,
}

impl Aliases {
    /// What the cache is to know a prompt's first token by.
    pub fn of(&mut self, first: u32, reuse: Reuse) -> u32 {
        let mut next = || {
            self.given = self.given.wrapping_add(1);
            self.given | FIRST_ALIAS
        };
        if self.known.len() >= MOST_REMEMBERED {
            self.known.clear();
        }
        match reuse {
            Reuse::Freely => first,
            Reuse::Among(secret) => *self.known.entry((secret, first)).or_insert_with(next),
            Reuse::Never => next(),
        }
    }
}
