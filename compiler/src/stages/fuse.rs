//! Strings the operations between stages into chains, and lets a stage add to a value in place of a chain.

use models::graph::{Entry, Op, Pointwise, ValueId};

use super::{Chain, Link, Operand, Staged, Work, unsupported};
use crate::CompileError;

/// How a value is read. A chain goes on through one that only it reads.
#[derive(Clone, Copy, PartialEq)]
enum Use {
    Never,
    Once,
    /// By several links, or in part.
    Often,
    /// As the input of a stage, or as the result.
    Whole,
}

pub(super) fn fuse(staged: &mut Staged<'_>) -> Result<(), CompileError> {
    let (graph, entry) = (staged.graph, staged.entry);
    let mut uses = vec![Use::Never; entry.nodes.len()];
    let last = ValueId(entry.nodes.len() - 1);
    staged.stages.iter().flat_map(|stage| stage.operands()).chain([last]).for_each(|value| uses[value.0] = Use::Whole);
    for (value, node) in entry.values().rev().filter(|(_, node)| is_rowwise(&node.op)) {
        let is_needed = uses[value.0] != Use::Never;
        for input in node.inputs.iter().filter(|_| is_needed) {
            uses[input.0] = match uses[input.0] {
                Use::Never if slice_start(&node.op).is_none() => Use::Once,
                Use::Whole => Use::Whole,
                _ => Use::Often,
            };
        }
    }
    let mut chains = vec![];
    for (value, node) in entry.values().rev().filter(|(_, node)| is_rowwise(&node.op)) {
        if uses[value.0] == Use::Whole || uses[value.0] != Use::Never && slice_start(&node.op).is_none() {
            chains.push(chain_to(staged, value, &mut uses));
        }
    }
    for chain in chains.into_iter().rev() {
        let before = staged.stages.iter_mut().rfind(|stage| stage.result < chain.result);
        before.map_or(&mut staged.opening, |stage| &mut stage.after).push(chain);
    }
    if graph.task.is_generating() {
        check_head(staged, last)?;
    }
    fuse_sums(staged);
    Ok(())
}

fn is_rowwise(op: &Op) -> bool {
    matches!(op, Op::Norm(_) | Op::Map(_))
}

fn slice_start(op: &Op) -> Option<usize> {
    if let Op::Map(Pointwise::Slice { start, .. }) = op { Some(*start) } else { None }
}

fn operand(entry: &Entry, value: ValueId) -> Operand {
    let node = entry.node(value);
    slice_start(&node.op).map_or(Operand { value, start: 0 }, |start| {
        let whole = operand(entry, node.inputs[0]);
        Operand { start: whole.start + start, ..whole }
    })
}

/// The longest chain that ends in a value. Those within it are then never read.
fn chain_to(Staged { graph, entry, widths, .. }: &Staged<'_>, result: ValueId, uses: &mut [Use]) -> Chain {
    let (mut value, mut links, mut norm_run) = (result, vec![], None);
    loop {
        let node = entry.node(value);
        let (link, next) = match (&node.op, &node.inputs[..]) {
            _ if slice_start(&node.op).is_some() || value != result && uses[value.0] != Use::Once => break,
            // A chain has one width, but for its source.
            _ if matches!(links.last(), Some(Link::Map(Pointwise::Repeat(_), _))) => break,
            // One kernel's norms have one width.
            (&Op::Norm(norm), &[x]) if norm_run.is_none_or(|run| run == graph.tensor(norm.weight).cols) => {
                norm_run = Some(graph.tensor(norm.weight).cols);
                (Link::Norm(norm), x)
            }
            (&Op::Map(map @ Pointwise::NormEach { run, .. }), &[x]) => match norm_run.replace(run) {
                Some(other) if other != run => break,
                _ => (Link::Map(map, None), x),
            },
            (Op::Map(Pointwise::Centre), &[x]) => match norm_run.replace(widths[x.0]) {
                Some(other) if other != widths[x.0] => break,
                _ => (Link::Map(Pointwise::Centre, None), x),
            },
            (Op::Map(Pointwise::Add), &[x, y]) => (Link::Map(Pointwise::Add, Some(operand(entry, x.min(y)))), x.max(y)),
            (&Op::Map(map), &[x, ref other @ ..]) => (Link::Map(map, other.first().map(|&y| operand(entry, y))), x),
            _ => break,
        };
        uses[value.0] = Use::Never;
        links.push(link);
        value = next;
    }
    links.reverse();
    Chain { source: operand(entry, value), links, result }
}

fn check_head(staged: &Staged<'_>, last: ValueId) -> Result<(), CompileError> {
    let is_alone = |link: &Link| matches!(link, Link::Map(Pointwise::Scale(_) | Pointwise::SoftCap(_), _));
    let is_head = staged.stages.last().is_some_and(|head| {
        let is_ending = match &head.after[..] {
            [] => head.result == last,
            [chain] => chain.source.value == head.result && chain.result == last && chain.links.iter().all(is_alone),
            _ => false,
        };
        is_ending && matches!(head.work, Work::Product(_)) && staged.width(head.result) == staged.width(last)
    });
    is_head.then_some(()).ok_or_else(|| unsupported(staged.graph.layer_count() - 1, "no product gives the logits"))
}

/// Goes backward, so that it knows which values are still to be read.
fn fuse_sums(staged: &mut Staged<'_>) {
    let mut is_read = vec![false; staged.widths.len()];
    for stage in staged.stages.iter_mut().rev() {
        stage.after.iter().skip(1).flat_map(Chain::operands).for_each(|value| is_read[value.0] = true);
        if let Some(first) = stage.after.first_mut() {
            let is_last_use = |value: ValueId| {
                let is_whole = staged.widths[value.0] == staged.widths[first.result.0];
                is_whole && !is_read[value.0] && first.operands().filter(|&other| other == value).count() == 1
            };
            if let Some(&Link::Map(Pointwise::Add, Some(Operand { value: onto, .. }))) = first.links.first()
                && first.source.value == stage.result
                && !matches!(stage.work, Work::Blend(_) | Work::Mix(..) | Work::Merge(_))
                && is_last_use(onto)
                && is_last_use(stage.result)
            {
                stage.onto = Some(onto);
                first.links.remove(0);
            }
            first.operands().for_each(|value| is_read[value.0] = true);
            if stage.onto.is_some() && first.links.is_empty() {
                stage.result = stage.after.remove(0).result;
            }
        }
        stage.operands().for_each(|value| is_read[value.0] = true);
    }
}
