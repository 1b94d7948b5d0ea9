//! Lowers the schedule for long chunks of a prompt, which brings the cold weights over the link once for many rows.
//!
//! Only the stages with cold weights take all the rows at once. The others take a *wave* at a time, as long as a short chunk,
//! so they need no more memory and no other kernels, and attention's stay far from a desktop's watchdog. Where a GPU has caches
//! of experts, the first few lend their slots as scratch memory, and the schedule ends by filling those again.

use artifact::{Action, Queue, Schedule, Step};

use super::assembler::{Assembler, Wave};
use super::synchronise::synchronise;
use super::{Pass, Placed};
use crate::plan::Plan;
use crate::stages::Staged;
use crate::{PREFILL_ROWS, Profile};

/// Room for the lists of a layer that has lent its slots, which are a little longer.
const SLACK_BYTES: u64 = 16 << 10;

/// Comes after the other schedules.
pub(super) fn schedule<'a>(asm: &mut Assembler<'a>, staged: &'a Staged<'a>, profile: Option<&Profile>, plan: &Plan) {
    if plan.body().iter().any(|placement| placement.caching().next().is_some()) {
        let mut trial = Assembler::new(staged, plan);
        Pass::new(&mut trial, staged, profile, plan, plan.chunk).body();
        (0..plan.cards.len()).for_each(|gpu| asm.borrow_slots(gpu, trial.arena_bytes(gpu), SLACK_BYTES));
    }
    asm.wave = None;
    let mut pass = Pass::new(asm, staged, profile, plan, plan.chunk);
    pass.body();
    pass.refill();
    let steps = asm.take_steps();
    let body = synchronise(&asm.program, steps).concat();
    asm.program.schedules.push(Schedule { rows: plan.chunk, body, waves: vec![0], head: vec![] });
}

impl Pass<'_, '_> {
    pub(super) fn in_waves(&mut self, placed: Placed<'_, '_>) {
        let (all, places) = (self.rows.capacity, self.places.clone());
        for index in 0..all / PREFILL_ROWS {
            // What one wave has brought to a device, the next has yet to bring.
            self.places.clone_from(&places);
            self.take(Some(index), PREFILL_ROWS);
            self.stage(placed);
        }
        self.take(None, all);
    }

    fn take(&mut self, wave: Option<usize>, rows: usize) {
        (self.asm.wave, self.rows.capacity) = (wave.map(|index| Wave { index, rows }), rows);
        self.asm.steps.push(Step { queue: Queue::Host, action: Action::Wave(wave) });
    }
}
