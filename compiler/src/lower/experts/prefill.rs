//! Lowers one GPU's experts in prefill.
//!
//! The cold experts that any row wants pass through the staging buffers, but for those that the GPU leaves to the CPU.

use artifact::{Contents, EXPERT_READS, EXPERT_SPLIT, Slice};
use templates::gpu::Gpu;
use templates::gpu::experts::{CacheState, Compute, Group, Refill, Share};

use super::{Cache, Layer, gather};
use crate::PREFILL_ROWS;
use crate::lower::Pass;
use crate::lower::assembler::{Arg, Device};
use crate::lower::ffn::SLOTS;
use crate::plan::PIECE_BYTES;

impl Pass<'_, '_> {
    /// A long chunk gives nearly every expert more rows than are worth the CPU's while.
    pub(super) fn cpu_helps_prefill(&self, stage: usize) -> bool {
        self.rows.capacity <= PREFILL_ROWS && self.plan.cpu_helps_prefill(stage)
    }

    fn state_and_reads(&mut self, cache: &Cache) -> [(&'static str, Arg<'static>); 2] {
        let (&Cache { gpu, owner: (stage, layer), .. }, header) =
            (cache, CacheState::initial(&[], &[], cache.expert_bytes));
        // Another owner than the stage keeps it apart from the count of early swaps.
        let reads =
            self.asm.table(gpu, self.plan.stages.len() + stage, header).part(0, 4 * CacheState::HEADER_WORDS as u64);
        self.asm.probe(format!("{EXPERT_READS}{layer}.{gpu}"), reads);
        [("cache", Arg::Slice(cache.state)), ("reads", Arg::Slice(reads))]
    }

    /// Puts the experts back into the slots that were lent.
    pub(in crate::lower) fn refill(&mut self) {
        for cache @ Cache { gpu, share, .. } in std::mem::take(&mut self.lent) {
            let list = self.asm.scratch(Device::Gpu(gpu), "fetches", 8 + 8 * share.slots as u64);
            let args = [&self.state_and_reads(&cache)[..], &[("fetches", Arg::Slice(list))]].concat();
            self.asm.run_on_gpu(gpu, &Refill(share), Gpu::refill, &args);
            self.asm.steps.push(gather(gpu, list, cache.host, cache.slots, cache.expert_bytes, false));
        }
    }

    /// Returns the job list of the pairs that then have `results`.
    pub(super) fn prefill_experts(
        &mut self,
        layer: &Layer<'_>,
        gpu: usize,
        op: Compute,
        choices: Arg<'static>,
        resident: Slice,
        cache: Option<&Cache>,
    ) -> Arg<'static> {
        let (plan, device, expert_bytes) = (self.plan, Device::Gpu(gpu), op.bank.offsets()[2]);
        let lent = cache.filter(|cache| self.asm.is_lent(cache.slots));
        let op = if lent.is_some() { Compute { slots: 0, ..op } } else { op };
        self.lent.extend(lent);
        let share = Share { first: op.first, count: op.bank.experts, slots: op.slots };
        let piece = (PIECE_BYTES as usize / expert_bytes).min((share.count - share.slots).div_ceil(SLOTS)).max(1);
        let cpu = (cache.is_some() && self.cpu_helps_prefill(layer.index)).then(|| plan.cpu_costs(layer.index, gpu));
        let group = Group { rows: op.rows, used: op.bank.used, share, piece, cpu };
        let mut args = ["members", "tasks", "fetches", "jobs", "left"].map(|name| (name, Arg::Scratch(name))).to_vec();
        args.push(("choices", choices));
        args.extend(cache.map(|cache| self.state_and_reads(cache)).into_iter().flatten());
        if cpu.is_some() {
            let split = self.asm.reserve(device, ("splits", Contents::Lasting), layer.index, 8);
            self.asm.probe(format!("{EXPERT_SPLIT}{}.{gpu}", layer.number), split);
            args.push(("split", Arg::Slice(split)));
        }
        self.asm.run_on_gpu(gpu, &group, Gpu::group, &args);

        // The CPU waits for these, so they come first. The link waits only for its lists, and starts meanwhile.
        if cpu.is_some() {
            self.hand_over(layer, gpu);
        }
        let staging = |pass: &mut Self, index: usize| {
            pass.asm.scratch(device, &format!("staging{}", index % SLOTS), (piece * expert_bytes) as u64)
        };
        let fetch = |pass: &mut Self, index: usize| {
            let Some(cache) = cache.filter(|_| index < group.pieces()) else { return };
            let list = pass
                .asm
                .scratch(device, "fetches", 0)
                .part((index * group.list_bytes()) as u64, group.list_bytes() as u64);
            let to = staging(pass, index);
            pass.asm.steps.push(gather(gpu, list, cache.host, to, expert_bytes, false));
        };
        (0..SLOTS).for_each(|index| fetch(self, index));
        self.compute(layer, gpu, op, resident, ("tasks", Arg::Scratch("tasks")));
        for index in 0..group.pieces() {
            let tasks = self.asm.scratch(device, "tasks", 0).part(group.tasks_offset(index) as u64, 8 * piece as u64);
            let weights = staging(self, index);
            self.compute(layer, gpu, Compute { slots: piece, ..op }, weights, ("tasks", Arg::Slice(tasks)));
            fetch(self, index + SLOTS);
        }
        if cpu.is_some() { Arg::Scratch("jobs") } else { choices }
    }
}
