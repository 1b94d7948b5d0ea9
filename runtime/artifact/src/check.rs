//! Checks a program's schedules, at compile time and again at load.
//!
//! - Every slice lies in its buffer, covers what its kernel reaches, and is in memory that its queue can use.
//! - Every wait follows its flag's one signal in the list. So the list is a valid order, and nothing deadlocks.
//! - Two steps that touch the same bytes, one of them to write, are ordered by their queue or by flags.
//! - What a kernel writes overlaps none of its other arguments.
//! - A routine reads a bank only by the list that the host was last told to want.
//! - Nothing reads scratch memory that no earlier step wrote. For a drafter, the model's step before it counts.

use std::collections::HashMap;

use kernels_ir::layout::padded;
use kernels_ir::picks::{ORDER_WORDS, PICK_WORDS};
use kernels_ir::table::{MAX_GUESSES, MAX_WANTED};
use kernels_ir::{Extent, Kernel};

use crate::{
    Action, Bank, Buffer, BufferId, Contents, Drafting, Flag, Home, Lane, Logits, Program, Queue, Round, Schedule,
    Slice, Step, Want,
};

/// Far above any real buffer, and low enough that no size overflows when pages or slots multiply it.
const MAX_BUFFER_BYTES: u64 = 1 << 42;

#[derive(Debug, thiserror::Error)]
#[error("the schedule is invalid: {0}")]
pub struct CheckError(pub(crate) String);

pub fn check(program: &Program) -> Result<(), CheckError> {
    // Such a program only houses an encoder.
    let bare = Program { max_context: program.max_context, capacity: program.capacity, ..Program::default() };
    if program.schedules.is_empty() && (Program { gpus: program.gpus.clone(), ..bare }) == *program {
        return Ok(());
    }
    outline(program).map_err(CheckError)?;
    program.drafting.iter().try_for_each(|drafting| outline_drafting(program, drafting)).map_err(CheckError)?;
    Checker::new(program).run("the setup", program.setup.iter())?;
    for (index, schedule) in program.schedules.iter().enumerate() {
        let mut checker = Checker::new(program);
        checker.run(&format!("the {}-row schedule", schedule.rows), schedule.body.iter().chain(&schedule.head))?;
        let Some(Drafting { rounds, prefill, .. }) = &program.drafting else { continue };
        match rounds.get(index) {
            Some(round) => checker.run(&format!("the {}-row round", round.rows), round.steps())?,
            None if index + 1 == program.schedules.len() => {
                checker.run("the drafter's prefill", prefill.body.iter())?
            }
            None => {}
        }
    }
    Ok(())
}

/// For a list that runs by itself.
pub(crate) fn check_steps(program: &Program, what: &str, steps: &[Step]) -> Result<(), CheckError> {
    outline_buffers(program).map_err(CheckError)?;
    Checker::new(program).run(what, steps.iter())
}

fn outline_buffers(program: &Program) -> Result<(), String> {
    let misplaced = |home| matches!(home, Home::Gpu(gpu) if gpu >= program.gpus.len());
    match program.buffers.iter().find(|buffer| misplaced(buffer.home) || buffer.len_bytes > MAX_BUFFER_BYTES) {
        Some(buffer) => Err(format!("buffer {:?} is too large, or on a GPU that is not planned", buffer.name)),
        None => Ok(()),
    }
}

fn outline_drafting(program: &Program, drafting: &Drafting) -> Result<(), String> {
    let (Drafting { rounds, prefill, guesses, vocabulary, logits, .. }, (decoding, chunks)) =
        (drafting, program.phases());
    let are_alike = rounds.iter().map(|round| round.rows).eq(decoding.iter().map(|schedule| schedule.rows));
    let are_whole = guesses.len() == MAX_GUESSES && rounds.iter().all(|round| round.guesses.len() == MAX_GUESSES);
    let is_mark = |step: &Step| matches!(step.action, Action::Wave(_) | Action::ForLogits(_));
    let has_marks = rounds.iter().flat_map(Round::steps).chain(&prefill.body).any(is_mark);
    let fits = prefill.rows == chunks[0].rows * prefill.waves.len() && prefill.rows <= chunks[chunks.len() - 1].rows;
    if !are_alike || !are_whole || has_marks || !has_waves(prefill) || !fits || !prefill.head.is_empty() {
        return Err("its drafter does not match its schedules".into());
    }
    for (slice, words) in guesses.iter().flat_map(|guess| [(guess.orders, ORDER_WORDS), (guess.picks, PICK_WORDS)]) {
        in_bounds(program, slice)?;
        let Buffer { home, contents, .. } = *program.buffer(slice.buffer);
        if matches!(home, Home::Gpu(_))
            || contents != Contents::Lasting
            || slice.len_bytes < (4 * words * MAX_WANTED) as u64
        {
            return Err("its drafter's guesses have no room on the host".into());
        }
    }
    in_bounds(program, *logits)?;
    let has_room = (1..=program.vocabulary()).contains(vocabulary)
        && logits.len_bytes >= (4 * padded(*vocabulary) * MAX_WANTED) as u64;
    has_room.then_some(()).ok_or_else(|| "its drafter's logits have no room".into())
}

fn has_waves(Schedule { rows, body, waves, .. }: &Schedule) -> bool {
    waves.first() == Some(&0)
        && waves.is_sorted()
        && waves[waves.len() - 1] <= body.len()
        && rows.is_multiple_of(waves.len())
}

fn outline(program: &Program) -> Result<(), String> {
    let (decoding @ [.., Schedule { rows: decode_rows, .. }], prefill @ [short, ..]) = program.phases() else {
        return Err("it lacks a decode or a prefill schedule".into());
    };
    let is_sorted = program.schedules.is_sorted_by_key(|schedule| schedule.rows);
    if !is_sorted || decoding[0].rows == 0 || prefill.len() > 2 || prefill[prefill.len() - 1].rows > 65_535 {
        return Err("its schedules are out of order".into());
    }
    let marks_fit = |steps: &[Step], is_prefill: bool, count: usize| {
        steps.iter().all(|step| match step.action {
            Action::Wave(wave) => wave.unwrap_or(0) < count,
            Action::ForLogits(_) => is_prefill,
            _ => true,
        })
    };
    let marks_waves = |(index, Schedule { rows, body, waves, head }): (usize, &Schedule)| {
        let is_long = index > decoding.len() && waves.len() == 1 && short.waves.len() == 1;
        marks_fit(body, index >= decoding.len(), if is_long { rows / short.rows } else { 0 })
            && marks_fit(head, false, 0)
    };
    let are_marked = program.schedules.iter().enumerate().all(marks_waves) && marks_fit(&program.setup, false, 0);
    if !program.schedules.iter().all(has_waves) || !are_marked {
        return Err("its waves do not divide its schedules".into());
    }
    outline_buffers(program)?;
    let holds = |buffer: BufferId, width: usize| {
        let needed = padded(width.min(1 << 32)) * decode_rows * 4;
        let buffer = program.buffers.get(buffer.0).filter(|buffer| !matches!(buffer.home, Home::Gpu(_)));
        buffer.is_some_and(|buffer| buffer.contents == Contents::Scratch && buffer.len_bytes >= needed as u64)
    };
    let has_room = |&Logits { buffer, width, peaks }: &Logits| {
        holds(buffer, width) && peaks.is_none_or(|peaks| holds(peaks, width / Logits::BLOCK))
    };
    if program.logits.is_empty() || !program.logits.iter().all(has_room) {
        return Err("the logits have no room on the host".into());
    }
    let is_misused = |buffer: &Buffer| {
        buffer.home == Home::Mapped || buffer.home == Home::Disk && buffer.contents != Contents::Section
    };
    if program.buffers.iter().any(is_misused) {
        return Err("it keeps something on disk that is not in its file".into());
    }
    program.banks.iter().try_for_each(|bank| outline_bank(program, bank))?;
    program.probes.iter().try_for_each(|probe| {
        in_bounds(program, probe.slice)?;
        let Buffer { home, contents, .. } = *program.buffer(probe.slice.buffer);
        let is_weights = contents == Contents::Section && !matches!(home, Home::Gpu(_));
        (!is_weights).then_some(()).ok_or_else(|| "a probe lies in the host's weights".into())
    })
}

fn outline_bank(
    program: &Program,
    bank @ &Bank { weights, item_bytes, reach, slots, ref order }: &Bank,
) -> Result<(), String> {
    [weights].into_iter().chain(reach).chain(slots).try_for_each(|slice| in_bounds(program, slice))?;
    let holds_addresses = |reach: Slice| {
        let Buffer { home, contents, .. } = *program.buffer(reach.buffer);
        matches!(home, Home::Gpu(_)) && contents == Contents::Lasting && reach.len_bytes == 8 * bank.count() as u64
    };
    let mut items = order.clone();
    items.sort_unstable();
    let is_sound = program.is_host_weights(weights.buffer)
        && item_bytes.checked_mul(order.len() as u64) == Some(weights.len_bytes)
        && weights.len_bytes > 0
        && items.into_iter().eq(0..order.len() as u32)
        && reach.is_none_or(holds_addresses)
        && slots.is_none_or(|slots| program.buffer(slots.buffer).contents == Contents::Section);
    is_sound.then_some(()).ok_or_else(|| "a bank does not match its buffers".into())
}

pub(crate) fn in_bounds(program: &Program, slice: Slice) -> Result<(), String> {
    let buffer = program.buffers.get(slice.buffer.0).ok_or("names a buffer that does not exist")?;
    let fits = slice.offset.checked_add(slice.len_bytes).is_some_and(|end| end <= buffer.len_bytes);
    if fits && slice.offset.is_multiple_of(16) { Ok(()) } else { Err(format!("reaches outside {:?}", buffer.name)) }
}

/// For each queue, how many of its steps are known to have finished.
type Clock = Vec<usize>;

#[derive(Clone, Copy)]
struct Access {
    slice: Slice,
    writes: bool,
    queue: usize,
    time: usize,
}

struct Checker<'a> {
    program: &'a Program,
    clocks: Vec<Clock>,
    signals: HashMap<Flag, Clock>,
    /// For each buffer, the latest access of each kind, from each queue, to each slice.
    accesses: Vec<Vec<Access>>,
    /// The wave of a long chunk that the steps in hand take.
    wave: Option<usize>,
    /// The last that was no guess.
    wanted: Option<Want>,
}

impl<'a> Checker<'a> {
    fn new(program: &'a Program) -> Self {
        let queues = 1 + 2 * program.gpus.len();
        let accesses = vec![vec![]; program.buffers.len()];
        Self {
            program,
            clocks: vec![vec![0; queues]; queues],
            signals: HashMap::new(),
            accesses,
            wave: None,
            wanted: None,
        }
    }

    /// Every queue is idle once the steps have run.
    fn run<'s>(&mut self, what: &str, steps: impl Iterator<Item = &'s Step>) -> Result<(), CheckError> {
        for (index, step) in steps.enumerate() {
            self.step(step).map_err(|problem| CheckError(format!("step {index} of {what} {problem}")))?;
        }
        let ends: Clock = self.clocks.iter().enumerate().map(|(queue, clock)| clock[queue]).collect();
        self.clocks.fill(ends);
        (self.signals, self.wave) = (HashMap::new(), None);
        Ok(())
    }

    fn step(&mut self, step: &Step) -> Result<(), String> {
        let queue = match step.queue {
            Queue::Host => 0,
            Queue::Gpu(gpu, _) if gpu >= self.program.gpus.len() => {
                return Err("is on a GPU that is not planned".into());
            }
            Queue::Gpu(gpu, lane) => 1 + 2 * gpu + usize::from(lane == Lane::Link),
        };
        self.clocks[queue][queue] += 1;
        let on_host = |home: Home| matches!(home, Home::Host | Home::Pinned | Home::Mapped);
        let local = |home: Home| step.queue.gpu().map_or(on_host(home), |gpu| home == Home::Gpu(gpu));
        let pinned = |home: Home| home == Home::Pinned && step.queue != Queue::Host;
        match step.action {
            Action::Run { kernel, ref args } => {
                let kernel = self.kernel(step.queue, kernel).filter(|kernel| kernel.params.len() == args.len());
                let params = &kernel.ok_or("names no kernel that takes its arguments")?.params;
                args.iter().try_for_each(|&arg| in_bounds(self.program, arg))?;
                let is_shared = |arg: Slice| args.iter().filter(|other| other.overlaps(arg)).count() > 1;
                if let Some((param, _)) = params.iter().zip(args).find(|&(param, &arg)| param.written && is_shared(arg))
                {
                    return Err(format!("writes parameter {:?} over another", param.name));
                }
                for (param, &arg) in params.iter().zip(args) {
                    self.access(queue, arg, param.written, local)?;
                    let covered = match (param.extent, self.program.buffer(arg.buffer).contents) {
                        (Extent::Table, Contents::Table { wave }) => {
                            !param.written && (self.wave.is_none() || wave == self.wave)
                        }
                        (Extent::Table, _) => false,
                        (Extent::PerPage(bytes), contents) => contents == Contents::Cache && bytes <= arg.len_bytes,
                        (Extent::PerSlot(bytes), contents) => contents == Contents::State && bytes <= arg.len_bytes,
                        (Extent::Bytes(bytes), _) => {
                            bytes <= arg.len_bytes
                                && bytes <= u64::from(u32::MAX)
                                && self.program.bank_of(arg).is_none()
                        }
                        (Extent::Items { count, item_bytes }, _) => self.wanted.is_some_and(|want| {
                            let bank = &self.program.banks[want.bank];
                            (bank.weights, bank.count(), bank.item_bytes) == (arg, count as usize, item_bytes.into())
                        }),
                    };
                    if !covered {
                        return Err(format!("gives parameter {:?} too little memory, or the wrong kind", param.name));
                    }
                }
            }
            Action::Copy { from, to, .. } => {
                self.access(queue, from, false, |home| local(home) || pinned(home) || home == Home::Mapped)?;
                let inward = on_host(self.program.buffer(from.buffer).home);
                self.access(queue, to, true, |home| if inward { local(home) && !pinned(home) } else { pinned(home) })?;
                if self.program.bank_of(from).is_some() {
                    return Err("copies a whole bank".into());
                }
                if from.len_bytes != to.len_bytes || step.queue == Queue::Host {
                    return Err("copies between slices of different sizes, or without a GPU".into());
                }
            }
            Action::Gather { list, from, to, item_bytes, evicts } => {
                self.access(queue, list, evicts, local)?;
                self.access(queue, from, false, pinned)?;
                self.access(queue, to, !evicts, local)?;
                let bank = self.program.bank_of(from).map(|bank| &self.program.banks[bank]);
                let is_own = |bank: &Bank| {
                    bank.item_bytes == item_bytes
                        && bank.reach.is_some_and(|reach| local(self.program.buffer(reach.buffer).home))
                };
                if item_bytes == 0 || !item_bytes.is_multiple_of(16) || list.len_bytes < 8 || !bank.is_none_or(is_own) {
                    return Err("gathers items of a bad size".into());
                }
                // It may take the frames of what was wanted.
                self.wanted.take_if(|_| bank.is_some());
            }
            Action::Want(want) if step.queue == Queue::Host && want.bank < self.program.banks.len() => {
                self.access(queue, want.list, false, on_host)?;
                if self.program.buffer(want.list.buffer).contents == Contents::Section {
                    return Err("takes weights for a list".into());
                }
                self.wanted = if want.is_guess { self.wanted } else { Some(want) };
            }
            Action::LookUp(ref op) if step.queue == Queue::Host => {
                for (slice, writes) in op.accesses() {
                    self.access(queue, slice, writes, |home| {
                        if slice == op.weights { home == Home::Disk } else { on_host(home) }
                    })?;
                }
                if !op.fits(self.program) {
                    return Err("looks up rows that its buffers do not hold".into());
                }
            }
            Action::Give(run) | Action::Take(run) => {
                self.access(queue, run.slice, matches!(step.action, Action::Give(_)), on_host)?;
                let is_scratch = self.program.buffer(run.slice.buffer).contents == Contents::Scratch;
                if step.queue != Queue::Host || !is_scratch || !run.fits() {
                    return Err("exchanges rows that the host's buffer does not hold".into());
                }
            }
            Action::Want(_) | Action::LookUp(_) => return Err("asks a GPU to read the disk, or names no bank".into()),
            Action::Signal(flag) => {
                if flag.0 >= 1 << 20 || self.signals.insert(flag, self.clocks[queue].clone()).is_some() {
                    return Err(format!("signals flag {} twice, or beyond the limit", flag.0));
                }
            }
            Action::Wait(flag) => {
                let signal = self.signals.get(&flag).ok_or_else(|| format!("would deadlock on flag {}", flag.0))?;
                self.clocks[queue].iter_mut().zip(signal).for_each(|(own, &seen)| *own = seen.max(*own));
            }
            Action::Wave(wave) if step.queue == Queue::Host => self.wave = wave,
            Action::ForLogits(_) if step.queue == Queue::Host => {}
            Action::Wave(_) | Action::ForLogits(_) => return Err("gives a GPU a mark that is for the host".into()),
        }
        Ok(())
    }

    fn kernel(&self, queue: Queue, index: usize) -> Option<&'a Kernel> {
        match queue.gpu() {
            None => self.program.routines.get(index),
            Some(gpu) => self.program.gpus[gpu].kernels.get(index).map(|kernel| &kernel.ir),
        }
    }

    fn access(
        &mut self,
        queue: usize,
        slice: Slice,
        writes: bool,
        usable: impl Fn(Home) -> bool,
    ) -> Result<(), String> {
        in_bounds(self.program, slice)?;
        let buffer = self.program.buffer(slice.buffer);
        let read_only = buffer.contents == Contents::Section && !matches!(buffer.home, Home::Gpu(_));
        if !usable(buffer.home) || writes && read_only {
            return Err(format!("cannot use {:?} in that way from its queue", buffer.name));
        }
        let (clock, earlier) = (&self.clocks[queue], &mut self.accesses[slice.buffer.0]);
        let overlaps = |other: &&Access| other.slice.overlaps(slice);
        if earlier.iter().filter(overlaps).any(|other| (writes || other.writes) && clock[other.queue] < other.time) {
            return Err(format!("uses {:?} while another queue may still be using it", buffer.name));
        }
        if buffer.contents == Contents::Scratch && !writes && !earlier.iter().filter(overlaps).any(|other| other.writes)
        {
            return Err(format!("reads {:?} before anything writes it", buffer.name));
        }
        if !read_only {
            earlier.retain(|other| (other.slice, other.writes, other.queue) != (slice, writes, queue));
            earlier.push(Access { slice, writes, queue, time: clock[queue] });
        }
        Ok(())
    }
}
