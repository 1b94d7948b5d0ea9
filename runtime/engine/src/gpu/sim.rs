//! Stands in for GPUs with the IR interpreter. It runs each step as it is submitted.

use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use artifact::{Action, Artifact, BufferId, Contents, Home, Slice, Step};
use kernels_ir::Verified;
use kernels_ir::interpreter::{self, Binding, Buffer};

use super::{Fill, Gpus, Place, Tap};
use crate::LoadError;
use crate::cpu::Crew;
use crate::host::section_of;
use crate::loaded::tiers::{Pin, Pinner, place};
use crate::loaded::{Loaded, verified};

pub(super) struct Simulator {
    kernels: Vec<Vec<Verified>>,
    /// Indexed by [`BufferId`]. Those on the host are empty here.
    buffers: Arc<Mutex<Vec<Buffer>>>,
}

impl Tap for Vec<Buffer> {
    fn append(&mut self, Place { buffer, range, .. }: &Place, bytes: &mut Vec<u8>) -> Result<(), String> {
        let found = self[buffer.0].read(range.start, range.len());
        bytes.extend(found.ok_or_else(|| format!("bytes {range:?} of buffer {} are read unwritten", buffer.0))?);
        Ok(())
    }
}

/// For so many GPUs.
struct SimulatedPinner(usize);

impl Pinner for SimulatedPinner {
    unsafe fn pin(&mut self, start: *mut u8, _: usize) -> Result<Pin, String> {
        Ok(Pin { addresses: vec![start.addr() as u64; self.0].into(), _hold: Box::new(()) })
    }
}

impl Simulator {
    /// It pins only under a limit, where it acts as a card would.
    pub fn load(artifact: &Arc<Artifact>, loaded: &mut Loaded) -> Result<Self, LoadError> {
        let mut pinner = SimulatedPinner(loaded.program.gpus.len());
        let is_limited = loaded.allowance.pin_bytes < u64::MAX || loaded.allowance.ram_bytes.is_some();
        loaded.allowance.pin_bytes *= u64::from(is_limited);
        place(artifact, loaded, is_limited.then_some(&mut pinner))?;
        let program = &loaded.program;
        let kernels = program.gpus.iter().map(|gpu| verified(artifact, gpu.kernels.iter().map(|kernel| &kernel.ir)));
        let buffers = program.buffers.iter().enumerate().map(|(index, buffer)| {
            let len_bytes = program.buffer_bytes(BufferId(index), loaded.capacity);
            Ok(match (buffer.home, buffer.contents) {
                (Home::Host | Home::Pinned | Home::Disk | Home::Mapped, _) => Buffer::default(),
                (_, Contents::Section) => Buffer::holding(section_of(artifact, buffer)?.to_vec()),
                (_, Contents::Scratch | Contents::Table { .. }) => Buffer::unwritten(len_bytes),
                (_, Contents::Lasting | Contents::Cache | Contents::State) => Buffer::holding(vec![0; len_bytes]),
            })
        });
        let buffers = Arc::new(Mutex::new(buffers.collect::<Result<_, LoadError>>()?));
        Ok(Self { kernels: kernels.collect::<Result<_, _>>()?, buffers })
    }

    fn buffers(&self) -> MutexGuard<'_, Vec<Buffer>> {
        self.buffers.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn copy(&mut self, loaded: &Loaded, from: Slice, to: Slice, len_bytes: usize) -> Result<(), String> {
        let (source, target) = (loaded.locate(from).start, loaded.locate(to).start);
        if let Home::Gpu(gpu) = loaded.program.buffer(from.buffer).home {
            let bytes = self.read(gpu, from.buffer, source..source + len_bytes)?;
            // SAFETY: steps run one at a time here.
            unsafe { loaded.host.write(to.buffer, target, &bytes) };
        } else {
            let start = loaded.sources(from, 0, &[0])?[0].start;
            // SAFETY: steps run one at a time here, and the source has the slice's bytes.
            self.buffers()[to.buffer.0].write(target, unsafe { std::slice::from_raw_parts(start, len_bytes) });
        }
        Ok(())
    }

    fn gather(
        &mut self,
        loaded: &Loaded,
        gpu: usize,
        [list, from, to]: [Slice; 3],
        item_bytes: u64,
    ) -> Result<(), String> {
        let read = |range: Range<usize>| self.read(gpu, list.buffer, range);
        let (items, targets) = super::gathered(loaded.locate(list), from, to, item_bytes, read)?;
        let scattered =
            loaded.program.bank_of(from).filter(|_| loaded.reach_of(from).is_some() && !loaded.weights.is_whole());
        let starts: Option<Vec<*const u8>> = match scattered {
            Some(bank) => items.iter().map(|&item| loaded.weights.reachable(bank, item)).collect(),
            None => Some(loaded.sources(from, item_bytes, &items)?.iter().map(|source| source.start).collect()),
        };
        for (start, to) in starts.ok_or("an expert is fetched that is out of reach")?.into_iter().zip(targets) {
            // SAFETY: steps run one at a time here, and each source has an item.
            self.buffers()[to.buffer.0]
                .write(loaded.locate(to).start, unsafe { std::slice::from_raw_parts(start, item_bytes as usize) });
        }
        Ok(())
    }
}

impl Gpus for Simulator {
    fn write(&mut self, _: usize, buffer: BufferId, offset: usize, bytes: &[u8]) -> Result<(), String> {
        self.buffers()[buffer.0].write(offset, bytes);
        Ok(())
    }

    fn read(&mut self, gpu: usize, buffer: BufferId, range: Range<usize>) -> Result<Vec<u8>, String> {
        let mut bytes = Vec::new();
        Tap::append(&mut *self.buffers(), &Place { gpu, buffer, range }, &mut bytes).map(|()| bytes)
    }

    fn tap(&mut self) -> Result<Option<Arc<Mutex<dyn Tap>>>, String> {
        Ok(Some(self.buffers.clone()))
    }

    fn reaches(&self, _: &Loaded, _: usize, _: Slice) -> bool {
        true
    }

    fn is_recorded(&self, _: usize) -> bool {
        false
    }

    fn replay(&mut self, _: &Loaded, schedule: usize, _: &Crew<'_>) -> Result<(), String> {
        Err(format!("schedule {schedule} is not recorded"))
    }

    fn submit(&mut self, loaded: &Loaded, step: &Step, fill: Fill, _: &Crew<'_>) -> Result<(), String> {
        let Some(gpu) = step.queue.gpu() else { return Ok(()) };
        match step.action {
            Action::Run { kernel, ref args } => {
                let bind = |&arg: &Slice| {
                    let range = loaded.locate(arg);
                    Binding { buffer: arg.buffer.0, offset: range.start, len_bytes: range.len() }
                };
                let bindings: Vec<Binding> = args.iter().map(bind).collect();
                interpreter::run(&self.kernels[gpu][kernel], &mut self.buffers(), &bindings)
                    .map_err(|trap| trap.to_string())
            }
            Action::Copy { from, to, per_row } => self.copy(loaded, from, to, fill.bytes(from.len_bytes, per_row)),
            Action::Gather { list, from, to, item_bytes, .. } => self.gather(loaded, gpu, [list, from, to], item_bytes),
            _ => Ok(()),
        }
    }

    fn finish(&mut self, _: bool) -> Result<(), String> {
        Ok(())
    }
}
