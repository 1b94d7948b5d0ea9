//! What a program is for, as the compiler and the runtime both know it.
//!
//! Artifacts store these types as JSON and with bincode, so only a variant may be added, and only at the end.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Task {
    /// From tokens to the logits of those that follow.
    #[default]
    Generate,
    /// From a text to a vector, which is not yet of length 1.
    Embed(Pooling),
    /// From a query and a document to a score between 0 and 1.
    Rank {
        pooling: Pooling,
        /// The model's input, with `{query}` and `{document}` in it. Without this, it is the two as a pair of segments.
        template: Option<String>,
    },
    /// From an image to rows that stand in for its tokens.
    See(Optics),
}

/// Which of a text's rows make its result.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Pooling {
    First,
    Mean,
    Last,
}

/// How a model takes an image.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Optics {
    /// The pixels along a patch's side. A patch is one row of the encoder.
    pub patch: usize,
    /// The patches along a token's side.
    pub merge: usize,
    pub sizing: Sizing,
    /// The most for one image.
    pub tokens: usize,
    /// For red, green and blue from 0 to 1. The encoder reads `(x - mean) / deviation`.
    pub mean: [f32; 3],
    pub deviation: [f32; 3],
    /// The special token that stands in a prompt once for each of an image's tokens.
    pub placeholder: String,
    /// The text before and after those, with its special tokens.
    pub around: [String; 2],
    /// Whether an image's tokens see those of it that follow, so that one step must take them all.
    pub is_mutual: bool,
    /// Whether they turn by their rows and columns, and what follows goes on from the longer side.
    pub has_axes: bool,
}

/// To what size an image is brought. Both sides are always whole tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Sizing {
    /// The nearest, unless that has fewer tokens than these or more than the most. It is bicubic.
    Nearest { least_tokens: usize },
    /// The largest of its shape that has no more than the most tokens. It is bicubic.
    Filling,
    /// A square of the most tokens. It is bilinear.
    Square,
}

impl Task {
    pub fn is_generating(&self) -> bool {
        *self == Self::Generate
    }

    pub fn optics(&self) -> Option<&Optics> {
        if let Self::See(optics) = self { Some(optics) } else { None }
    }

    pub fn pooling(&self) -> Option<Pooling> {
        if let Self::Embed(pooling) | Self::Rank { pooling, .. } = *self { Some(pooling) } else { None }
    }
}

impl Optics {
    /// The most patches in an image.
    pub const MOST_PATCHES: usize = 1 << 15;

    /// The pixels along a token's side.
    pub fn side(&self) -> usize {
        self.patch * self.merge
    }

    /// The patches in a token.
    pub fn group(&self) -> usize {
        self.merge * self.merge
    }

    /// The numbers in a patch: its red rows, then its green and its blue.
    pub fn patch_width(&self) -> usize {
        3 * self.patch * self.patch
    }

    pub fn is_valid(&self) -> bool {
        let is_sized = match self.sizing {
            Sizing::Nearest { least_tokens } => (1..=self.tokens).contains(&least_tokens),
            Sizing::Filling => true,
            Sizing::Square => self.tokens.isqrt().pow(2) == self.tokens,
        };
        (1..=128).contains(&self.patch)
            && (1..=8).contains(&self.merge)
            && (1..=Self::MOST_PATCHES / self.group()).contains(&self.tokens)
            && is_sized
            && self.mean.iter().all(|mean| mean.is_finite())
            && self.deviation.iter().all(|deviation| deviation.is_normal())
            && !self.placeholder.is_empty()
    }
}
