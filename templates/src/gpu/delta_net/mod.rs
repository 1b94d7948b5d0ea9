//! Gated DeltaNet: the convolution, the recurrence, the gated norm and the quantising.
//!
//! A workgroup takes a *strip* of the columns of one value head of one sequence, and keeps that state in registers over all
//! its rows. So a long prompt reads and writes the state once. Rows go through in batches, and the recurrence over a batch needs
//! no barrier. Each head keeps its own copy of the convolution's history and of the journal.
//!
//! In decoding a strip is a whole head, so that one kernel does it all. Prefill has narrower ones, which fill a card more evenly,
//! and leaves to a second kernel all that concerns a whole head.

mod head;
mod strip;

use head::Head;
use kernels_ir::table::MAX_GUESSES;
use kernels_ir::{Builder, Int, Kernel, Pointer};
use strip::{Form, Strip};

use super::Gpu;
use crate::ops::DeltaNet;
use crate::step::StepTable;

pub(super) fn kernels(gpu: &Gpu, op: &DeltaNet) -> Vec<Kernel> {
    if op.one_sequence { vec![scan(gpu, op), finish(gpu, op)] } else { vec![decode(gpu, op)] }
}

fn name(op: &DeltaNet, kind: &str) -> String {
    format!("{kind}_{}x{}x{}_r{}", op.value_heads, op.key_width, op.value_width, op.rows.capacity)
}

fn decode(gpu: &Gpu, op: &DeltaNet) -> Kernel {
    let form = Form::new(gpu, op);
    let k = gpu.kernel(name(op, "delta_net"), [op.value_heads, op.rows.capacity, 1], form.threads());
    let (head, results) = (Head { k: &k, op }, k.shared(form.batch * op.value_width * 4));

    // The workgroup of a sequence's first row takes all its rows.
    let (table, first) = (StepTable::new(&k), k.workgroup(1));
    let (count, step) = (table.count(op.rows), table.row(first.min(table.count(op.rows) - 1)));
    // The rows before `certain` are there for good.
    let (mut earlier, mut end, mut certain) = (k.int(0), k.int(0), first);
    for row in 0..op.rows.capacity {
        let is_same = table.row((count - 1).min(row)).sequence.equals(step.sequence).and(k.int(row).below(count));
        earlier = is_same.and(k.int(row).below(first)).select_int(1, earlier);
        end = is_same.select_int(row + 1, end);
        certain = is_same.and(table.is_certain(k.int(row))).select_int(row + 1, certain);
    }
    k.when(first.below(count).and(earlier.equals(0)), || {
        let (strip, behind) = Strip::load(head, form, k.int(0), step);
        // Without certain rows, the journal keeps those that it has.
        let (kept, shift) = (strip.kept, first.below(certain).select_int(k.int(0) - certain, behind - first));
        let in_journal = |row| (shift + row).min(MAX_GUESSES - 1);
        let is_tentative = |row| certain.below(k.int(1) + row);

        k.repeat(first, end, form.batch, |start| {
            let rows = (end - start).min(form.batch);
            strip.convolve_step(start, rows, |channel, row, input| {
                k.when((start + row + 1).equals(certain), || strip.save_history(channel, kept.history));
                k.when(is_tentative(start + row), || {
                    kept.inputs.at(in_journal(start + row) * head.channels() + channel.index).set_float(input);
                });
            });
            strip.take_rates(rows, |row| {
                let rates = head.rates(start + row);
                k.when(is_tentative(start + row), || (kept.rates + in_journal(start + row) * 8).set_floats(rates));
                rates
            });
            k.barrier();
            head.each_row(rows, |row| strip.weigh(row));
            k.barrier();
            k.repeat(0, rows, 1, |row| {
                strip.recur(row);
                strip.answer(row, results.at(row * op.value_width));
                k.when((start + row + 1).equals(certain), || strip.save_matrix());
            });
            k.barrier();
            head.each_row(rows, |row| head.finish(start + row, results.at(row * op.value_width)));
        });
        let is_writer = k.thread().equals(0).and(first.below(certain));
        k.when(is_writer, || kept.reached.set_ints([step.position + certain - first]));
    });
    k.finish()
}

/// In prefill, the recurrence's results for the workgroup's head in a row.
fn results_of<'k>(k: &'k Builder, op: &DeltaNet, row: Int<'k>) -> Pointer<'k> {
    let all = k.buffer("work_results", 4 * op.rows.capacity * op.value_heads * op.value_width);
    all.at((row * op.value_heads + k.workgroup(0)) * op.value_width)
}

/// Where a head's next history waits, since strips that start later still read the one in its slot.
fn next_history<'k>(head: Head<'k, '_>) -> Pointer<'k> {
    let all = head.k.buffer("work_history", 4 * head.op.value_heads * head.history_floats());
    all.at(head.k.workgroup(0) * head.history_floats())
}

fn scan(gpu: &Gpu, op: &DeltaNet) -> Kernel {
    let form = Form::new(gpu, op);
    let k = gpu.kernel(name(op, "delta_net"), [op.value_heads, op.value_width / form.width, 1], form.threads());
    let (head, table, first_column) = (Head { k: &k, op }, StepTable::new(&k), k.workgroup(1) * form.width);
    let count = table.count(op.rows);
    k.when(k.int(0).below(count), || {
        let (strip, _) = Strip::load(head, form, first_column, table.row(k.int(0)));
        k.repeat(0, count, form.batch, |start| {
            let rows = (count - start).min(form.batch);
            strip.convolve_step(start, rows, |_, _, _| ());
            strip.take_rates(rows, |row| head.rates(start + row));
            k.barrier();
            head.each_row(rows, |row| strip.weigh(row));
            k.barrier();
            k.repeat(0, rows, 1, |row| {
                strip.recur(row);
                strip.answer(row, results_of(&k, op, start + row).at(first_column));
            });
            k.barrier();
        });
        strip.save_matrix();
        strip.save_histories(next_history(head));
    });
    k.finish()
}

fn finish(gpu: &Gpu, op: &DeltaNet) -> Kernel {
    const THREADS: usize = 256;
    const ROWS: usize = 16;
    let k = gpu.kernel(name(op, "delta_norm"), [op.value_heads, op.rows.capacity.div_ceil(ROWS), 1], THREADS);
    let (head, table, first) = (Head { k: &k, op }, StepTable::new(&k), k.workgroup(1) * ROWS);
    let count = table.count(op.rows);
    k.when(first.below(count), || {
        head.each_row((count - first).min(ROWS), |row| head.finish(first + row, results_of(&k, op, first + row)));
        k.when(first.equals(0), || {
            let step = table.row(k.int(0));
            let kept = head.kept(step.sequence);
            k.repeat(k.thread(), head.history_floats(), THREADS, |index| {
                kept.history.at(index).set_float(next_history(head).at(index).float());
            });
            k.when(k.thread().equals(0), || kept.reached.set_ints([step.position + count]));
        });
    });
    k.finish()
}
