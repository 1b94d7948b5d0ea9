//! Runs schedules on Vulkan devices. The host sequences their hand-offs, so no GPU ever spins.

mod buffers;
mod commands;
mod context;
mod device;
mod gauge;
mod kernels;
mod memory;
mod pinning;
mod pipeline;
mod probe;

use std::collections::HashMap;
use std::ops::Range;

use artifact::{Action, Artifact, BufferId, Flag, Lane, Queue, Slice, Step};
use ash::vk;
use context::Context;
use device::Device;
pub(crate) use gauge::Gauges;
pub use probe::vulkan_cards;

use super::{Card, Fill, Gpus};
use crate::cpu::Crew;
use crate::loaded::Loaded;
use crate::{LoadError, Pinning};

type Result<T = ()> = std::result::Result<T, String>;

fn failed(call: &'static str) -> impl Fn(vk::Result) -> String {
    move |status| format!("{call} failed with {status:?}")
}

pub(super) struct Vulkan {
    devices: Vec<Device>,
    /// For each flag that a GPU has signalled in this run: that GPU, its lane, and the lane's submissions by then.
    signals: HashMap<Flag, (usize, Lane, u64)>,
}

impl Vulkan {
    pub fn load(
        artifact: &std::sync::Arc<Artifact>,
        loaded: &mut Loaded,
        cards: &[Card],
        pinning: Option<Pinning>,
    ) -> std::result::Result<Self, LoadError> {
        let contexts = cards.iter().map(Context::new).collect::<Result<Vec<_>>>().map_err(LoadError::Device)?;
        crate::loaded::tiers::place(artifact, loaded, None)?;
        let pinned = pinning::pin(artifact, loaded, &contexts, pinning)?;
        let load = |(gpu, (context, pinned))| Device::load(artifact, loaded, gpu, context, pinned);
        let devices = contexts.into_iter().zip(pinned).enumerate().map(load);
        Ok(Self { devices: devices.collect::<std::result::Result<_, _>>()?, signals: HashMap::new() })
    }

    fn wait(&mut self, queue: Queue, flag: Flag) -> Result {
        // A signal of the host is already in the past, since the steps come in a valid order.
        let Some(&(signaller, signalling_lane, count)) = self.signals.get(&flag) else { return Ok(()) };
        match queue {
            Queue::Gpu(gpu, lane) if gpu == signaller => self.devices[gpu].hold_until(lane, count),
            // Devices share no semaphore, so the host also waits in another GPU's stead. All work on meanwhile.
            _ => {
                self.devices.iter_mut().try_for_each(Device::flush_all)?;
                self.devices[signaller].wait(signalling_lane, count)
            }
        }
    }
}

impl Gpus for Vulkan {
    fn write(&mut self, gpu: usize, buffer: BufferId, offset: usize, bytes: &[u8]) -> Result {
        self.devices[gpu].write(buffer, offset, bytes)
    }

    fn read(&mut self, gpu: usize, buffer: BufferId, range: Range<usize>) -> Result<Vec<u8>> {
        self.devices[gpu].read(buffer, range)
    }

    fn reaches(&self, loaded: &Loaded, gpu: usize, weights: Slice) -> bool {
        self.devices[gpu].reaches(loaded, weights)
    }

    /// Segments are recorded, but the host must still say when each is due.
    fn is_recorded(&self, _: usize) -> bool {
        false
    }

    fn replay(&mut self, _: &Loaded, schedule: usize, _: &Crew<'_>) -> Result {
        Err(format!("schedule {schedule} is not recorded as a whole"))
    }

    fn submit(&mut self, loaded: &Loaded, step: &Step, fill: Fill, _: &Crew<'_>) -> Result {
        match (step.queue, &step.action) {
            (Queue::Host, Action::Signal(_)) => Ok(()),
            (Queue::Gpu(gpu, lane), &Action::Signal(flag)) => {
                self.devices[gpu].flush(lane).map(|count| _ = self.signals.insert(flag, (gpu, lane, count)))
            }
            (queue, &Action::Wait(flag)) => self.wait(queue, flag),
            (Queue::Gpu(gpu, lane), _) => self.devices[gpu].work(loaded, lane, step, fill),
            (Queue::Host, _) => Err("the host's work was given to a GPU".into()),
        }
    }

    fn finish(&mut self, abandon: bool) -> Result {
        self.signals.clear();
        if abandon {
            self.devices.iter_mut().for_each(Device::abandon);
        }
        let started = self.devices.iter_mut().try_for_each(Device::flush_all);
        let finished: Vec<Result> = self.devices.iter_mut().map(Device::finish).collect();
        started.and(finished.into_iter().collect())
    }
}
