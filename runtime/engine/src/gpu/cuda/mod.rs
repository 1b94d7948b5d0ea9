//! Runs schedules on NVIDIA cards, with both lowerings of hand-offs.

mod device;
mod driver;
mod flags;
mod gauge;
mod management;
mod probe;
mod recording;
mod stages;
mod tap;
mod trial;

use std::ops::Range;
use std::sync::{Arc, Mutex};

use artifact::{Action, Artifact, BufferId, ByteSize, Contents, Flag, Home, Lane, Queue, Slice, Step};
use device::Device;
use driver::{Pin, Result};
use flags::Flags;
pub(crate) use gauge::Gauges;
pub use probe::cards;
use recording::{Launcher, Recording};
use tap::CudaTap;
pub use trial::try_hand_off;

use super::{Card, Fill, Gpus, Tap};
use crate::loaded::Loaded;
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
        artifact: &Artifact,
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
        cuda.pin(loaded)?;
        if !decodes_from_pinned_memory(loaded) {
            tracing::warn!("decoding reads those weights too, so it may be faster when compiled with --no-stream");
        } else if hand_off == HandOff::Flags && cuda.flags_arrive() {
            cuda.recordings = cuda.launcher(loaded).record().map_err(LoadError::Device)?;
        }
        Ok(cuda)
    }

    fn flags_arrive(&self) -> bool {
        let arrives = |device: &Device| trial::on(&device.context)?.ok_or("the driver holds them back".to_owned());
        let outcome = self.devices.iter().try_for_each(|device| arrives(device).map(drop));
        let warn = |why: &String| tracing::warn!("a card's signals do not arrive ({why}), so decoding is slower");
        outcome.inspect_err(warn).is_ok()
    }

    /// Pins the buffers that GPUs copy from and to. Weights that cannot be pinned stay in their file.
    fn pin(&mut self, loaded: &mut Loaded) -> std::result::Result<(), LoadError> {
        for id in loaded.program.buffers_at(Home::Pinned).collect::<Vec<_>>() {
            let (buffer, len_bytes) = (loaded.program.buffer(id), loaded.program.buffer_bytes(id, loaded.capacity));
            let (is_weights, size) = (buffer.contents == Contents::Section, ByteSize(len_bytes as u64));
            let pinned = if loaded.host.is_mapped(id) {
                Err("too little host memory is free, or POWERINFER_PIN_LIMIT is lower".to_owned())
            } else {
                // SAFETY: the buffer is anonymous memory, and the engine drops its GPUs before its host memory.
                unsafe { Pin::new(&self.devices[0].context, loaded.host.address(id, &(0..len_bytes)), len_bytes) }
            };
            match pinned {
                Ok(pin) => {
                    self.devices
                        .iter_mut()
                        .try_for_each(|d| d.attach(id, &pin, len_bytes))
                        .map_err(LoadError::Device)?;
                    self.pins.push(pin);
                }
                Err(why) if is_weights => {
                    let limit = if system::has_wddm() { " Windows pins about half of RAM at most." } else { "" };
                    tracing::warn!(
                        "cannot pin {size} of cold weights: {why}.{limit} They will cross the link through a staging buffer, \
                         a fraction as fast and not while the CPU computes."
                    );
                    loaded.host.return_to_file(id, &buffer.name)?;
                }
                Err(why) => return Err(LoadError::Device(why)),
            }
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

/// A graph cannot read weights that stay in their file. With `--no-stream`, only prefill does.
fn decodes_from_pinned_memory(loaded: &Loaded) -> bool {
    let decoding = loaded.program.schedules.iter().filter(|schedule| !schedule.head.is_empty());
    let is_in_file =
        |slice: &Slice| loaded.program.buffer(slice.buffer).home == Home::Pinned && loaded.host.is_mapped(slice.buffer);
    let on_gpus = decoding.flat_map(|schedule| schedule.body.iter().chain(&schedule.head));
    !on_gpus.filter(|step| step.queue != Queue::Host).any(|step| match &step.action {
        Action::Copy { from, .. } | Action::Gather { from, .. } => is_in_file(from),
        Action::Run { args, .. } => args.iter().any(is_in_file),
        Action::Signal(_) | Action::Wait(_) | Action::Wave(_) | Action::ForLogits(_) => false,
    })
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

    fn read(&mut self, gpu: usize, buffer: BufferId, range: Range<usize>) -> Result<Vec<u8>> {
        self.devices[gpu].read(Lane::Compute, buffer, range)
    }

    fn tap(&mut self) -> Result<Option<Arc<Mutex<dyn Tap>>>> {
        self.devices.iter().try_for_each(Device::finish)?;
        Ok(Some(self.tap.clone()))
    }

    fn is_recorded(&self, schedule: usize) -> bool {
        schedule < self.recordings.len()
    }

    fn replay(&mut self, loaded: &Loaded, schedule: usize) -> Result {
        self.playing = Some(schedule);
        self.launcher(loaded).launch(&self.recordings[schedule], None)
    }

    fn submit(&mut self, loaded: &Loaded, step: &Step, fill: Fill) -> Result {
        match (self.playing, &step.action) {
            (Some(schedule), &Action::Signal(flag)) => {
                return self.launcher(loaded).launch(&self.recordings[schedule], Some(flag));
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
            (Queue::Gpu(gpu, lane), work) => self.devices[gpu].work(loaded, lane, work, fill)?,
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
