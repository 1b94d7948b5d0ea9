//! One GPU's kernels, and the commands that each of its steps comes to.

use std::sync::Arc;

use artifact::{Action, ByteSize, Dialect, GpuKernel, Slice};
use kernels_ir::Extent;
use rayon::prelude::*;

use super::Result;
use super::buffers::Buffers;
use super::commands::{Command, Work};
use super::context::Context;
use super::memory::{Chunks, Piece};
use super::pipeline::{CONSTANTS, Pipeline};
use crate::loaded::Loaded;

/// Enough workgroups to keep any link full, and few enough to leave the card to the kernels that run meanwhile.
const GATHER_GROUPS: u32 = 32;

pub(super) struct Kernels {
    gpu: usize,
    dialect: Dialect,
    pipelines: Vec<Pipeline>,
    gather: Pipeline,
}

impl Kernels {
    /// The driver compiles the SPIR-V here, which takes a while until its own cache has it.
    pub fn compile(context: &Arc<Context>, loaded: &Loaded, gpu: usize) -> Result<Self> {
        let (code, limits) = (&loaded.program.gpus[gpu], &context.physical.limits);
        let dialect = code.dialect.filter(|dialect| context.dialect.covers(dialect));
        let dialect = dialect.ok_or("the device cannot run the artifact's kernels")?;
        let compile = |GpuKernel { ir, spirv, .. }: &GpuKernel| {
            let bindings =
                ir.params.iter().map(|param| dialect.windows(param.extent, loaded.program.capacity) as u32).sum();
            let grid = ir.shape.grid.into_iter().zip(limits.max_compute_work_group_count);
            let mut needs = vec![
                ("bindings", bindings, limits.max_per_stage_descriptor_storage_buffers),
                (
                    "threads",
                    ir.shape.threads,
                    limits.max_compute_work_group_invocations.min(limits.max_compute_work_group_size[0]),
                ),
            ];
            needs.extend(grid.map(|(count, most)| ("workgroups", count, most)));
            if let Some((what, count, most)) = needs.into_iter().find(|(_, count, most)| count > most) {
                return Err(format!(
                    "kernel {:?} takes {count} {what}, and the device allows {most}; use a smaller model or --target cpu",
                    ir.name
                ));
            }
            // SAFETY: an artifact's code is trusted as a program is, and the device covers its dialect and its limits.
            unsafe { Pipeline::new(context, spirv, bindings) }.map_err(|why| format!("kernel {:?}: {why}", ir.name))
        };
        let pipelines = code.kernels.par_iter().with_max_len(1).map(compile).collect::<Result<_>>()?;
        // SAFETY: likewise.
        Ok(Self { gpu, dialect, pipelines, gather: unsafe { Pipeline::new(context, &code.gather, 3)? } })
    }

    /// Gives nothing for a hand-off, or for a step with host memory that the device cannot reach.
    pub fn prepare(&mut self, loaded: &Loaded, buffers: &Buffers, action: &Action) -> Result<Option<Work>> {
        let window_bytes = self.dialect.binding_bytes as usize;
        let pieces = |slice: Slice, most| {
            let range = loaded.locate(slice);
            buffers.chunks(slice.buffer).filter(|chunks| chunks.covers(&range)).map(|chunks| chunks.pieces(range, most))
        };
        let mut commands = vec![];
        let accesses = match *action {
            Action::Run { kernel, ref args } => {
                let (ir, mut bound) = (&loaded.program.gpus[self.gpu].kernels[kernel].ir, vec![]);
                for (param, &arg) in ir.params.iter().zip(args) {
                    let chunks = buffers.chunks(arg.buffer).ok_or("a kernel's buffer is out of reach")?;
                    bound.extend(self.windows(loaded, chunks, arg, param.extent)?);
                }
                commands.push(launch(&mut self.pipelines[kernel], &bound, ir.shape.grid, None)?);
                args.iter().zip(&ir.params).map(|(&arg, param)| (arg, param.written)).collect()
            }
            // Commands are recorded for any number of rows, so they copy all.
            Action::Copy { from, to, .. } => {
                let Some((sources, sinks)) = pieces(from, usize::MAX).zip(pieces(to, usize::MAX)) else {
                    return Ok(None);
                };
                commands = Command::copies(&sources, &sinks);
                vec![(from, false), (to, true)]
            }
            Action::Gather { list, from, to, item_bytes, .. } => {
                let Some((sources, sinks)) = pieces(from, window_bytes).zip(pieces(to, window_bytes)) else {
                    return Ok(None);
                };
                let Some(&[entries]) = pieces(list, window_bytes).as_deref() else {
                    return Err("a gather's list is larger than a binding".into());
                };
                for (source, sink) in sources.iter().flat_map(|&source| sinks.iter().map(move |&sink| (source, sink))) {
                    let bytes = [item_bytes as usize, source.start, source.len_bytes, sink.start, sink.len_bytes];
                    let constants = Some(bytes.map(|bytes| (bytes / 16) as u32));
                    commands.push(launch(
                        &mut self.gather,
                        &[entries, source, sink],
                        [GATHER_GROUPS, 1, 1],
                        constants,
                    )?);
                }
                vec![(list, false), (from, false), (to, true)]
            }
            _ => return Ok(None),
        };
        Ok(Some(Work { commands, accesses }))
    }

    /// A piece for each of a parameter's bindings.
    fn windows(&self, loaded: &Loaded, chunks: &Chunks, arg: Slice, extent: Extent) -> Result<Vec<Piece>> {
        let count = self.dialect.windows(extent, loaded.program.capacity);
        let mut windows = chunks.pieces(loaded.locate(arg), self.dialect.binding_bytes as usize);
        if self.dialect.windows(extent, loaded.capacity) > count {
            let reach = ByteSize(count as u64 * self.dialect.binding_bytes);
            return Err(format!(
                "its kernels reach {reach} of a layer's cache or state; lower --ctx or --parallel, or compile it again with them"
            ));
        }
        windows.resize(count, windows.first().copied().unwrap_or(chunks.anywhere()));
        Ok(windows)
    }
}

fn launch(
    pipeline: &mut Pipeline,
    pieces: &[Piece],
    grid: [u32; 3],
    constants: Option<[u32; CONSTANTS]>,
) -> Result<Command> {
    Ok(Command::Launch {
        set: pipeline.bind(pieces)?,
        pipeline: pipeline.handle,
        layout: pipeline.layout,
        grid,
        constants,
    })
}
