//! Runs schedules on NVIDIA cards, with both lowerings of hand-offs.

mod device;
mod driver;
mod flags;
mod gauge;
mod management;
mod passage;
mod probe;
mod recording;
mod stages;
mod tap;
mod trial;

use std::ops::Range;
use std::sync::{Arc, Mutex};

use artifact::{Action, Artifact, BufferId, Flag, Home, Lane, Queue, Slice, Step};
use device::Device;
use driver::{Pin, Result};
use flags::Flags;
pub(crate) use gauge::Gauges;
use passage::Passage;
pub use probe::cards;
use recording::{Launcher, Recording};
use tap::CudaTap;
pub use trial::try_hand_off;
pub(crate) use trial::try_pinning;

use super::{Card, Fill, Gpus, Place, Tap};
use crate::cpu::Crew;
use crate::loaded::Loaded;
use crate::loaded::tiers::{self, Pinner, place};
use crate::{HandOff, LoadError};

/// The fields are dropped in order: graphs before the memory and kernels that they use.
pub(super) struct Cuda {
    /// For each schedule of decoding.
    recordings: Vec<Recording>,
    pins: Vec<Pin>,
    flags: Flags,
    tap: Arc<Mutex<CudaTap>>,
    devices: Vec<Device>,
    /// The schedule that is being replayed.
    playing: Option<usize>,
    /// While the host submits steps itself: the GPU that signalled each flag, if it was not the host.
    signallers: Vec<Option<usize>>,
}

impl Cuda {
    pub fn load(
        artifact: &Arc<Artifact>,
        loaded: &mut Loaded,
        cards: &[Card],
        hand_off: HandOff,
    ) -> std::result::Result<Self, LoadError> {
        let signals = loaded.program.steps().filter_map(|step| match step.action {
            Action::Signal(flag) => Some(flag.0 + 1),
            _ => None,
        });
        let flag_count = signals.max().unwrap_or(0);
        let devices =
            cards.iter().enumerate().map(|(index, card)| Device::load(artifact, loaded, index, card, flag_count));
        let devices = devices.collect::<std::result::Result<Vec<_>, _>>()?;
        let flags = Flags::new(&devices[0].context, flag_count).map_err(LoadError::Device)?;
        let tap = CudaTap::new(devices.iter().map(|device| (&device.context, &device.memory)));
        let (tap, signallers) = (Arc::new(Mutex::new(tap.map_err(LoadError::Device)?)), vec![None; flag_count]);
        let mut cuda = Self { recordings: vec![], pins: vec![], flags, tap, devices, playing: None, signallers };
        cuda.pin_buffers(loaded).map_err(LoadError::Device)?;
        place(artifact, loaded, Some(&mut cuda))?;
        cuda.open_encoder_s_passage(loaded).map_err(LoadError::Device)?;
        if hand_off == HandOff::Flags && cuda.flags_arrive() {
            cuda.recordings = cuda.launcher(loaded).record().map_err(LoadError::Device)?;
        }
        Ok(cuda)
    }

    /// An encoder's weights are never pinned, so its GPU gets a passage if the model's own weights needed none.
    fn open_encoder_s_passage(&mut self, loaded: &Loaded) -> Result {
        let steps = loaded.program.encoding.iter().flat_map(|encoding| &encoding.steps);
        let mut links =
            steps.filter_map(|step| step.queue.gpu().filter(|&gpu| self.devices[gpu].needs_host(loaded, &step.action)));
        if let Some(gpu) = links.next()
            && let Device { context, passage, .. } = &mut self.devices[gpu]
            && passage.get_mut().is_none()
        {
            *passage.get_mut() = Passage::with_own_memory(context)?;
        }
        Ok(())
    }

    fn flags_arrive(&self) -> bool {
        let arrives = |device: &Device| trial::on(&device.context)?.ok_or("the driver holds them back".to_owned());
        let outcome = self.devices.iter().try_for_each(|device| arrives(device).map(drop));
        let warn = |why: &String| tracing::warn!("a card's signals do not arrive ({why}), so decoding is slower");
        outcome.inspect_err(warn).is_ok()
    }

    /// Pins those that GPUs copy from and to, but for the weights.
    fn pin_buffers(&mut self, loaded: &Loaded) -> Result {
        for id in loaded.program.buffers_at(Home::Pinned).filter(|&id| !loaded.program.is_host_weights(id)) {
            let len_bytes = loaded.program.buffer_bytes(id, loaded.capacity);
            // SAFETY: the buffer is anonymous memory, and the engine drops its GPUs before its host memory.
            let pin =
                unsafe { Pin::new(&self.devices[0].context, loaded.host.address(id, &(0..len_bytes)), len_bytes) }?;
            self.devices.iter_mut().try_for_each(|device| device.attach(id, &pin, len_bytes))?;
            self.pins.push(pin);
        }
        Ok(())
    }

    fn launcher<'a>(&'a self, loaded: &'a Loaded) -> Launcher<'a> {
        Launcher { loaded, devices: &self.devices, flags: &self.flags }
    }

    /// All that leads to the flag has been launched, so this needs no limit: the GPUs set it, or fail.
    fn await_flag(&self, flag: Flag) -> Result {
        for round in 1u64.. {
            if self.flags.is_set(flag) {
                break;
            }
            std::hint::spin_loop();
            if round.is_multiple_of(1 << 16) {
                let mut idle = true;
                for device in &self.devices {
                    idle &= device.is_idle()?;
                }
                if idle && !self.flags.is_set(flag) {
                    return Err("a GPU never handed its work over".into());
                }
            }
        }
        Ok(())
    }
}

impl Pinner for Cuda {
    unsafe fn pin(&mut self, start: *mut u8, len_bytes: usize) -> Result<tiers::Pin> {
        // SAFETY: the caller vouches for the memory.
        let pin = unsafe { Pin::new(&self.devices[0].context, start, len_bytes) }?;
        let addresses = self.devices.iter().map(|device| pin.address_on(&device.context)).collect::<Result<_>>()?;
        Ok(tiers::Pin { addresses, _hold: Box::new(pin) })
    }

    fn take_passage(&mut self, start: *mut u8, len_bytes: usize) -> Result {
        let each_bytes = len_bytes / self.devices.len() / 128 * 128;
        for (index, device) in self.devices.iter_mut().enumerate() {
            // SAFETY: the memory is pinned and lasts, and each device has a part of its own.
            device.passage =
                unsafe { Passage::new(&device.context, start.wrapping_add(index * each_bytes), each_bytes) }?.into();
        }
        Ok(())
    }
}

impl Drop for Cuda {
    /// Nothing is freed before this, so what is in use now is the peak.
    fn drop(&mut self) {
        for (gpu, device) in self.devices.iter().enumerate() {
            let taken = device.context.free_bytes().map_or(0, |free| device.free_before.saturating_sub(free));
            tracing::debug!("the card of gpu{gpu} has {} MiB less free than before it was loaded", taken >> 20);
        }
    }
}

impl Gpus for Cuda {
    fn write(&mut self, gpu: usize, buffer: BufferId, offset: usize, bytes: &[u8]) -> Result {
        self.devices[gpu].write(buffer, offset, bytes)
    }

    fn write_many(&mut self, Place { gpu, buffer, range }: Place, bytes: &[u8], crew: &Crew<'_>) -> Result {
        self.devices[gpu].write_many(buffer, range.start, bytes, crew)
    }

    fn clear(&mut self, Place { gpu, buffer, range }: Place) -> Result {
        self.devices[gpu].clear(buffer, range)
    }

    fn read(&mut self, gpu: usize, buffer: BufferId, range: Range<usize>) -> Result<Vec<u8>> {
        self.devices[gpu].read(Lane::Compute, buffer, range)
    }

    fn tap(&mut self) -> Result<Option<Arc<Mutex<dyn Tap>>>> {
        self.devices.iter().try_for_each(Device::finish)?;
        Ok(Some(self.tap.clone()))
    }

    fn reaches(&self, loaded: &Loaded, gpu: usize, weights: Slice) -> bool {
        loaded.weights.address_on(gpu, weights).is_some()
    }

    fn is_recorded(&self, schedule: usize) -> bool {
        schedule < self.recordings.len()
    }

    fn replay(&mut self, loaded: &Loaded, schedule: usize, crew: &Crew<'_>) -> Result {
        self.playing = Some(schedule);
        self.launcher(loaded).launch(&self.recordings[schedule], None, crew)
    }

    fn submit(&mut self, loaded: &Loaded, step: &Step, fill: Fill, crew: &Crew<'_>) -> Result {
        match (self.playing, &step.action) {
            (Some(schedule), &Action::Signal(flag)) => {
                return self.launcher(loaded).launch(&self.recordings[schedule], Some(flag), crew);
            }
            (Some(_), &Action::Wait(flag)) => return self.await_flag(flag),
            _ => {}
        }
        match (step.queue, &step.action) {
            (queue, &Action::Signal(flag)) => {
                self.signallers[flag.0] = queue.gpu();
                if let Queue::Gpu(gpu, lane) = queue {
                    self.devices[gpu].stream(lane).signal(&self.devices[gpu].events[flag.0])?;
                    self.devices[gpu].flush()?;
                }
            }
            // A signal of the host is already in the past, since the steps come in a valid order.
            (queue, &Action::Wait(flag)) => {
                match (queue, self.signallers[flag.0].map(|gpu| &self.devices[gpu].events[flag.0])) {
                    (_, None) => {}
                    (Queue::Host, Some(event)) => {
                        self.devices.iter().try_for_each(Device::flush).and_then(|()| event.wait())?
                    }
                    (Queue::Gpu(gpu, lane), Some(event)) => self.devices[gpu].stream(lane).wait(event)?,
                }
            }
            (Queue::Gpu(gpu, lane), work) => self.devices[gpu].work(loaded, lane, work, fill, Some(crew))?,
            (Queue::Host, _) => return Err("the host's work was given to a GPU".into()),
        }
        Ok(())
    }

    fn finish(&mut self, _: bool) -> Result {
        let finished: Vec<Result> = self.devices.iter().map(Device::finish).collect();
        self.flags.clear();
        self.playing = None;
        finished.into_iter().collect()
    }
}
