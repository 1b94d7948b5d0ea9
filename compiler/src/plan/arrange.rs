//! Lists the ways to use a target's cards, and ranks them by their price.

use artifact::Capacity;
use kernels_ir::table::PAGE_TOKENS;
use models::graph::Store;

use super::{Keeping, Placer, Plan, Split, Units};
use crate::stages::Staged;
use crate::{Card, Options, PREFILL_ROWS, Profile, Target};

/// Tokens of prompt that are read for each token of a reply, when arrangements are compared.
const PROMPT_TOKENS: f64 = 4.0;
/// About what scratch, staging and the driver take on a card. It serves to rank plans; fitting one finds the truth.
const TYPICAL_OVERHEAD_BYTES: u64 = 160 << 20;

/// An arrangement of the cards, with its price.
pub(crate) struct Candidate<'a> {
    pub placer: Placer<'a>,
    /// With a guess at what scratch takes, if it fits so.
    plan: Option<Plan>,
    /// Infinite if it does not.
    pub decode_seconds: f64,
    /// For one token of a reply and its share of the prompts.
    seconds: f64,
}

impl Candidate<'_> {
    pub fn is_cramped(&self) -> bool {
        self.plan.as_ref().is_none_or(|plan| plan.tiers.is_cramped)
    }
}

/// About what a fitted plan would be with another cache, if that fits. It is placed with the same room for scratch, and not lowered.
pub(crate) fn sketch(
    (staged, target, options): (&Staged<'_>, &Target, &Options),
    plan: &Plan,
    keeping: Keeping,
) -> Option<Plan> {
    let Candidate { placer, plan: guessed, .. } = ranked(staged, None, target, options, keeping).swap_remove(0);
    let overheads = vec![plan.overheads.iter().copied().max().unwrap_or(0); placer.cards.len()];
    guessed.and(Placer { chunk: plan.chunk, ..placer }.place(&overheads))
}

/// Each arrangement of the cards that is worth pricing, fastest first.
pub(crate) fn ranked<'a>(
    staged: &Staged<'_>,
    profile: Option<&'a Profile>,
    target: &Target,
    options: &'a Options,
    keeping @ Keeping { context, parallel, .. }: Keeping,
) -> Vec<Candidate<'a>> {
    let has_slots =
        staged.graph.stores.iter().any(|&store| store == Store::Slot || keeping.ring_pages(store).is_some());
    let capacity = Capacity { pages: context.div_ceil(PAGE_TOKENS), slots: if has_slots { parallel } else { 0 } };
    let (units, width) = (Units::of_all(staged, keeping, options.max_kl.is_some()), staged.graph.width);
    let tables = staged.lookups.iter().map(|&(table, _)| staged.graph.tensor(table));
    let placers = arrangements(target, options).into_iter().map(|(chosen, split)| {
        let cards = chosen.iter().map(|&index| target.cards[index].clone()).collect();
        Placer {
            units: units.clone(),
            has_mutual_images: staged.graph.has_mutual_images(),
            width,
            table_bytes: tables.clone().map(|table| table.layout.matrix_bytes(table.rows, table.cols) as f64).sum(),
            gram_rows: staged.grams.iter().map(|(grams, _)| grams.hashing.heads.len()).sum(),
            keeping,
            chunk: PREFILL_ROWS,
            profile,
            options,
            chosen,
            cards,
            host: target.host,
            split,
            capacity,
        }
    });
    let price = |placer: Placer<'a>| {
        let overheads: Vec<u64> =
            placer.cards.iter().map(|card| TYPICAL_OVERHEAD_BYTES.min(card.budget_bytes / 8)).collect();
        let has_shared_room = |plan: &Plan| {
            let mut sharing = plan.cards.iter().zip(&overheads).filter(|(card, _)| card.shares_memory);
            sharing.all(|(card, o)| plan.host_weights_and_cache() as u64 + o <= card.budget_bytes)
        };
        let Some(plan) = placer.place(&overheads).filter(has_shared_room) else {
            return Candidate { placer, plan: None, decode_seconds: f64::INFINITY, seconds: f64::INFINITY };
        };
        let decode_seconds = plan.decode_seconds();
        Candidate {
            placer,
            decode_seconds,
            seconds: decode_seconds + PROMPT_TOKENS / plan.prefill_tps(PREFILL_ROWS),
            plan: Some(plan),
        }
    };
    let mut ranked: Vec<_> = placers.map(price).collect();
    ranked.sort_by(|a, b| a.seconds.total_cmp(&b.seconds));
    ranked
}

/// Which cards to use, and how. Unless a split is asked for, the slowest or the smallest may be left out.
fn arrangements(target: &Target, options: &Options) -> Vec<(Vec<usize>, Split)> {
    let all: Vec<usize> = (0..target.cards.len()).collect();
    if all.len() < 2 || options.split.is_some() {
        let split = options.split.filter(|_| all.len() > 1).unwrap_or(Split::Layers);
        return vec![(all, split)];
    }
    let merits: [fn(&Card) -> f64; 2] = [|card| card.memory_gbps, |card| card.budget_bytes as f64];
    let mut arrangements = vec![];
    for (count, merit) in (1..=all.len()).flat_map(|count| merits.map(|merit| (count, merit))) {
        let mut best = all.clone();
        best.sort_by(|&a, &b| merit(&target.cards[b]).total_cmp(&merit(&target.cards[a])));
        best.truncate(count);
        best.sort_unstable();
        for split in [Split::Layers, Split::Neurons].into_iter().take(count) {
            if !arrangements.contains(&(best.clone(), split)) {
                arrangements.push((best.clone(), split));
            }
        }
    }
    arrangements
}
