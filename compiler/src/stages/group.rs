//! Gathers each operation that has a store or experts with the products around it.

use models::graph::{Entry, Graph, Node, Op, Pointwise, Sight, TensorId, ValueId};

use super::{Core, Experts, Input, Stage, Work, unsupported};
use crate::CompileError;

type Lookups = Vec<(TensorId, ValueId)>;

/// The stages have no chains yet.
pub(super) fn group<'a>(graph: &Graph, entry: &'a Entry) -> Result<(Lookups, Vec<Stage<'a>>), CompileError> {
    let mut readers: Vec<Vec<&Op>> = vec![vec![]; entry.nodes.len()];
    entry.nodes.iter().for_each(|node| node.inputs.iter().for_each(|input| readers[input.0].push(&node.op)));
    let (mut lookups, mut stages) = (vec![], vec![]);
    for (result, node) in entry.values() {
        let feeds_core = readers[result.0].iter().any(|op| has_store(op) || matches!(op, Op::Route(_)));
        let is_placed = match (&node.op, &readers[result.0][..]) {
            (Op::Linear(_), [_]) => true,
            (_, _) if feeds_core => false,
            (Op::Route(_), readers) => matches!(readers, [Op::Mlp(_)]),
            (op, readers) if has_store(op) => matches!(readers, [Op::Linear(_)]),
            (_, readers) => !readers.is_empty() || result.0 + 1 == entry.nodes.len(),
        };
        if !is_placed {
            return Err(unsupported(node.layer, "an operation lacks the products or the readers that it needs"));
        }
        let (input, work) = match (&node.op, &node.inputs[..]) {
            (&Op::Lookup(table), _) => {
                lookups.push((table, result));
                continue;
            }
            (&Op::Linear(output), &[core]) if has_store(&entry.node(core).op) && !feeds_core => {
                mixer(entry, core, output)?
            }
            (&Op::Linear(matrix), &[x]) if !graph.task.is_generating() && !feeds_core => {
                let is_private = readers[x.0].iter().all(|op| matches!(op, Op::Linear(_)));
                (if is_private { encoder_input(entry, x) } else { input_of(entry, x) }, Work::Product(matrix))
            }
            (&Op::Linear(matrix), &[x]) if !feeds_core => (input_of(entry, x), Work::Product(matrix)),
            (Op::Attend(op), &[queries, keys, values]) if op.sight == Sight::Whole => {
                // Its kernels overwrite the queries, and read the others side by side.
                if [queries, keys, values].iter().any(|input| readers[input.0].len() > 1) {
                    return Err(unsupported(node.layer, "something else reads the inputs of attention"));
                }
                (Input::plain(queries), Work::Mix(op, [keys, values]))
            }
            (&Op::Merge(group), &[x]) => (Input::plain(x), Work::Merge(group)),
            (Op::Mlp(mlp), &[x]) => (input_of(entry, x), Work::Dense(mlp)),
            (Op::Mlp(mlp), &[x, weights]) => {
                let Op::Route(route) = &entry.node(weights).op else { unreachable!("the graph is valid") };
                let ((router, routed), input) = (product(entry, entry.node(weights).inputs[0]), input_of(entry, x));
                if routed != input && mlp.shared.is_some_and(|shared| shared.gate.is_some()) {
                    return Err(unsupported(
                        node.layer,
                        "the router and the shared expert's gate have different inputs",
                    ));
                }
                (input, Work::Experts(Experts { mlp, route, router, routed }))
            }
            (Op::Blend(op), &[x]) => (Input::plain(x), Work::Blend(op)),
            (Op::Recall(op), &[x, grams]) => (Input::plain(x), Work::Recall(op, grams)),
            _ => continue,
        };
        stages.push(Stage { layer: node.layer, input, work, result, onto: None, after: vec![], keeps: None });
    }
    if stages.is_empty() {
        return Err(unsupported(0, "there is no product"));
    }
    Ok((lookups, stages))
}

fn has_store(op: &Op) -> bool {
    matches!(op, Op::Latent(_) | Op::Conv(_) | Op::Scan(_)) || matches!(op, Op::Attend(op) if op.sight != Sight::Whole)
}

fn mixer(entry: &Entry, core: ValueId, output: TensorId) -> Result<(Input, Work<'_>), CompileError> {
    let node = entry.node(core);
    let (inputs, sources): (Vec<TensorId>, Vec<Input>) = node.inputs.iter().map(|&x| product(entry, x)).unzip();
    let core = match &node.op {
        Op::Latent(op) => Core::Latent(op, sources[1]),
        _ if sources.iter().any(|source| *source != sources[0]) => {
            return Err(unsupported(node.layer, "the products before an operation have different inputs"));
        }
        Op::Attend(op) => Core::Attend(op),
        Op::Conv(op) => Core::Conv(op),
        Op::Scan(op) => Core::Scan(op),
        _ => unreachable!("it has a store"),
    };
    Ok((sources[0], Work::Mixer { inputs, core, output }))
}

fn product(entry: &Entry, value: ValueId) -> (TensorId, Input) {
    let Op::Linear(matrix) = entry.node(value).op else { unreachable!("only a product feeds a store or a router") };
    (matrix, input_of(entry, entry.node(value).inputs[0]))
}

fn input_of(entry: &Entry, value: ValueId) -> Input {
    let node = entry.node(value);
    match node.op {
        Op::Norm(norm) => Input { norm: Some(norm), ..Input::plain(node.inputs[0]) },
        Op::Map(Pointwise::Slice { start, width }) => {
            Input { part: Some([start, width]), ..Input::plain(node.inputs[0]) }
        }
        Op::Map(Pointwise::Scale(factor)) if entry.norm_behind(value).is_some() => {
            let normed = input_of(entry, node.inputs[0]);
            Input { factor: factor * normed.factor, ..normed }
        }
        _ => Input::plain(value),
    }
}

/// It also takes in what an encoder does on both sides of a norm, or between two products.
fn encoder_input(entry: &Entry, value: ValueId) -> Input {
    let peel = |value: ValueId| match *entry.node(value) {
        Node { op: Op::Map(map), ref inputs, .. }
            if matches!(
                map,
                Pointwise::Centre | Pointwise::Shift(_) | Pointwise::Gelu { .. } | Pointwise::Clamp(_)
            ) =>
        {
            (Some(map), inputs[0])
        }
        _ => (None, value),
    };
    let (after, inner) = peel(value);
    let input = input_of(entry, inner);
    let (before, value) = if input.part.is_none() { peel(input.value) } else { (None, input.value) };
    Input { value, around: [before, after], ..input }
}
