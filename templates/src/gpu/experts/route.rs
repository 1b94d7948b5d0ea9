//! Chooses each row's experts.

use kernels_ir::{Builder, Float, Int, Kernel};

use super::rank::tally;
use super::{Gpu, pair_list};
use crate::ops::{Route, Scoring};
use crate::reduce::{across, sum, workgroup_sum};
use crate::step::StepTable;

/// Stands in for a score that is infinite or NaN, so that the ranks stay distinct.
const LOWEST: f32 = -1e30;

/// A workgroup takes a row, with a thread for each expert.
pub(super) fn route(gpu: &Gpu, op: &Route) -> Kernel {
    let threads = op.experts.next_multiple_of(gpu.subgroup);
    let k = gpu.kernel(
        format!("route_{}of{}_r{}", op.used, op.experts, op.rows.capacity),
        [op.rows.capacity, 1, 1],
        threads,
    );
    let (row, exists, best) = (k.workgroup(0), k.thread().below(op.experts), k.shared(4 * op.used));
    k.when(row.below(StepTable::new(&k).count(op.rows)), || {
        let scores = k.buffer("scores", op.rows.capacity * op.scores_width * 4).at(row * op.scores_width);
        let sound = |number| Float::abs(number).below(-LOWEST).select(number + 0.0, LOWEST);
        let candidate = k.thread().min(op.experts - 1);
        let own = sound(op.score(&k, scores, candidate));
        let merit = if op.scoring == Scoring::Softmax { own } else { sound(op.merit(&k, candidate, own)) };
        // These integers are in the order of the merits, and all are above 1.
        let key = merit.to_bits() ^ merit.below(0.0).select_int(0xffff_ffff, 0x8000_0000);
        let (expert, score, rank) = finalist(&k, op.used, exists.select_int(key, 1), own);
        let is_chosen = rank.below(op.used);
        k.when(is_chosen, || best.at(rank).set_float(score));
        k.barrier();
        let weight = |score| op.weight(&k, score, best.float());
        let total = match op.sums_all() {
            Some(false) => sum((0..op.used).map(|choice| weight(best.at(choice).float()))),
            Some(true) => workgroup_sum(&k, exists.select(weight(own), 0.0)),
            None => k.float(1.0),
        };
        let choice = pair_list(&k, "choices", op.rows, op.used) + (row * op.used + rank) * 8;
        k.when(is_chosen, || choice.set_ints([expert, op.scaled(&k, expert, weight(score) / total).to_bits()]));
    });
    k.finish()
}

/// Gives an expert, its score and its rank. Each rank below `used` goes to one thread, and the lower expert wins a tie.
///
/// Each subgroup ranks its own experts and lists the best few. Its threads then share out the ranking of those among the
/// other lists. For 8 of 256 experts, a thread makes 48 comparisons.
fn finalist<'k>(k: &'k Builder, used: usize, key: Int<'k>, score: Float<'k>) -> (Int<'k>, Float<'k>, Int<'k>) {
    let (size, threads) = (k.shape().subgroup as usize, k.shape().threads as usize);
    let (list, lane, lists) = (k.thread() / size, k.thread() % size, threads / size);
    let keys = k.shared(4 * threads);
    keys.at(k.thread()).set_ints([key]);
    k.barrier();
    let place = tally(k, keys.at(list * size), size, |other, theirs| {
        k.int(other).below(lane).select_int(key - 1, key).below(theirs)
    });
    if lists == 1 {
        return (k.thread(), score, place);
    }

    let kept = used.next_power_of_two().clamp(4, size);
    let (keys, entries) = (k.shared(4 * lists * kept), k.shared(8 * lists * kept));
    k.when(place.below(kept), || {
        keys.at(list * kept + place).set_ints([key]);
        (entries + (list * kept + place) * 8).set_ints([k.thread(), score.to_bits()]);
    });
    k.barrier();
    let (parts, place, part) = (size / kept, lane % kept, lane / kept);
    let (key, [expert, score]) = (keys.at(list * kept + place).int(), (entries + (list * kept + place) * 8).ints());
    let ahead = (0..lists).step_by(parts).fold(k.int(0), |ahead, first| {
        let other = part + first;
        let to_beat = other.below(list).select_int(key - 1, key);
        let beaten_by = tally(k, keys.at(other.min(lists - 1) * kept), kept, |_, theirs| to_beat.below(theirs));
        ahead + other.below(lists).select_int(other.equals(list).select_int(place, beaten_by), 0)
    });
    let rank = across(ahead.to_float(), kept, size, |a, b| a + b).round();
    (expert, score.bits_to_float(), part.equals(0).select_int(rank, used))
}
