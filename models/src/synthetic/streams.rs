//! Lists what `qwen4exp` has beyond the layers of Qwen3.5: four streams, n-grams in its first layer, and indexers.

use std::io;

use super::{Dealer, Spec};
use crate::Metadata;

pub(super) const STREAMS: usize = 4;
const RANK: usize = 32;
const INDEX_HEADS: usize = 2;
const INDEX_WIDTH: usize = 64;
/// The tokens that attention sees, beside an unfinished block.
const BUDGET: usize = 40;
/// The rows of each head's table.
const GRAMS: [i64; 4] = [53, 59, 61, 67];
const GRAM_WIDTH: usize = 32;
const TAPS: usize = 4;

impl Spec {
    pub(super) fn has_streams(&self) -> bool {
        self.architecture == "qwen4exp"
    }

    pub(super) fn describe_streams(&self, metadata: &mut Metadata) {
        let counts = [
            ("hyper_connection.count", STREAMS),
            ("attention.indexer.head_count", INDEX_HEADS),
            ("attention.indexer.top_k", BUDGET),
            ("attention.compress_ratios", 4),
            ("ple.ngram_size", 3),
            ("ple.heads_per_ngram", GRAMS.len() / 2),
            ("ple.eos_token_id", 7),
        ];
        counts.into_iter().for_each(|(key, count)| _ = metadata.insert(format!("qwen4exp.{key}"), count as i64));
        let firsts = (0..GRAMS.len()).map(|head| GRAMS[..head].iter().sum()).collect();
        let multipliers = vec![0x3_9f1c_55aa_0731, 0x1_0e37_79b9_7f4b, 0x7_4a7c_15f3_9cc1];
        for (key, list) in [
            ("layers", vec![0]),
            ("layer_multipliers", multipliers),
            ("head_offsets", firsts),
            ("head_vocab_sizes", GRAMS.into()),
        ] {
            metadata.insert(format!("qwen4exp.ple.{key}"), list);
        }
    }

    /// The norm with the first name, or with streams the blend with the second in its place.
    pub(super) fn deal_norm(
        &self,
        prefix: &str,
        [norm, blend]: [&str; 2],
        injects: bool,
        out: &mut Dealer,
    ) -> io::Result<()> {
        let all = STREAMS * self.width;
        if !self.has_streams() {
            out.vector(format!("{prefix}{norm}.weight"), self.width, 1.0);
            return Ok(());
        }
        out.vector(format!("{prefix}{blend}_norm.weight"), all, 2.0);
        out.matrix(format!("{prefix}{blend}_down"), RANK, all, 2.0)?;
        out.matrix(format!("{prefix}{blend}_up"), all, RANK, 1.0)?;
        if injects { out.matrix(format!("{prefix}{blend}_inject"), STREAMS, all, 1.0) } else { Ok(()) }
    }

    pub(super) fn deal_indexer(&self, prefix: &str, out: &mut Dealer) -> io::Result<()> {
        [("q", INDEX_HEADS), ("k", 1)].into_iter().try_for_each(|(side, heads)| {
            out.vector(format!("{prefix}indexer.{side}_norm.weight"), INDEX_WIDTH, 1.0);
            out.matrix(format!("{prefix}indexer.{side}_proj"), heads * INDEX_WIDTH, self.width, 1.0)
        })
    }

    pub(super) fn deal_grams(&self, out: &mut Dealer) -> io::Result<()> {
        let (all, grams) = (STREAMS * self.width, GRAMS.len() * GRAM_WIDTH);
        out.matrix(
            "per_layer_token_embd".into(),
            GRAMS.iter().sum::<i64>() as usize,
            GRAM_WIDTH,
            (GRAM_WIDTH as f32).sqrt(),
        )?;
        ["key", "query", "conv"]
            .into_iter()
            .for_each(|part| out.vector(format!("blk.0.ple_norm_{part}.weight"), all, 1.0));
        out.floats("blk.0.ple_conv1d.weight".into(), &[TAPS, all], -0.6..0.6);
        out.matrix("blk.0.ple_key".into(), all, grams, 1.0)?;
        out.matrix("blk.0.ple_value".into(), self.width, grams, 1.0)
    }
}
