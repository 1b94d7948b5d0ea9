//! Groups a prefill's pairs by expert, and shares the cold experts that it needs between the link and the CPU.

use kernels_ir::{Bool, Builder, Int, Kernel, Pointer};

use super::dispatch::EXPERT_MASK;
use super::rank::Keys;
use super::{CacheState, Gpu, NONE, Share, pair_list};
use crate::ops::Rows;
use crate::reduce::Running;
use crate::step::StepTable;

const THREADS: usize = 256;

/// Reads `choices` and, unless the whole share is resident, `cache`. It changes no slot and no heat, so a long prompt
/// leaves the cache as decoding had it. While its slots are lent, the share is said to have none.
///
/// `members` gets a list of pairs for each expert of the share. A *task* is two words: an expert, and the length of
/// its list. `tasks` gets one for each slot, and then, for each piece, one for each place in a staging buffer.
/// `fetches` gets each piece's list for a gather, and `reads` counts the experts in those.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Group {
    pub rows: Rows,
    pub used: usize,
    pub share: Share,
    /// The experts that a staging buffer holds.
    pub piece: usize,
    /// With this, the CPU takes the cold experts that have the fewest rows, as many as it finishes no later than the link.
    /// `left` gets their choices, numbered within the share, and `jobs` the others. `split` gets two words: how many
    /// experts are fetched, and how many are left.
    pub cpu: Option<CpuCosts>,
}

/// Writes to `fetches` the list for a gather that fills a share's slots again, as its `cache` has them.
#[derive(Clone, Copy, Debug)]
pub struct Refill(pub Share);

/// How long the CPU takes, where the link takes 1 for an expert.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct CpuCosts {
    /// For each expert that it takes.
    pub expert: f32,
    /// For each of such an expert's rows.
    pub pair: f32,
    /// For each row of the step, whatever it takes.
    pub row: f32,
    /// Where decoding has seen the CPU compute fewer bytes than this in a second, those three grow in proportion.
    pub least_pace: f32,
}

impl Group {
    pub fn pieces(&self) -> usize {
        (self.share.count - self.share.slots).div_ceil(self.piece)
    }

    /// Where a piece's tasks start in `tasks`, in bytes.
    pub fn tasks_offset(&self, piece: usize) -> usize {
        (8 * self.share.slots).next_multiple_of(16) + piece * (8 * self.piece).next_multiple_of(16)
    }

    /// The size of each list in `fetches`.
    pub fn list_bytes(&self) -> usize {
        (8 + 8 * self.piece).next_multiple_of(16)
    }

    fn name(&self, stage: &str) -> String {
        format!("group_{stage}_{}of{}_r{}", self.share.slots, self.share.count, self.rows.capacity)
    }

    /// A word for each expert of the share.
    fn words<'k>(&self, k: &'k Builder, name: &str) -> Pointer<'k> {
        k.buffer(name, 4 * self.share.count)
    }
}

/// The link can start before the last of them.
pub(super) fn kernels(gpu: &Gpu, op: &Group) -> Vec<Kernel> {
    [members(gpu, op), tasks(gpu, op)].into_iter().chain(op.cpu.map(|_| divide_choices(gpu, op))).collect()
}

/// A workgroup takes an expert. Each of its threads counts its own among some of the pairs, and then lists them.
fn members(gpu: &Gpu, op: &Group) -> Kernel {
    let (Share { first, count: experts, .. }, capacity) = (op.share, op.rows.capacity);
    let k = gpu.kernel(format!("group_members_{experts}_r{capacity}"), [experts, 1, 1], THREADS);
    let (expert, pairs) = (k.workgroup(0), StepTable::new(&k).count(op.rows) * op.used);
    let (members, cursor) = (k.buffer("members", experts * capacity * 4).at(expert * capacity), k.variable(0.0));
    let at_once = (capacity * op.used).min(8 * THREADS).next_multiple_of(THREADS);
    let sweep = |lists: bool| {
        k.repeat(0, pairs, at_once, |start| {
            let look = |next: usize| {
                let pair = start + k.thread() + next;
                let chosen = (pair_list(&k, "choices", op.rows, op.used) + pair.min(pairs - 1) * 8).int();
                (pair, chosen.equals(expert + first).and(pair.below(pairs)))
            };
            for (pair, is_own) in Vec::from_iter((0..at_once).step_by(THREADS).map(look)) {
                k.when(is_own.and(k.int(usize::from(lists)).equals(1)), || {
                    members.at(cursor.get().round()).set_ints([pair])
                });
                cursor.set(cursor.get() + is_own.select(1.0, 0.0));
            }
        });
    };
    sweep(false);
    let found = Running::sum(&k, cursor.get().round());
    cursor.set(found.before.to_float());
    sweep(true);
    k.when(k.thread().equals(0), || op.words(&k, "work_counts").at(expert).set_ints([found.total]));
    k.finish()
}

/// Adds so many experts to the probe `reads`, which has the form of a cache's header.
fn count_reads<'k>(k: &'k Builder, fetched: Int<'k>) {
    let count = k.buffer("reads", 4 * CacheState::HEADER_WORDS).at(1);
    k.when(k.thread().equals(0), || count.set_ints([count.int() + fetched]));
}

/// One workgroup, with a thread for each expert.
pub(super) fn refill(gpu: &Gpu, &Refill(Share { count: experts, slots, .. }): &Refill) -> Kernel {
    let k = gpu.kernel(format!("refill_{slots}of{experts}"), [1; 3], experts.next_multiple_of(gpu.subgroup));
    let (expert, list) = (k.thread(), k.buffer("fetches", 8 + 8 * slots));
    let slot = slot_of(&k, experts);
    k.when(expert.below(experts).and(slot.below(slots)), || (list + slot * 8 + 8).set_ints([expert, slot]));
    k.when(expert.equals(0), || list.set_ints([k.int(slots), k.int(0)]));
    count_reads(&k, k.int(slots));
    k.finish()
}

/// That of this thread's expert, by `cache`.
fn slot_of(k: &Builder, experts: usize) -> Int<'_> {
    let cache = k.buffer("cache", 4 * CacheState::HEADER_WORDS + 8 * experts);
    cache.at(k.thread().min(experts - 1) * 2 + CacheState::HEADER_WORDS).int()
}

/// One workgroup, with a thread for each expert.
fn tasks(gpu: &Gpu, op: &Group) -> Kernel {
    let Share { count: experts, slots, .. } = op.share;
    let threads = experts.next_multiple_of(gpu.subgroup);
    let k = gpu.kernel(op.name("tasks"), [1; 3], threads);
    let (expert, exists) = (k.thread(), k.thread().below(experts));
    let count = op.words(&k, "work_counts").at(expert.min(experts - 1)).int();
    let tasks = k.buffer("tasks", op.tasks_offset(op.pieces()));
    if slots == experts {
        k.when(exists, || (tasks + expert * 8).set_ints([expert, count]));
        return k.finish();
    }
    let slot = slot_of(&k, experts);
    k.when(exists.and(slot.below(slots)), || (tasks + slot * 8).set_ints([expert, count]));

    let mut is_fetched = exists.and(slot.min(slots).equals(slots)).and(k.int(0).below(count));
    let mut fetches = Running::sum(&k, is_fetched.select_int(1, 0));
    if let Some(costs) = op.cpu {
        let needed = fetches;
        let is_left = is_for_cpu(&k, op.rows, costs, (is_fetched, count), needed).select_int(1, 0);
        is_fetched = is_fetched.and(is_left.equals(0));
        fetches = Running::sum(&k, is_fetched.select_int(1, 0));
        k.when(exists, || op.words(&k, "work_is_left").at(expert).set_ints([is_left]));
        k.when(expert.equals(0), || k.buffer("split", 8).set_ints([fetches.total, needed.total - fetches.total]));
    }
    let Running { before: rank, total } = fetches;
    count_reads(&k, total);
    let task = |place| {
        tasks + op.tasks_offset(0) + place / op.piece * (op.tasks_offset(1) - op.tasks_offset(0)) + place % op.piece * 8
    };
    let list = |piece| k.buffer("fetches", op.pieces() * op.list_bytes()) + piece * op.list_bytes();
    k.when(is_fetched, || {
        task(rank).set_ints([expert, count]);
        (list(rank / op.piece) + rank % op.piece * 8 + 8).set_ints([expert, rank % op.piece]);
    });
    k.repeat(total + k.thread(), op.pieces() * op.piece, threads, |place| task(place).set_ints([k.int(0); 2]));
    k.repeat(k.thread(), op.pieces(), threads, |piece| {
        let start = (piece * op.piece).min(total);
        list(piece).set_ints([(total - start).min(op.piece), k.int(0)]);
    });
    k.finish()
}

/// Whether the CPU finishes this thread's expert, and all with fewer rows, by the time that the link has carried the rest.
fn is_for_cpu<'k>(
    k: &'k Builder,
    rows: Rows,
    costs: CpuCosts,
    (is_needed, count): (Bool<'k>, Int<'k>),
    needed: Running<'k>,
) -> Bool<'k> {
    let key = count * (EXPERT_MASK + 1) + k.thread();
    let keys = Keys::share(k, (is_needed, key), needed);
    k.barrier();
    // Each expert that it takes closes the gap from both ends.
    let pace = StepTable::new(k).cpu_pace();
    let slowdown = k.float(0.0).below(pace).select((k.float(costs.least_pace) / pace).max(1.0), 1.0);
    let closes =
        |key: Int<'k>| (key / (EXPERT_MASK + 1)).to_float().mul_add(costs.pair, costs.expert).mul_add(slowdown, 1.0);
    let closed =
        StepTable::new(k).count(rows).to_float().mul_add(slowdown * costs.row, keys.sum_below(is_needed, closes));
    is_needed.and((closed + closes(key)).below(needed.total.to_float()))
}

/// A thread takes a pair.
fn divide_choices(gpu: &Gpu, op: &Group) -> Kernel {
    let Share { first, count: experts, .. } = op.share;
    let k = gpu.kernel(op.name("divide"), [(op.rows.capacity * op.used).div_ceil(THREADS), 1, 1], THREADS);
    let pair = k.workgroup(0) * THREADS + k.thread();
    k.when(pair.below(StepTable::new(&k).count(op.rows) * op.used), || {
        let entry = |name: &str| pair_list(&k, name, op.rows, op.used) + pair * 8;
        let [chosen, weight] = entry("choices").ints();
        let local = chosen - first;
        let is_left = local.below(experts).and(op.words(&k, "work_is_left").at(local.min(experts - 1)).int().equals(1));
        entry("jobs").set_ints([is_left.select_int(NONE, chosen), weight]);
        entry("left").set_ints([is_left.select_int(local, NONE), weight]);
    });
    k.finish()
}
