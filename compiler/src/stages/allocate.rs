//! Gives each value a buffer for as long as it lives. Values of one width take turns in the same ones.

use models::graph::{Op, ValueId};

use super::{Chain, Staged, Work};

/// The making of a value.
struct Event {
    reads: Vec<ValueId>,
    /// Those among them whose buffer the result may take, if this is their last use.
    overwrites: Vec<ValueId>,
    result: ValueId,
    /// Whether it must take one.
    is_in_place: bool,
    segment: usize,
}

pub(super) fn allocate(staged: &mut Staged<'_>) {
    let of_chain = |chain: &Chain, segment: usize| Event {
        reads: chain.operands().collect(),
        overwrites: chain.operands().collect(),
        result: chain.result,
        is_in_place: false,
        segment,
    };
    let given = staged.lookups.iter().map(|&(_, result)| result).chain(staged.entry.state());
    let given = given.chain(staged.grams.iter().map(|&(_, result)| result));
    let placed = staged.entry.values().filter(|(_, node)| matches!(node.op, Op::Patches | Op::Place(_)));
    let given = given.chain(placed.map(|(result, _)| result));
    let given = given.map(|result| Event { reads: vec![], overwrites: vec![], result, is_in_place: false, segment: 0 });
    let mut events: Vec<Event> = given.chain(staged.opening.iter().map(|chain| of_chain(chain, 0))).collect();
    let (body, head) = staged.stages.split_at(staged.stages.len() - usize::from(staged.graph.task.is_generating()));
    // The last segment in which each value is read.
    let mut last_segment = vec![0; staged.widths.len()];
    for (index, stage) in body.iter().enumerate() {
        let [_, segment] = staged.segments.get(index).copied().unwrap_or_default();
        let (reads, overwrites) = (stage.operands().collect(), Vec::from_iter(stage.onto));
        events.push(Event { reads, overwrites, result: stage.result, is_in_place: stage.onto.is_some(), segment });
        events.extend(stage.after.iter().map(|chain| of_chain(chain, segment)));
    }
    let mut last_use = vec![0; staged.widths.len()];
    for (time, event) in events.iter().enumerate() {
        event.reads.iter().for_each(|value| (last_use[value.0], last_segment[value.0]) = (time, event.segment));
    }
    for (stage, &[start, _]) in body.iter().zip(&staged.segments) {
        if let Work::Mix(_, stored) = stage.work {
            stored.iter().for_each(|value| last_segment[value.0] = start);
        }
    }
    let results = head.iter().flat_map(|head| head.operands()).chain([ValueId(staged.widths.len() - 1)]);
    results.for_each(|value| last_use[value.0] = events.len());

    staged.buffer_of = vec![None; staged.widths.len()];
    // For each buffer, the last use of its latest value.
    let mut busy_until: Vec<usize> = vec![];
    for (time, Event { overwrites, result, is_in_place, segment, .. }) in events.into_iter().enumerate() {
        let (width, is_lasting) = (staged.widths[result.0], last_segment[result.0] > segment);
        let dying = overwrites.into_iter().filter(|value| last_use[value.0] == time);
        let free = (0..busy_until.len()).filter(|&buffer| busy_until[buffer] < time);
        let mut candidates = dying.filter_map(|value| staged.buffer_of[value.0]).chain(free);
        let suits = |&buffer: &usize| {
            staged.buffers[buffer].1 == width && (is_in_place || staged.is_lasting[buffer] == is_lasting)
        };
        let buffer = candidates.find(suits).unwrap_or(busy_until.len());
        if buffer == busy_until.len() {
            staged.buffers.push((format!("{}value{buffer}", staged.prefix), width));
            staged.is_lasting.push(false);
            busy_until.push(0);
        }
        staged.is_lasting[buffer] |= is_lasting;
        busy_until[buffer] = last_use[result.0];
        staged.buffer_of[result.0] = Some(buffer);
    }
}
