//! Lets devices use the host's buffers in place.
//!
//! AMD's kernel driver walks every page of each imported allocation that a submission lists, and Mesa lists all of a
//! device's allocations in each. So there the driver allocates the memory, and the host moves into it.

use std::ops::Range;
use std::sync::Arc;

use artifact::{Artifact, BufferId, ByteSize, Contents, Home};

use super::Result;
use super::context::Context;
use super::memory::{Allocation, Chunks, Kind, chunk_bytes, cut};
use crate::host::Part;
use crate::loaded::Loaded;
use crate::{LoadError, Pinning};

/// Parts start at multiples of this, so that weights keep the alignment that the compiler gave them.
const ALIGNMENT: usize = 128;

/// Some bytes of a buffer, and the GPU that uses them, if any does.
#[derive(Clone, Debug, PartialEq)]
struct Use {
    range: Range<usize>,
    gpu: Option<usize>,
}

/// For each GPU, what it reaches of each of the program's buffers. The host stages the rest.
pub(super) fn pin(
    artifact: &Artifact,
    loaded: &mut Loaded,
    contexts: &[Arc<Context>],
    pinning: Option<Pinning>,
) -> std::result::Result<Vec<Vec<Option<Chunks>>>, LoadError> {
    let all_import_well = contexts.iter().all(|context| context.physical.imports_well());
    let pinning = pinning.unwrap_or(if all_import_well { Pinning::Import } else { Pinning::Allocate });
    let nothing = || loaded.program.buffers.iter().map(|_| None).collect::<Vec<_>>();
    let mut reachable: Vec<_> = contexts.iter().map(|_| nothing()).collect();
    for id in loaded.program.buffers_at(Home::Pinned).collect::<Vec<_>>() {
        let buffer = loaded.program.buffer(id).clone();
        let is_weights = buffer.contents == Contents::Section;
        if is_weights && !loaded.weights.is_whole() {
            continue;
        }
        let uses = uses_of(loaded, id);
        let users: Vec<usize> = (0..contexts.len()).filter(|&gpu| uses.iter().any(|u| u.gpu == Some(gpu))).collect();
        let whole = 0..loaded.program.buffer_bytes(id, loaded.capacity);
        let lent = match (pinning, &users[..]) {
            _ if loaded.host.is_mapped(id) => {
                Some(Err("too little host memory is free, or POWERINFER_PIN_LIMIT is lower".to_owned()))
            }
            (Pinning::Allocate, &[first, ..]) if is_weights => {
                // There may be no room for the weights twice.
                loaded.host.return_to_file(id, &buffer.name)?;
                let parts = divide(whole.end, chunk_bytes(&loaded.program, first), uses.clone());
                let lent = lend(loaded, id, contexts, &parts, first);
                if lent.is_ok() {
                    artifact.release(artifact.section_again(&buffer.name)?);
                }
                Some(lent)
            }
            (Pinning::Allocate, &[only]) => Some(lend(loaded, id, contexts, &[Use { range: whole, gpu: None }], only)),
            // Rows that pass between two GPUs are few, and no driver can use another's memory.
            _ => None,
        };
        for gpu in users {
            let chunks = match &lent {
                Some(lent) => lent.as_ref().map(|chunks| chunks[gpu].clone()).map_err(String::clone),
                None => import(loaded, id, &contexts[gpu], gpu),
            };
            let own = || uses.iter().filter(|used| used.gpu == Some(gpu));
            let why = match &chunks {
                Ok(chunks) if own().all(|used| chunks.covers(&used.range)) => None,
                Ok(_) => Some("another GPU's driver holds some of them"),
                Err(why) => Some(why.as_str()),
            };
            match why {
                Some(why) if is_weights => tracing::warn!(
                    "gpu{gpu} cannot read {} of cold weights in place: {why}. The CPU computes such experts, and \
                     all else crosses the link through a staging buffer, a fraction as fast. Decoding may be faster when \
                     compiled with --no-stream.",
                    ByteSize(buffer.len_bytes)
                ),
                Some(why) => tracing::debug!("gpu{gpu} reaches {} through a staging buffer: {why}", buffer.name),
                None if lent.is_some() => tracing::debug!("gpu{gpu}'s driver has allocated {}", buffer.name),
                None => tracing::debug!("gpu{gpu} has imported {}", buffer.name),
            }
            reachable[gpu][id.0] = chunks.ok();
        }
    }
    Ok(reachable)
}

fn uses_of(loaded: &Loaded, id: BufferId) -> Vec<Use> {
    let program = &loaded.program;
    let mut slices: Vec<_> = program.probes.iter().map(|probe| (probe.slice, None)).collect();
    let logits = program.logits.iter().flat_map(|logits| logits.peaks.into_iter().chain([logits.buffer]));
    slices.extend(logits.map(|buffer| (program.whole(buffer), None)));
    let guesses = program.drafting.iter().flat_map(|drafting| &drafting.guesses);
    slices.extend(guesses.flat_map(|guess| [(guess.orders, None), (guess.picks, None)]));
    for step in program.steps() {
        let used = step.action.slices();
        slices.extend(used.iter().map(|&slice| (slice, step.queue.gpu())));
    }
    slices.retain(|(slice, _)| slice.buffer == id);
    slices.into_iter().map(|(slice, gpu)| Use { range: loaded.locate(slice), gpu }).collect()
}

/// Divides a buffer into parts of up to `most_bytes`, each for one GPU. No use is divided, so a part may be larger.
fn divide(len_bytes: usize, most_bytes: usize, mut uses: Vec<Use>) -> Vec<Use> {
    uses.iter_mut().for_each(|used| used.range.start -= used.range.start % ALIGNMENT);
    uses.sort_by_key(|used| used.range.start);
    uses.dedup_by(|next, group| {
        let overlaps = next.range.start < group.range.end;
        if overlaps {
            group.range.end = group.range.end.max(next.range.end);
            group.gpu = group.gpu.or(next.gpu);
        }
        overlaps
    });
    let mut parts = vec![];
    let mut part = Use { range: 0..len_bytes, gpu: None };
    for Use { range, gpu } in uses {
        let is_of_another = part.gpu.zip(gpu).is_some_and(|(ours, theirs)| ours != theirs);
        if range.start > part.range.start && (is_of_another || range.end - part.range.start > most_bytes) {
            parts.push(Use { range: part.range.start..range.start, gpu: part.gpu });
            part = Use { range: range.start..len_bytes, gpu: None };
        }
        part.gpu = part.gpu.or(gpu);
    }
    parts.push(part);
    parts
}

/// Moves a buffer into memory that drivers allocate, and gives each GPU's share. After a failure it has not moved.
fn lend(
    loaded: &mut Loaded,
    id: BufferId,
    contexts: &[Arc<Context>],
    parts: &[Use],
    default_gpu: usize,
) -> Result<Vec<Chunks>> {
    let lender = |part: &Use| part.gpu.unwrap_or(default_gpu);
    for (gpu, context) in contexts.iter().enumerate() {
        // A driver may grant more than this, and then fail to submit.
        let most = ByteSize(Allocation::lent_heap_bytes(context) / 10 * 9);
        if parts.iter().filter(|part| lender(part) == gpu).map(|part| part.range.len() as u64).sum::<u64>() > most.0 {
            return Err(format!("gpu{gpu}'s driver allocates at most {most} of host memory"));
        }
    }
    let mut shares = vec![Chunks(vec![]); contexts.len()];
    let mut lent = vec![];
    for part in parts {
        let range = part.range.clone();
        let mut allocation = Allocation::new(&contexts[lender(part)], range.len(), Kind::Lent)?;
        // SAFETY: no device knows the allocation yet, and `&mut Loaded` means that no step is running.
        let (new, old) = unsafe { (allocation.bytes(), loaded.host.bytes(id, range.clone())) };
        let new = new.expect("lent memory is mapped");
        new[..old.len()].copy_from_slice(old);
        let start = new.as_mut_ptr();
        let allocation = Arc::new(allocation);
        shares[lender(part)].0.push((range.clone(), allocation.clone()));
        // SAFETY: the allocation is at least as long as the range, and stays mapped until it is dropped.
        lent.push(unsafe { Part::new(range, start, Box::new(allocation)) });
    }
    loaded.host.replace(id, lent);
    Ok(shares)
}

fn import(loaded: &Loaded, id: BufferId, context: &Arc<Context>, gpu: usize) -> Result<Chunks> {
    let import = |range: Range<usize>| {
        // SAFETY: the buffer is anonymous memory, and the engine drops its GPUs before its host memory.
        let allocation = unsafe { Allocation::import(context, loaded.host.address(id, &range), range.len()) };
        Ok((range, Arc::new(allocation?)))
    };
    let ranges = cut(loaded.program.buffer_bytes(id, loaded.capacity), chunk_bytes(&loaded.program, gpu), vec![]);
    ranges.into_iter().map(import).collect::<Result<_>>().map(Chunks)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn uses(list: &[(Range<usize>, Option<usize>)]) -> Vec<Use> {
        list.iter().cloned().map(|(range, gpu)| Use { range, gpu }).collect()
    }

    #[test]
    fn a_part_has_one_gpu_and_divides_no_use() {
        let used =
            uses(&[(0..100, None), (128..250, Some(0)), (256..500, Some(1)), (300..400, None), (512..600, None)]);
        assert_eq!(divide(600, 1024, used), uses(&[(0..256, Some(0)), (256..600, Some(1))]));

        let used = uses(&[(0..128, Some(0)), (128..400, None), (390..900, Some(0)), (1040..1100, None)]);
        assert_eq!(divide(1100, 256, used), uses(&[(0..128, Some(0)), (128..1024, Some(0)), (1024..1100, None)]));
    }

    #[test]
    fn bytes_that_two_gpus_use_go_to_the_first() {
        assert_eq!(divide(512, 128, uses(&[(0..300, Some(1)), (256..512, Some(0))])), uses(&[(0..512, Some(1))]));
    }
}
