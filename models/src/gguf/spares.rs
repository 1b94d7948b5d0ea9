//! Tells which tensors of a file change no logit of text: those of a vision tower, and of blocks that draft.

use std::ops::Range;

use crate::Metadata;
use crate::family::Family;

const DRAFTING: &str = "nextn_predict_layers";

pub struct Spares {
    /// The numbers of the blocks that draft, which `block_count` includes.
    blocks: Range<i64>,
    starts: &'static [&'static str],
}

impl Spares {
    pub fn of(family: &Family, metadata: &Metadata) -> Self {
        let all = metadata.integer(&metadata.own_key("block_count")).unwrap_or(0);
        let spare = metadata.integer(&metadata.own_key(DRAFTING)).filter(|spare| (1..all).contains(spare));
        let spare = spare.filter(|_| family.features.contains(&DRAFTING)).unwrap_or(0);
        Self { blocks: all - spare..all, starts: family.spare_tensors }
    }

    /// The type of such a tensor does not matter.
    pub fn has(&self, name: &str) -> bool {
        let block = name.strip_prefix("blk.").and_then(|rest| rest.split('.').next()?.parse().ok());
        block.is_some_and(|block| self.blocks.contains(&block))
            || self.starts.iter().any(|start| name.starts_with(start))
    }

    /// Whether a tensor is of the first block that drafts.
    pub fn is_of_block(&self, name: &str) -> bool {
        !self.blocks.is_empty() && name.starts_with(&format!("blk.{}.", self.blocks.start))
    }

    /// Whether these are the tensors of a file that holds blocks that draft, and none of the model's own.
    pub fn are_all<'a>(&self, names: impl Iterator<Item = &'a str>) -> bool {
        let mut in_blocks = names.filter(|name| name.starts_with("blk.")).peekable();
        in_blocks.peek().is_some() && in_blocks.all(|name| self.has(name))
    }

    /// Makes the settings those of the model without them.
    pub fn leave_out(&self, metadata: &mut Metadata) {
        if !self.blocks.is_empty() {
            metadata.insert(metadata.own_key("block_count"), self.blocks.start);
            metadata.insert(metadata.own_key(DRAFTING), 0);
        }
    }
}
