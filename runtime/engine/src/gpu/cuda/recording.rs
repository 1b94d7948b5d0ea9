//! Records the stages of decoding as graphs, and launches them.

use std::collections::HashMap;

use artifact::{Action, Flag, Lane, Schedule, Step};

use super::device::Device;
use super::driver::{Graph, Result};
use super::flags::Flags;
use super::stages::{self, Launch, Order};
use crate::cpu::Crew;
use crate::gpu::Fill;
use crate::loaded::Loaded;

/// For each GPU. A graph takes about 0.1 MiB of its memory, however short, out of what a plan leaves to the driver.
const MOST_GRAPHS: usize = 192;
/// The same where there are several, whose plans have less to spare.
const MOST_GRAPHS_OF_SEVERAL: usize = 80;
/// Fewer steps are launched as quickly one by one.
const LEAST_GRAPH_STEPS: usize = 6;

/// Launches that one graph, on this lane, can stand for.
struct Piece {
    gpu: usize,
    lane: Lane,
    launches: Vec<Launch>,
    graph: Option<Graph>,
}

/// A schedule's pieces that follow each signal of the host, or else the start of the step.
pub(super) struct Recording(HashMap<Option<Flag>, Vec<Piece>>);

/// What steps are launched on.
#[derive(Clone, Copy)]
pub(super) struct Launcher<'a> {
    pub loaded: &'a Loaded,
    pub devices: &'a [Device],
    pub flags: &'a Flags,
}

impl Piece {
    fn actions(&self) -> impl Iterator<Item = &Action> {
        self.launches.iter().flat_map(|launch| if let Order::Run(run) = &launch.order { &run[..] } else { &[] })
    }

    fn steps(&self) -> usize {
        self.actions().count()
    }
}

impl Recording {
    /// With no graphs yet. A piece is a whole stage where that can be, and otherwise one launch.
    fn new(schedule: &Schedule) -> Self {
        let steps: Vec<&Step> = schedule.body.iter().chain(&schedule.head).collect();
        let stages = stages::cut(&steps);
        let are_closed = stages.values().all(|stage| stages::is_closed(stage));
        let pieces = |stage: Vec<Launch>| {
            let piece = |launches: &[Launch]| Piece {
                gpu: launches[0].gpu,
                lane: if are_closed { Lane::Compute } else { launches[0].lane },
                launches: launches.to_vec(),
                graph: None,
            };
            stage.chunk_by(|_, _| are_closed).map(piece).collect()
        };
        Self(stages.into_iter().map(|(after, stage)| (after, pieces(stage))).collect())
    }
}

impl Launcher<'_> {
    /// One recording for each schedule of decoding. The pieces that gain most become graphs.
    pub fn record(self) -> Result<Vec<Recording>> {
        let decoding = || self.loaded.program.schedules.iter().filter(|schedule| !schedule.head.is_empty());
        let mut recordings: Vec<Recording> = decoding().map(Recording::new).collect();
        let most = if self.devices.len() == 1 { MOST_GRAPHS } else { MOST_GRAPHS_OF_SEVERAL };
        for (gpu, device) in self.devices.iter().enumerate() {
            let mut candidates = Vec::new();
            for (schedule, recording) in decoding().zip(&mut recordings) {
                let pieces = recording.0.values_mut().flatten();
                let long = pieces.filter(|piece| piece.gpu == gpu && piece.steps() >= LEAST_GRAPH_STEPS);
                let long = long.filter(|piece| !piece.actions().any(|action| device.needs_host(self.loaded, action)));
                // A graph saves a launch for each step, which counts for less where more rows make the steps longer.
                candidates.extend(long.map(|piece| (piece.steps() as f64 / schedule.rows as f64, piece)));
            }
            tracing::debug!("gpu{gpu} has {} runs of steps, of which up to {most} are graphs", candidates.len());
            candidates.sort_by(|a, b| b.0.total_cmp(&a.0));
            for (_, piece) in candidates.into_iter().take(most) {
                piece.graph = device.stream(piece.lane).record(|| self.queue(&piece.launches, None))?;
                if piece.graph.is_none() {
                    tracing::warn!(
                        "gpu{gpu} is too full to record all its steps, so decoding is slower; free some of its memory"
                    );
                    break;
                }
            }
        }
        Ok(recordings)
    }

    /// Gives the GPUs the stage that follows a signal of the host, or else the start of the step.
    pub fn launch(self, recording: &Recording, after: Option<Flag>, crew: &Crew<'_>) -> Result {
        recording.0[&after].iter().try_for_each(|piece| match &piece.graph {
            // SAFETY: the graph holds a checked schedule's steps, and all their buffers live as long as it does. What
            // they wait for has been signalled by the host, or comes before them in the graph or on its stream.
            Some(graph) => unsafe { self.devices[piece.gpu].stream(piece.lane).replay(graph) },
            None => self.queue(&piece.launches, Some(crew)),
        })?;
        self.devices.iter().try_for_each(Device::flush)
    }

    fn queue(self, launches: &[Launch], crew: Option<&Crew<'_>>) -> Result {
        launches.iter().try_for_each(|&Launch { gpu, lane, ref order }| {
            let device = &self.devices[gpu];
            match *order {
                Order::Run(ref run) => run.iter().try_for_each(|action| match *action {
                    Action::Signal(flag) => device.set_flag(lane, self.flags.address_on(&device.context, flag)?),
                    _ => device.work(self.loaded, lane, action, Fill::ALL, crew),
                }),
                Order::Signal(flag) => device.stream(lane).signal(&device.events[flag.0]),
                Order::Wait(from, flag) => device.stream(lane).wait(&self.devices[from].events[flag.0]),
            }
        })
    }
}
