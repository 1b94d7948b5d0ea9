//! Cuts a graph into the stages that are placed and lowered, in three passes: `group`, `fuse` and `allocate`.
//!
//! A stage has weights worth placing, and can be divided among devices. Each part gives a partial sum of its result.
//! What lies between stages works on whole rows, so every device that has the sum does it for itself.

mod allocate;
mod fuse;
mod group;
mod segments;

use std::ops::Range;

use models::graph::{
    Attend, Blend, Conv, Entry, Grams, Graph, Latent, Mlp, Norm, Op, Pointwise, Recall, Route, Scan, StoreId, TensorId,
    ValueId,
};

use crate::CompileError;

pub(crate) struct Staged<'a> {
    pub graph: &'a Graph,
    pub entry: &'a Entry,
    /// That of its layers.
    pub width: usize,
    /// Starts the names of buffers that must be apart from another entry's.
    pub prefix: &'static str,
    pub draft: Option<Box<Staged<'a>>>,
    /// For each value.
    pub widths: Vec<usize>,
    /// The host runs these first, and then the `opening`.
    pub lookups: Vec<(TensorId, ValueId)>,
    pub grams: Vec<(&'a Grams, ValueId)>,
    pub opening: Vec<Chain>,
    /// Unless it is an encoder, the last is the head. Its chain, if it has one, treats each logit on its own.
    pub stages: Vec<Stage<'a>>,
    /// The name and the width of each buffer that values take turns in.
    pub buffers: Vec<(String, usize)>,
    /// For an encoder: the segments in which each stage starts and ends, and whether each buffer outlasts one.
    pub segments: Vec<[usize; 2]>,
    pub is_lasting: Vec<bool>,
    /// For each value that is kept, its place among those.
    buffer_of: Vec<Option<usize>>,
}

pub(crate) struct Stage<'a> {
    pub layer: usize,
    pub input: Input,
    pub work: Work<'a>,
    pub result: ValueId,
    /// A value that nothing later reads. The stage adds to it, and the sum is the result.
    pub onto: Option<ValueId>,
    pub after: Vec<Chain>,
    /// For the head: the streams that a drafter beside it goes on from.
    pub keeps: Option<ValueId>,
}

/// What a stage's first matrices read. Each device makes it from the value, in the form that they need.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Input {
    pub value: ValueId,
    /// The first of its channels and their number, if not all are read.
    pub part: Option<[usize; 2]>,
    pub norm: Option<Norm>,
    /// Comes after the norm.
    pub factor: f32,
    /// What an encoder does before all that, and after.
    pub around: [Option<Pointwise>; 2],
}

pub(crate) enum Work<'a> {
    Product(TensorId),
    /// Products, an operation with a store, and one more product.
    Mixer {
        inputs: Vec<TensorId>,
        core: Core<'a>,
        output: TensorId,
    },
    Dense(&'a Mlp),
    Experts(Experts<'a>),
    Blend(&'a Blend),
    /// With the value of its n-grams.
    Recall(&'a Recall, ValueId),
    /// Attention that sees both ways, without its products. Its input is the queries, and these are the keys and the values.
    Mix(&'a Attend, [ValueId; 2]),
    /// Puts so many rows side by side.
    Merge(usize),
}

#[derive(Clone, Copy)]
pub(crate) enum Core<'a> {
    Attend(&'a Attend),
    /// Its keys come from an input of their own.
    Latent(&'a Latent, Input),
    Conv(&'a Conv),
    Scan(&'a Scan),
}

#[derive(Clone, Copy)]
pub(crate) struct Experts<'a> {
    pub mlp: &'a Mlp,
    pub route: &'a Route,
    pub router: TensorId,
    /// What the router reads.
    pub routed: Input,
}

/// Operations on whole rows that run as one kernel.
pub(crate) struct Chain {
    pub source: Operand,
    pub links: Vec<Link>,
    pub result: ValueId,
}

/// The channels of a value from `start`.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Operand {
    pub value: ValueId,
    pub start: usize,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Link {
    Norm(Norm),
    /// Anything but a slice, with any second input.
    Map(Pointwise, Option<Operand>),
    /// `x × sigmoid(x)`, which only stages use.
    Silu,
}

impl<'a> Staged<'a> {
    pub fn new(graph: &'a Graph) -> Result<Self, CompileError> {
        let [widths, drafted] = graph.widths()?;
        let draft =
            graph.entries.draft.as_ref().map(|draft| Self::of(graph, &draft.entry, (draft.width, drafted), "draft."));
        let draft = draft.transpose()?.map(Box::new);
        Ok(Self { draft, ..Self::of(graph, &graph.entries.decode, (graph.width, widths), "")? })
    }

    fn of(
        graph: &'a Graph,
        entry: &'a Entry,
        (width, widths): (usize, Vec<usize>),
        prefix: &'static str,
    ) -> Result<Self, CompileError> {
        let ((lookups, stages), (opening, buffers, is_lasting, buffer_of)) =
            (group::group(graph, entry)?, Default::default());
        let grams = entry
            .values()
            .filter_map(|(value, node)| if let Op::Grams(op) = &node.op { Some((op, value)) } else { None });
        let (grams, draft) = (grams.collect(), None);
        let segments = if graph.task.is_generating() { vec![] } else { segments::segments(&stages) };
        let mut staged = Self {
            graph,
            entry,
            width,
            prefix,
            draft,
            widths,
            lookups,
            grams,
            opening,
            stages,
            buffers,
            segments,
            is_lasting,
            buffer_of,
        };
        let is_drafted = graph.entries.draft.as_ref().is_some_and(|draft| draft.entry.state().is_some());
        if let Some((head, (streams, 2..))) = staged.stages.last_mut().zip(entry.carried()).filter(|_| is_drafted) {
            head.keeps = Some(streams);
        }
        fuse::fuse(&mut staged)?;
        allocate::allocate(&mut staged);
        Ok(staged)
    }

    /// The last stage, and its matrix.
    pub fn head(&self) -> (&Stage<'a>, TensorId) {
        let Some(stage @ &Stage { work: Work::Product(matrix), .. }) = self.stages.last() else {
            unreachable!("the head is a product")
        };
        (stage, matrix)
    }

    /// What a drafter goes on from.
    pub fn carried(&self) -> Input {
        let head = self.head().0;
        head.keeps.map_or(head.input, Input::plain)
    }

    /// Whether some attention sees only chosen blocks.
    pub fn has_indexer(&self) -> bool {
        let is_indexed = |stage: &Stage<'_>| {
            matches!(stage.work, Work::Mixer { core: Core::Attend(Attend { indexer: Some(_), .. }), .. })
        };
        self.stages.iter().any(is_indexed) || self.draft.as_ref().is_some_and(|draft| draft.has_indexer())
    }

    /// The rotations that it uses.
    pub fn rotaries(&self) -> Range<usize> {
        let own = self.graph.own_rotaries().len();
        if self.prefix.is_empty() { 0..own } else { own..self.graph.rotaries.len() }
    }

    pub fn width(&self, value: ValueId) -> usize {
        self.widths[value.0]
    }

    /// The scratch buffer that holds a value while it lives.
    pub fn buffer(&self, value: ValueId) -> &str {
        &self.buffers[self.buffer_of[value.0].expect("only values that are kept are read")].0
    }
}

impl Stage<'_> {
    /// The values that it reads.
    pub fn operands(&self) -> impl Iterator<Item = ValueId> + use<> {
        let second = match self.work {
            Work::Mixer { core: Core::Latent(_, keys), .. } => Some(keys.value),
            Work::Experts(experts) => Some(experts.routed.value),
            Work::Recall(_, grams) => Some(grams),
            Work::Mix(_, [keys, _]) => Some(keys),
            _ => None,
        };
        let third = if let Work::Mix(_, [_, values]) = self.work { Some(values) } else { None };
        [Some(self.input.value), second, third, self.onto, self.keeps].into_iter().flatten()
    }

    pub fn store(&self) -> Option<StoreId> {
        Some(match self.work {
            Work::Mixer { core: Core::Attend(op), .. } | Work::Mix(op, _) => op.store,
            Work::Mixer { core: Core::Latent(op, _), .. } => op.store,
            Work::Mixer { core: Core::Conv(op), .. } => op.store,
            Work::Mixer { core: Core::Scan(op), .. } => op.store,
            Work::Recall(op, _) => op.store,
            _ => return None,
        })
    }
}

impl Input {
    pub fn plain(value: ValueId) -> Self {
        Self { value, part: None, norm: None, factor: 1.0, around: [None; 2] }
    }

    pub fn links(self) -> Vec<Link> {
        let scale = (self.factor != 1.0).then_some(Link::Map(Pointwise::Scale(self.factor), None));
        let [before, after] = self.around.map(|map| map.map(|map| Link::Map(map, None)));
        [before, self.norm.map(Link::Norm), scale, after].into_iter().flatten().collect()
    }
}

impl Chain {
    pub fn operands(&self) -> impl Iterator<Item = ValueId> {
        let others = self.links.iter().filter_map(|link| if let Link::Map(_, other) = link { *other } else { None });
        [self.source].into_iter().chain(others).map(|operand| operand.value)
    }
}

fn unsupported(layer: usize, problem: &str) -> CompileError {
    CompileError::Unsupported(format!("in layer {layer}, {problem}"))
}
