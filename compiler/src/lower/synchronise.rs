//! Adds the signals and waits that let queues run at once and still give the result of running steps in order.

use artifact::{Action, Flag, Program, Queue, Slice, Step};

/// For each queue, one more than the index of its last step that is known to have finished.
type Clock = Vec<usize>;

struct Access {
    slice: Slice,
    writes: bool,
    queue: usize,
    step: usize,
}

/// Returns, for each step, that step with its waits before it and its signal after it.
pub(super) fn synchronise(program: &Program, steps: Vec<Step>) -> Vec<Vec<Step>> {
    let mut queues: Vec<Queue> = vec![];
    let queue_count = 1 + 2 * program.gpus.len();
    let (mut clocks, mut finished): (Vec<Clock>, Vec<Clock>) = (vec![vec![0; queue_count]; queue_count], vec![]);
    let mut history: Vec<Vec<Access>> = program.buffers.iter().map(|_| vec![]).collect();
    let (mut flags, mut flag_count): (Vec<Option<Flag>>, usize) = (vec![None; steps.len()], 0);
    let mut groups: Vec<Vec<Step>> = vec![];
    for (index, step) in steps.into_iter().enumerate() {
        let queue = queues.iter().position(|&queue| queue == step.queue).unwrap_or_else(|| {
            queues.push(step.queue);
            queues.len() - 1
        });
        let accesses = accesses(program, &step);
        let conflicts = accesses.iter().flat_map(|&(slice, writes)| {
            history[slice.buffer.0].iter().filter(move |other| (writes || other.writes) && other.slice.overlaps(slice))
        });
        // Waiting for the latest first often covers the earlier ones.
        let mut conflicts: Vec<(usize, usize)> = conflicts.map(|other| (other.step, other.queue)).collect();
        conflicts.sort_unstable_by(|a, b| b.cmp(a));
        let mut group = vec![];
        for (earlier, other) in conflicts {
            if clocks[queue][other] > earlier {
                continue;
            }
            let flag = *flags[earlier].get_or_insert_with(|| {
                groups[earlier].push(Step { queue: queues[other], action: Action::Signal(Flag(flag_count)) });
                flag_count += 1;
                Flag(flag_count - 1)
            });
            group.push(Step { queue: step.queue, action: Action::Wait(flag) });
            clocks[queue].iter_mut().zip(&finished[earlier]).for_each(|(own, &seen)| *own = seen.max(*own));
        }
        clocks[queue][queue] = index + 1;
        finished.push(clocks[queue].clone());
        for (slice, writes) in accesses {
            let earlier = &mut history[slice.buffer.0];
            earlier.retain(|other| (other.slice, other.writes, other.queue) != (slice, writes, queue));
            earlier.push(Access { slice, writes, queue, step: index });
        }
        group.push(step);
        groups.push(group);
    }
    groups
}

/// The slices that a step uses, and whether it writes each.
pub(super) fn accesses(program: &Program, step: &Step) -> Vec<(Slice, bool)> {
    match step.action {
        Action::Run { kernel, ref args } => {
            let kernel =
                step.queue.gpu().map_or_else(|| &program.routines[kernel], |gpu| &program.gpus[gpu].kernels[kernel].ir);
            args.iter().zip(&kernel.params).map(|(&arg, param)| (arg, param.written)).collect()
        }
        Action::Copy { from, to, .. } => vec![(from, false), (to, true)],
        Action::Gather { list, from, to, evicts, .. } => vec![(list, evicts), (from, false), (to, !evicts)],
        Action::Want(want) => vec![(want.list, false)],
        Action::Give(run) => vec![(run.slice, true)],
        Action::Take(run) => vec![(run.slice, false)],
        Action::LookUp(ref op) => op.accesses().collect(),
        Action::Signal(_) | Action::Wait(_) | Action::Wave(_) | Action::ForLogits(_) => vec![],
    }
}
