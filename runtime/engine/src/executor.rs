//! Loads an artifact, and runs its schedules.

mod alone;
mod counting;
mod delivery;
mod drafting;
mod encoding;
mod loan;
mod pace;
mod probes;
mod reach;
mod room;
mod saving;
mod scenes;
mod traffic;
mod walk;

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Instant;

use artifact::{Action, Artifact, BufferId, Capacity, Contents, Encoding, Home, Program, Queue, Slice, Step};
use counting::Counting;
use images::{Optics, Picture};
use kernels_ir::table::{MAX_WANTED, PAGE_TOKENS};
use pace::Pace;
pub use room::Needs;
use scenes::Scenes;
use text::Guess;
use traffic::Traffic;

use crate::cpu::{Crew, Isa, Pool, Routines};
use crate::gpu::{self, Fill, Gpus};
use crate::host::HostMemory;
use crate::loaded::tiers::{Allowance, Phase, Weights};
use crate::loaded::{Loaded, verified};
use crate::{
    Audience, ExpertTraffic, Footprint, Guessing, Limits, LoadError, Passage, Row, Saving, Seen, Settings, Shown,
    StepError, Stepper, Wanted, Watch, table,
};

/// A model that is ready to run.
pub struct Engine {
    /// Dropped first, since GPUs may reach into host memory.
    gpus: Box<dyn Gpus>,
    loaded: Loaded,
    routines: Routines,
    pool: Pool,
    limits: Limits,
    guessing: Guessing,
    prefers_prefill: bool,
    scenes: Scenes,
    traffic: Traffic,
    pace: Pace,
    counting: Option<Counting>,
    /// Over the whole artifact, as it was once loaded.
    watch: Watch,
    /// Over the weights that steps read from the file.
    mapped: Watch,
}

impl Engine {
    pub fn load(artifact: &Arc<Artifact>, settings: &Settings) -> Result<Self, LoadError> {
        let mut watch = Watch::new(artifact)?;
        let (program, counting) = counting::program_for(artifact, settings)?;
        let (context, capacity) = room::wanted(&program, settings)?;
        let isa = settings.isa.map_or_else(Isa::select, Ok)?;
        let cards = gpu::choose(artifact, &program, capacity, &settings.devices)?;

        let routines = Routines::compile(&verified(artifact, program.routines.iter())?, isa)?;
        let pool = Pool::new(settings.threads.unwrap_or_else(system::physical_cores))?;
        let (vocabulary, [decode_rows, prefill_rows, long_rows]) = match (program.phases(), &program.encoding) {
            (([], _), Some(Encoding { duty, .. })) => (duty.vocabulary, [MAX_WANTED, duty.wave_rows, duty.rows]),
            ((decoding, prefill), _) => {
                let rows = [&decoding[decoding.len() - 1], &prefill[0], &prefill[prefill.len() - 1]]
                    .map(|schedule| schedule.rows);
                (program.vocabulary(), rows)
            }
        };
        let limits = Limits {
            vocabulary,
            context,
            pages: capacity.pages,
            page_tokens: PAGE_TOKENS,
            slots: capacity.slots,
            decode_rows,
            prefill_rows,
            long_rows,
            long_above: artifact.manifest().summary.long_chunks_above,
        };
        let summary = &artifact.manifest().summary;
        let pin_bytes = gpu::pin_limit(settings)?.or(summary.pin_limit).unwrap_or(u64::MAX);
        let allowance =
            Allowance { ram_bytes: settings.ram.or(summary.stated.ram), pin_bytes, reuse_bytes: settings.reuse_bytes };
        // A simulation has no link to balance, and should give the same results each time.
        let pace = Pace::new(settings.cpu_pace.or(cards.is_none().then_some(0.0)));
        let (host, weights) = (HostMemory::new(artifact, &program, capacity)?, Weights::default());
        let mut loaded = Loaded { program, capacity, allowance, weights, host };
        if loaded.program.schedules.is_empty() {
            loaded.host.check_encoder(&loaded.program)?;
        }
        let mut gpus = gpu::load(artifact, &mut loaded, cards, settings)?;
        reach::publish_whole(&mut *gpus, &loaded).map_err(LoadError::Device)?;
        watch.check_reads()?;
        let mapped = watch.narrowed(loaded.host.mapped_sections(&loaded.program));
        let guessing = drafting::guessing(artifact, &loaded.program, settings)?;
        let mut engine = Self {
            gpus,
            loaded,
            routines,
            pool,
            limits,
            guessing,
            prefers_prefill: false,
            scenes: Scenes::default(),
            traffic: Traffic::default(),
            pace,
            counting,
            watch,
            mapped,
        };
        engine.run(Part::Setup, [Fill::ALL; 2]).map_err(LoadError::Setting)?;
        Ok(engine)
    }

    /// Sends even a few rows of one sequence down the prefill path from now on, so that it can be checked on them.
    pub fn prefer_prefill(&mut self) {
        self.prefers_prefill = true;
    }

    /// The bytes of the probe with this name, if the program has one.
    pub fn probe(&mut self, name: &str) -> Result<Option<Vec<u8>>, StepError> {
        let Some(probe) = self.loaded.program.probes.iter().find(|probe| probe.name == name) else { return Ok(None) };
        let (buffer, range) = (probe.slice.buffer, self.loaded.locate(probe.slice));
        self.read(buffer, range).map(Some).map_err(StepError::Fault)
    }

    fn read(&mut self, buffer: BufferId, range: std::ops::Range<usize>) -> Result<Vec<u8>, String> {
        match self.loaded.program.buffer(buffer).home {
            Home::Gpu(gpu) => self.gpus.read(gpu, buffer, range),
            // SAFETY: `&mut self` means that no step is running.
            _ => Ok(unsafe { self.loaded.host.bytes(buffer, range) }.to_vec()),
        }
    }

    fn write(&mut self, buffer: BufferId, offset: usize, bytes: &[u8]) -> Result<(), String> {
        match self.loaded.program.buffer(buffer).home {
            Home::Gpu(gpu) => self.gpus.write(gpu, buffer, offset, bytes)?,
            // SAFETY: `&mut self` means that no step is running.
            _ => unsafe { self.loaded.host.write(buffer, offset, bytes) },
        }
        Ok(())
    }

    /// Writes the table of the whole step, and with `wave_rows` those of its waves.
    fn write_table(&mut self, words: &[u32], wave_rows: Option<usize>) -> Result<(), String> {
        self.write_tables(|wave| match (wave, wave_rows) {
            (None, _) => Some(words.to_vec()),
            (Some(wave), rows) => table::narrowed(words, wave.saturating_mul(rows?), rows?),
        })
    }

    /// Writes each table for whose wave there are words.
    fn write_tables(&mut self, words_of: impl Fn(Option<usize>) -> Option<Vec<u32>>) -> Result<(), String> {
        for index in 0..self.loaded.program.buffers.len() {
            if let Contents::Table { wave } = self.loaded.program.buffers[index].contents
                && let Some(words) = words_of(wave)
            {
                self.write(BufferId(index), 0, &table::to_bytes(&words))?;
            }
        }
        Ok(())
    }

    fn run(&mut self, part: Part, fills: [Fill; 2]) -> Result<(), String> {
        self.run_exchanging(part, fills, &mut |_| ())
    }

    /// Runs steps to their end. Even after a failure, no device is still at work when it returns.
    fn run_exchanging(
        &mut self,
        part: Part,
        [body_fill, head_fill]: [Fill; 2],
        exchange: &mut dyn FnMut(Exchange<'_>),
    ) -> Result<(), String> {
        let Self { gpus, loaded, routines, pool, limits, traffic, pace, .. } = self;
        let schedules = &loaded.program.schedules;
        let drafting = || loaded.program.drafting.as_ref().expect("only a program with a drafter is asked to draft");
        let encoding = loaded.program.encoding.as_ref().filter(|_| matches!(part, Part::Encoder));
        let (body, waves, head): (&[Step], &[usize], &[Step]) = match part {
            Part::Setup => (&loaded.program.setup, &[0], &[]),
            Part::Whole(index) => (&schedules[index].body, &schedules[index].waves, &schedules[index].head),
            Part::Head(index) => (&[], &[0], &schedules[index].head),
            Part::DraftPrefill => (&drafting().prefill.body, &drafting().prefill.waves, &[]),
            Part::Round { .. } => (&[], &[0], &[]),
            Part::Encoder => (encoding.map_or(&[], |encoding| &encoding.steps), &[0], &[]),
        };
        let round = match part {
            Part::Round { index, first, end } => {
                Some(walk::round(&drafting().rounds[index], first..end, [body_fill, head_fill]))
            }
            _ => None,
        };
        let recording = match part {
            Part::Whole(index) if gpus.is_recorded(index) => Some(index),
            _ => None,
        };
        let wave_rows = encoding.map_or(limits.prefill_rows, |encoding| encoding.duty.wave_rows);
        let body = || walk::due(body, waves, body_fill, wave_rows, head_fill.rows > 0);
        let is_prefill = body_fill.capacity > limits.decode_rows;
        if is_prefill && encoding.is_none() {
            traffic.note_prefill(body());
        }
        let steps = body().chain(head.iter().map(|step| (step, head_fill))).chain(round.into_iter().flatten());
        let phase = match part {
            Part::Setup => Phase::Setup,
            _ if is_prefill => Phase::Prefill { is_broad: body_fill.rows >= limits.prefill_rows },
            _ => Phase::Decode,
        };
        if phase == (Phase::Prefill { is_broad: true }) && encoding.is_none() {
            reach::survey(&mut **gpus, loaded)?;
        }
        let started = pool.enter(|crew: &Crew| {
            // An encoder reads none of the model's weights.
            if encoding.is_none() {
                reach::publish(&mut **gpus, loaded, loaded.weights.begin(phase, crew))?;
            }
            // A recording starts once the host has done all it can alone, so that it is cut into fewer launches.
            let mut unplayed = recording;
            for (step, fill) in steps.filter(|(step, _)| recording.is_none() || step.queue == Queue::Host) {
                match (step.queue, &step.action) {
                    (Queue::Host, Action::Run { kernel, args }) => {
                        let addresses = loaded.arguments(&loaded.program.routines[*kernel], args)?;
                        let start = Instant::now();
                        // SAFETY: the checker has shown that each argument covers what its parameter reaches, and that
                        // no other queue uses it meanwhile. The table that steers the routine was checked when written.
                        unsafe { crew.run(routines, *kernel, &addresses) };
                        if !is_prefill {
                            pace.note(&loaded.program, args, start.elapsed());
                        }
                    }
                    // SAFETY: the schedule is checked, and the host has carried out its waits.
                    (_, Action::Want(want)) => unsafe { loaded.want(want, fill.rows) },
                    // SAFETY: as above.
                    (_, Action::LookUp(op)) => unsafe { loaded.look_up(op) }?,
                    // SAFETY: as above.
                    (_, &Action::Give(run)) => unsafe {
                        loaded.host.each_row(run, |row, floats| {
                            let (floats, padding) = floats.split_at_mut(run.width);
                            padding.fill(0.0);
                            exchange(Exchange::Give(row, floats));
                        });
                    },
                    // SAFETY: as above.
                    (_, &Action::Take(run)) => unsafe {
                        loaded.host.each_row(run, |row, floats| exchange(Exchange::Take(row, &floats[..run.width])));
                    },
                    (_, action) => {
                        if let Some(index) = unplayed.take_if(|_| matches!(action, Action::Wait(_))) {
                            gpus.replay(loaded, index, crew)?;
                        }
                        gpus.submit(loaded, step, fill, crew)?;
                    }
                }
            }
            unplayed.map_or(Ok(()), |index| gpus.replay(loaded, index, crew))
        });
        let finished = gpus.finish(started.is_err());
        // Other weights may also have made a device fail, so this is the first cause to name.
        self.mapped.check_reads().map_err(|error| error.to_string())?;
        started.and(finished)
    }

    /// The smallest schedule that takes this many rows, and has room for at least `least`.
    fn schedule_for(&self, rows: usize, least: usize) -> (usize, Fill) {
        let schedules = &self.loaded.program.schedules;
        let index = schedules.partition_point(|schedule| schedule.rows < rows.max(least));
        (index, Fill { rows, capacity: schedules[index].rows })
    }

    /// `deliver` is called after each run of the head, with the rows whose logits it has left.
    fn run_rows(
        &mut self,
        mut words: Vec<u32>,
        rows: &[Row],
        deliver: &mut dyn FnMut(&mut Self, &[usize]),
    ) -> Result<(), String> {
        let wanted: Vec<usize> = (0..rows.len()).filter(|&row| rows[row].wants_logits).collect();
        let scenes = self.scenes.has_image(rows).then(|| self.scenes.clone());
        let as_prefill =
            (self.prefers_prefill || scenes.is_some()) && rows.iter().all(|row| row.sequence == rows[0].sequence);
        let (body, fill) = self.schedule_for(rows.len(), if as_prefill { self.limits.prefill_rows } else { 1 });
        self.follow_pace()?;
        words[kernels_ir::table::CPU_PACE] = self.pace.bytes_per_second.to_bits();
        if fill.capacity <= self.limits.decode_rows {
            // Body and head are recorded as one, so the head runs even when no row wants it.
            let computed = if wanted.is_empty() { &[0] } else { &wanted[..] };
            table::want(&mut words, computed);
            self.write_table(&words, None)?;
            self.run(Part::Whole(body), [fill, Fill { rows: computed.len(), ..fill }])?;
            deliver(self, &wanted);
            return Ok(());
        }
        self.write_table(&words, Some(self.limits.prefill_rows / self.loaded.program.phases().1[0].waves.len()))?;
        self.run_exchanging(Part::Whole(body), [fill, Fill { rows: wanted.len(), ..fill }], &mut |exchange| {
            if let (Exchange::Give(row, out), Some(scenes)) = (exchange, &scenes)
                && let Some(floats) = rows.get(row).and_then(|row| scenes.floats(row, out.len()))
            {
                out.copy_from_slice(floats);
            }
        })?;
        for wanted in wanted.chunks(self.limits.decode_rows) {
            let (head, fill) = self.schedule_for(wanted.len(), 1);
            table::want(&mut words, wanted);
            self.write_table(&words[..kernels_ir::table::ROWS], None)?;
            self.run(Part::Head(head), [fill; 2])?;
            deliver(self, wanted);
        }
        Ok(())
    }
}

/// A row that the host may write or read, with its number in the step.
enum Exchange<'a> {
    Give(usize, &'a mut [f32]),
    Take(usize, &'a [f32]),
}

#[derive(Clone, Copy)]
enum Part {
    Setup,
    Encoder,
    Whole(usize),
    Head(usize),
    DraftPrefill,
    /// So many of a round's guesses, and all that leads to them.
    Round {
        index: usize,
        first: usize,
        end: usize,
    },
}

/// The distinct parts of the cache, or of the recurrent state, that kernels use.
fn slices_of(program: &Program, contents: Contents) -> impl Iterator<Item = Slice> {
    let drafted = program.drafting.iter().flat_map(|drafting| &drafting.rounds[0].storing);
    let args = program
        .schedules
        .iter()
        .take(1)
        .flat_map(|first| &first.body)
        .chain(drafted)
        .flat_map(|step| step.action.slices());
    let mut seen = HashSet::new();
    args.filter(move |arg| program.buffer(arg.buffer).contents == contents && seen.insert(*arg))
}

fn has_only_rings(program: &Program) -> bool {
    slices_of(program, Contents::State).all(|slice| program.buffer(slice.buffer).is_of_rings())
}

/// Kernels address a parameter with 32 bits, which limits one layer's cache and its slots.
fn check_addressable(program: &Program, capacity: Capacity) -> Result<(), LoadError> {
    let page_bytes = slices_of(program, Contents::Cache).map(|slice| slice.len_bytes);
    let most_pages = u64::from(u32::MAX) / page_bytes.max().unwrap_or(1).max(1);
    if capacity.pages as u64 > most_pages {
        let most = most_pages * PAGE_TOKENS as u64;
        return Err(LoadError::Setting(format!("this model's cache holds at most {most} tokens; lower --ctx")));
    }
    let slot_bytes = slices_of(program, Contents::State).map(|slice| slice.len_bytes);
    let most = u64::from(u32::MAX) / slot_bytes.max().unwrap_or(1).max(1);
    if capacity.slots as u64 > most {
        return Err(LoadError::Setting(format!("this model has state for at most {most} sequences; lower --parallel")));
    }
    Ok(())
}

impl Stepper for Engine {
    fn limits(&self) -> Limits {
        self.limits
    }

    fn step(&mut self, rows: &[Row], pages: &[&[u32]], logits: &mut dyn FnMut(usize, &[f32])) -> Result<(), StepError> {
        let words = self.table_for(rows, pages, false)?;
        let outcome = self.run_rows(words, rows, &mut |engine, wanted| engine.deliver(wanted, logits));
        self.count(rows.len(), outcome)
    }

    fn step_apart(&mut self, rows: &[Row], pages: &[&[u32]], mut audience: Audience<'_, '_>) -> Result<(), StepError> {
        let words = self.table_for(rows, pages, false)?;
        let mut deliver = |engine: &mut Self, wanted: &[usize]| engine.deliver_apart(rows, wanted, &mut audience);
        let outcome = self.run_rows(words, rows, &mut deliver);
        self.count(rows.len(), outcome)
    }

    fn embed(&mut self, passages: &[&Passage]) -> Result<Vec<Vec<f32>>, StepError> {
        self.embed_passages(passages)
    }

    fn optics(&self) -> Option<&Optics> {
        self.duty()?.task.optics()
    }

    fn see(&mut self, picture: &Picture) -> Result<Seen, StepError> {
        self.see_picture(picture)
    }

    fn show(&mut self, scenes: Vec<Vec<Shown>>) {
        self.scenes = Scenes(scenes);
    }

    /// A GPU's kernels for more rows divide their sums differently.
    fn rounds_alike(&self) -> bool {
        self.loaded.program.gpus.is_empty()
    }

    fn has_only_rings(&self) -> bool {
        has_only_rings(&self.loaded.program)
    }

    fn guessing(&self) -> Guessing {
        self.guessing
    }

    fn draft(&mut self, rows: &[Row], pages: &[&[u32]], wanted: Wanted<'_>) -> Result<Vec<Vec<Guess>>, StepError> {
        self.run_drafter(rows, pages, wanted)
    }

    fn watch(&self) -> Option<Watch> {
        Some(self.watch.clone())
    }

    fn footprint(&self) -> Footprint {
        self.measure()
    }

    fn save_pages(&mut self, pages: &[u32]) -> Result<Vec<Vec<u8>>, StepError> {
        self.save(Contents::Cache, &pages.iter().map(|&page| page as usize).collect::<Vec<_>>())
    }

    fn start_saving_pages(&mut self, pages: &[u32]) -> Result<Option<Saving>, StepError> {
        self.save_beside(pages)
    }

    fn restore_pages(&mut self, pages: &[u32], saved: &[Vec<u8>]) -> Result<(), StepError> {
        let pages: Vec<usize> = pages.iter().map(|&page| page as usize).collect();
        self.restore(Contents::Cache, &pages, &saved.iter().map(Vec::as_slice).collect::<Vec<_>>())
    }

    fn save_state(&mut self, slot: usize) -> Result<Vec<u8>, StepError> {
        Ok(self.save(Contents::State, &[slot])?.swap_remove(0))
    }

    fn restore_state(&mut self, slot: usize, state: &[u8]) -> Result<(), StepError> {
        self.restore(Contents::State, &[slot], &[state])
    }

    fn expert_traffic(&mut self) -> Result<Option<ExpertTraffic>, StepError> {
        Engine::expert_traffic(self)
    }
}
