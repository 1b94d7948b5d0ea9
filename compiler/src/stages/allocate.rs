//! Gives each value a buffer for as long as it lives. Values of one width take turns in the same ones.

use models::graph::ValueId;

use super::{Chain, Staged};

/// The making of a value.
struct Event {
    reads: Vec<ValueId>,
    /// Those among them whose buffer the result may take, if this is their last use.
    overwrites: Vec<ValueId>,
    result: ValueId,
}

pub(super) fn allocate(staged: &mut Staged<'_>) {
    let of_chain = |chain: &Chain| Event {
        reads: chain.operands().collect(),
        overwrites: chain.operands().collect(),
        result: chain.result,
    };
    let given = staged.lookups.iter().map(|&(_, result)| result).chain(staged.entry.state());
    let given = given.chain(staged.grams.iter().map(|&(_, result)| result));
    let given = given.map(|result| Event { reads: vec![], overwrites: vec![], result });
    let mut events: Vec<Event> = given.chain(staged.opening.iter().map(of_chain)).collect();
    let (head, body) = staged.stages.split_last().expect("there is a head");
    for stage in body {
        events.push(Event {
            reads: stage.operands().collect(),
            overwrites: Vec::from_iter(stage.onto),
            result: stage.result,
        });
        events.extend(stage.after.iter().map(of_chain));
    }
    let mut last_use = vec![0; staged.widths.len()];
    events.iter().enumerate().for_each(|(time, event)| event.reads.iter().for_each(|value| last_use[value.0] = time));
    head.operands().for_each(|value| last_use[value.0] = events.len());

    staged.buffer_of = vec![None; staged.widths.len()];
    // For each buffer, the last use of its latest value.
    let mut busy_until: Vec<usize> = vec![];
    for (time, Event { overwrites, result, .. }) in events.into_iter().enumerate() {
        let width = staged.widths[result.0];
        let dying = overwrites.into_iter().filter(|value| last_use[value.0] == time);
        let free = (0..busy_until.len()).filter(|&buffer| busy_until[buffer] < time);
        let mut candidates = dying.filter_map(|value| staged.buffer_of[value.0]).chain(free);
        let buffer = candidates.find(|&buffer| staged.buffers[buffer].1 == width).unwrap_or(busy_until.len());
        if buffer == busy_until.len() {
            staged.buffers.push((format!("{}value{buffer}", staged.prefix), width));
            busy_until.push(0);
        }
        busy_until[buffer] = last_use[result.0];
        staged.buffer_of[result.0] = Some(buffer);
    }
}
