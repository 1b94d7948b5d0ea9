//! A program that takes all its rows in one step and keeps nothing: it embeds texts, or reads an image.
//!
//! It is lowered, stored and checked by itself, and then *moves in* with the artifact's own program, which has no schedules if
//! the encoder is the whole model. There its memory on a GPU lies over that program's weights, if they are enough.

use kernels_ir::table::{self, PAGE_TOKENS};
use serde::{Deserialize, Serialize};

use crate::check::{CheckError, check_steps};
use crate::{Action, Buffer, BufferId, Contents, Duty, Encoding, Home, Program, Queue, Slice, Step, holds_weights};

/// Spots count rows in 16 bits.
const MOST_ROWS: usize = u16::MAX as usize;
/// What an encoder's buffers start at a multiple of: the most that a Vulkan device may ask of a binding's offset.
pub const ENCODER_ALIGNMENT: u64 = 256;
const MAX_BYTES: usize = 1 << 29;

/// It is stored with bincode, so any change to it raises [`crate::CODE_VERSION`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Encoder {
    pub duty: Duty,
    /// It has at most one GPU, and no schedules. Its lasting buffers are its pages.
    pub program: Program,
    pub steps: Vec<Step>,
    /// Which of the other program's that GPU is.
    pub gpu: usize,
}

impl Encoder {
    /// The section that holds it.
    pub const SECTION: &str = "encoder";

    pub fn to_bytes(&self) -> Vec<u8> {
        bincode::serde::encode_to_vec(self, bincode::config::standard()).expect("a program holds only plain data")
    }

    pub(crate) fn from_bytes(bytes: &[u8]) -> Result<Self, bincode::error::DecodeError> {
        let config = bincode::config::standard().with_limit::<MAX_BYTES>();
        bincode::serde::decode_from_slice(bytes, config).map(|(encoder, _)| encoder)
    }

    /// The size of each wave's step table.
    pub fn table_bytes(&Duty { rows, wave_rows, .. }: &Duty) -> u64 {
        (table::plain_bytes(wave_rows, rows / PAGE_TOKENS) + table::spot_bytes(wave_rows)) as u64
    }

    fn check(&self, host: &Program) -> Result<(), CheckError> {
        let Self { duty, program, steps, gpu } = self;
        let &Duty { ref task, rows, wave_rows, width, .. } = duty;
        let is_sized = (1..=MOST_ROWS).contains(&rows)
            && (1..=1 << 22).contains(&width)
            && task.optics().is_none_or(|optics| optics.is_valid() && optics.tokens * optics.group() <= rows)
            && rows.is_multiple_of(wave_rows)
            && [PAGE_TOKENS, duty.group()].iter().all(|&unit| wave_rows.is_multiple_of(unit));
        let is_placed = program.gpus.len() <= 1 && (program.gpus.is_empty() || *gpu < host.gpus.len());
        let spots = host.schedules.last().map_or(0, |longest| table::spot_bytes(longest.rows) as u64);
        let has_spots =
            |buffer: &Buffer| !matches!(buffer.contents, Contents::Table { .. }) || buffer.len_bytes >= spots;
        if !is_sized
            || !is_placed
            || !host.buffers.iter().all(has_spots)
            || task.is_generating()
            || task.optics().is_some() == host.schedules.is_empty()
        {
            return Err(CheckError("its encoder does not match its program".into()));
        }
        let suits = |buffer: &Buffer| match buffer.contents {
            Contents::Table { wave } => wave.is_some() && buffer.len_bytes >= Self::table_bytes(duty),
            Contents::Section => matches!(buffer.home, Home::Gpu(_) | Home::Mapped) && holds_weights(&buffer.name),
            Contents::Scratch | Contents::Lasting => !matches!(buffer.home, Home::Disk | Home::Mapped),
            Contents::Cache | Contents::State => false,
        };
        let mut wave = None;
        let is_due = |step: &Step| match step.action {
            Action::Wave(next) => {
                wave = next;
                next.unwrap_or(0) < rows / wave_rows
            }
            Action::Run { .. } => wave.is_some(),
            Action::Give(run) => task.optics().is_some_and(|optics| optics.patch_width() == run.width),
            Action::Take(run) => run.width == width,
            Action::Copy { .. } | Action::Signal(_) | Action::Wait(_) => true,
            _ => false,
        };
        if !program.buffers.iter().all(suits) || !steps.iter().all(is_due) {
            return Err(CheckError("its encoder has memory or steps that only a model may have".into()));
        }
        check_steps(program, "the encoder", steps)
    }

    /// What it needs on its GPU while it runs, and for each such buffer where that lies in one run of bytes.
    fn passing_memory(&self) -> (u64, Vec<Option<u64>>) {
        let mut end = 0u64;
        let offset = |buffer: &Buffer| {
            let start = end.next_multiple_of(ENCODER_ALIGNMENT);
            let passes = matches!(buffer.home, Home::Gpu(_)) && buffer.contents != Contents::Section;
            end = if passes { start + buffer.len_bytes } else { end };
            passes.then_some(start)
        };
        let offsets = self.program.buffers.iter().map(offset).collect();
        (end.next_multiple_of(ENCODER_ALIGNMENT), offsets)
    }
}

impl Program {
    /// Checks the encoder, and makes it this program's [`Encoding`].
    pub fn house(&mut self, encoder: Encoder) -> Result<(), CheckError> {
        encoder.check(self)?;
        let (len_bytes, offsets) = encoder.passing_memory();
        let Encoder { duty, program: guest, mut steps, gpu } = encoder;
        let weights = self.buffers_at(Home::Gpu(gpu)).filter(|&id| self.buffer(id).contents == Contents::Section);
        let loan = weights.map(|id| self.whole(id)).max_by_key(|whole| whole.len_bytes);
        let loan =
            loan.filter(|whole| (1..=whole.len_bytes).contains(&len_bytes)).map(|whole| whole.part(0, len_bytes));

        let changing = loan.map_or(vec![], |loan| self.changing_in(loan));

        let (mut places, mut tables, mut caches) = (Vec::new(), Vec::new(), Vec::new());
        for (buffer, offset) in guest.buffers.into_iter().zip(offsets) {
            let (contents, len_bytes) = (buffer.contents, buffer.len_bytes);
            let place = loan.zip(offset).map(|(loan, offset)| loan.part(offset, len_bytes)).unwrap_or_else(|| {
                let home = if let Home::Gpu(_) = buffer.home { Home::Gpu(gpu) } else { buffer.home };
                // Only the encoder's own steps write its tables.
                let contents = if let Contents::Table { .. } = contents { Contents::Lasting } else { contents };
                self.buffers.push(Buffer { home, contents, ..buffer });
                self.whole(BufferId(self.buffers.len() - 1))
            });
            match contents {
                Contents::Table { wave } => tables.extend(wave.map(|wave| (wave, place))),
                Contents::Lasting => caches.push(place),
                _ => {}
            }
            places.push((place, matches!(contents, Contents::Table { .. })));
        }

        let firsts = [self.routines.len(), self.gpus.get(gpu).map_or(0, |code| code.kernels.len())];
        self.routines.extend(guest.routines);
        guest.gpus.into_iter().for_each(|code| self.gpus[gpu].kernels.extend(code.kernels));
        for Step { queue, action } in &mut steps {
            if let Queue::Gpu(own, _) = queue {
                *own = gpu;
            }
            let slices: Vec<&mut Slice> = match action {
                Action::Run { kernel, args } => {
                    *kernel += firsts[usize::from(*queue != Queue::Host)];
                    args.iter_mut().collect()
                }
                Action::Copy { from, to, .. } => vec![from, to],
                Action::Give(run) | Action::Take(run) => vec![&mut run.slice],
                _ => vec![],
            };
            for slice in slices {
                let (place, is_table) = places[slice.buffer.0];
                *slice = if is_table { place } else { place.part(slice.offset, slice.len_bytes) };
            }
        }
        self.encoding = Some(Encoding { duty, steps, tables, caches, loan, changing });
        Ok(())
    }

    /// All that steps and probes may write of some memory on a GPU.
    fn changing_in(&self, memory: Slice) -> Vec<Slice> {
        let written = self.steps().flat_map(|step| match (step.queue.gpu(), &step.action) {
            (Some(gpu), Action::Run { kernel, args }) => {
                let params = &self.gpus[gpu].kernels[*kernel].ir.params;
                args.iter().zip(params).filter(|(_, param)| param.written).map(|(&arg, _)| arg).collect()
            }
            (_, &Action::Copy { to, .. }) => vec![to],
            (_, other) => other.slices(),
        });
        let reached =
            self.banks.iter().filter_map(|bank| bank.reach).chain(self.probes.iter().map(|probe| probe.slice));
        let mut slices = Vec::from_iter(written.chain(reached).filter(|slice| slice.overlaps(memory)));
        slices.sort_unstable_by_key(|slice| (slice.offset, slice.len_bytes));
        slices.dedup();
        slices
    }
}
