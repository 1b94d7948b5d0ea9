//! How each stage divides among devices, and what its shares weigh.

use std::ops::Range;

use artifact::Capacity;
use kernels_ir::layout::{Coding, Layout, SPAN};
use kernels_ir::table::{MAX_GUESSES, PAGE_TOKENS};
use models::graph::{Ffn, Graph, Store, TensorId};
use templates::ops::CacheType;

use crate::PREFILL_ROWS;
use crate::stages::{Core, Experts, Stage, Staged, Work};

/// Neurons in a wide layer.
const WIDE: usize = 4096;

/// What a stage is divided by: key heads with all that reads them, channels, neurons, experts, or rows of the output.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Units {
    pub layer: usize,
    pub total: usize,
    /// Units that must stay together, because a block of weights spans them. The last granule may be short.
    pub granule: usize,
    /// Granules are dealt this many at a time.
    pub deal: usize,
    /// The weights of one unit.
    pub weight_bytes: f64,
    /// How many those are, and how many of them are floats.
    pub weights_each: f64,
    pub floats_each: f64,
    /// The multiplications that the whole stage makes for a token.
    pub products: f64,
    /// Those among them with float weights.
    pub float_products: f64,
    /// The shares of its coded weights that are looked up in a codebook, and that have two scales in a span. Both take longer.
    pub codebook_share: f64,
    pub halved_share: f64,
    /// What one unit keeps for each token of context.
    pub cache_bytes: f64,
    /// What one unit keeps for each sequence.
    pub state_bytes: f64,
    /// What a token reads and writes of one unit's state.
    pub moved_bytes: f64,
    pub context: Context,
    /// What is resident wherever the stage runs, whatever the share: a router and a shared expert.
    pub fixed_bytes: f64,
    /// The earlier stage whose store it reads. The two are placed alike.
    pub follows: Option<usize>,
    pub kind: Kind,
    /// The kernels that a GPU launches for its share while decoding.
    pub launches: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    /// They live where their layer runs.
    Resident,
    /// They may be cold, and every token reads them all.
    Neurons,
    /// They may be cold, and a token reads this many.
    Experts { used: usize },
}

/// What a token does with those before it.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Context {
    Nothing,
    /// For each position that it sees, it reads `entry_bytes` of each unit, and the whole stage multiplies twice for each channel
    /// of each head.
    Attention {
        heads: usize,
        head_width: usize,
        entry_bytes: f64,
        window: usize,
        /// Whether the rows of a prompt see different positions, and so share no reads.
        is_sparse: bool,
    },
    /// It updates a matrix of so many floats for each head.
    Scan {
        heads: usize,
        floats: usize,
    },
}

/// How keys and values are kept.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Keeping {
    pub kv: CacheType,
    /// The tokens that all sequences have together.
    pub context: usize,
    pub parallel: usize,
}

impl Keeping {
    /// The pages of a window's ring. It has none where one for each sequence would be more than pages for the context.
    pub fn ring_pages(self, store: Store) -> Option<usize> {
        let pages = (store.window()? + PREFILL_ROWS).div_ceil(PAGE_TOKENS);
        (pages * self.parallel < self.context.div_ceil(PAGE_TOKENS)).then_some(pages)
    }
}

fn bytes(graph: &Graph, tensors: &[TensorId]) -> f64 {
    tensors.iter().map(|&id| graph.tensor(id)).map(|t| t.layout.matrix_bytes(t.rows, t.cols) as f64).sum()
}

fn weights(graph: &Graph, tensors: &[TensorId]) -> f64 {
    tensors.iter().map(|&id| (graph.tensor(id).rows * graph.tensor(id).cols) as f64).sum()
}

/// The columns of a matrix that must stay together. Both kinds of block are powers of two.
fn block_cols(graph: &Graph, id: TensorId) -> usize {
    graph.tensor(id).layout.block_cols().max(graph.folding(id).map_or(1, |fold| fold.block))
}

impl Units {
    /// With `by_neuron`, a KL budget lets a dense FFN's neurons part from their blocks.
    pub fn of_all(staged: &Staged<'_>, keeping: Keeping, by_neuron: bool) -> Vec<Self> {
        let graph = staged.graph;
        let has_experts = staged.stages.iter().any(|stage| matches!(stage.work, Work::Experts(_)));
        let of = |(index, stage): (usize, &Stage<'_>)| {
            let units = match &stage.work {
                &Work::Product(matrix) => {
                    let rows = graph.tensor(matrix).rows;
                    let granule = if index + 1 == staged.stages.len() { SPAN } else { rows };
                    Self::resident(graph, &[matrix], rows, granule, 3)
                }
                Work::Mixer { inputs, core, output } => Self::of_mixer(graph, inputs, *core, *output, keeping),
                // Every token reads all of it, so it is worth more than any expert.
                Work::Dense(mlp) if has_experts => {
                    Self { kind: Kind::Resident, ..Self::of_dense(graph, mlp.ffn, false) }
                }
                Work::Dense(mlp) => Self::of_dense(graph, mlp.ffn, by_neuron),
                Work::Experts(experts) => Self::of_experts(graph, experts),
                Work::Blend(op) => {
                    Self::resident(graph, &Vec::from_iter([op.down, op.up].into_iter().chain(op.inject)), 1, 1, 5)
                }
                Work::Mix(..) | Work::Merge(_) => Self::resident(graph, &[], 1, 1, 4),
                Work::Recall(op, _) => {
                    let taps = graph.tensor(op.taps);
                    let state_bytes = (4 * taps.rows * ((taps.cols - 1) * op.dilation + MAX_GUESSES)) as f64;
                    Self { state_bytes, ..Self::resident(graph, &[op.key, op.value], 1, 1, 9) }
                }
            };
            Self { layer: stage.layer, launches: units.launches + stage.after.len(), ..units }
        };
        let mut all: Vec<Self> = staged.stages.iter().enumerate().map(of).collect();
        let mut writers = vec![None; graph.stores.len()];
        for (index, store) in
            staged.stages.iter().enumerate().filter_map(|(index, stage)| Some((index, stage.store()?)))
        {
            let writer = *writers[store.0].get_or_insert(index);
            if writer != index {
                // Granules are powers of two, or else all the units.
                all[writer].granule = all[writer].granule.max(all[index].granule);
                all[index] = Self { follows: Some(writer), cache_bytes: 0.0, state_bytes: 0.0, ..all[index] };
            }
        }
        all
    }

    fn resident(graph: &Graph, tensors: &[TensorId], total: usize, granule: usize, launches: usize) -> Self {
        let floats: Vec<TensorId> = tensors.iter().copied().filter(|&id| !graph.tensor(id).layout.is_coded()).collect();
        let share = |test: fn(Coding) -> bool| {
            let passes = |&id: &TensorId| matches!(graph.tensor(id).layout, Layout::Coded(coding) if test(coding));
            let coded = weights(graph, tensors) - weights(graph, &floats);
            weights(graph, &Vec::from_iter(tensors.iter().copied().filter(passes))) / coded.max(1.0)
        };
        Self {
            layer: 0,
            total,
            granule,
            deal: 1,
            weight_bytes: bytes(graph, tensors) / total as f64,
            weights_each: weights(graph, tensors) / total as f64,
            floats_each: weights(graph, &floats) / total as f64,
            products: weights(graph, tensors),
            float_products: weights(graph, &floats),
            codebook_share: share(|coding| coding.codebook().is_some()),
            halved_share: share(|coding| usize::from(coding.group) < SPAN),
            cache_bytes: 0.0,
            state_bytes: 0.0,
            moved_bytes: 0.0,
            context: Context::Nothing,
            fixed_bytes: 0.0,
            follows: None,
            kind: Kind::Resident,
            launches,
        }
    }

    fn of_mixer(graph: &Graph, inputs: &[TensorId], core: Core<'_>, output: TensorId, keeping: Keeping) -> Self {
        let (tensors, block_cols) = ([inputs, &[output]].concat(), block_cols(graph, output));
        // The fewest heads whose columns of the output are whole blocks.
        let granule =
            |heads: usize, cols: usize| (1..heads).find(|n| (n * cols).is_multiple_of(block_cols)).unwrap_or(heads);
        let with_state = |units: Self, floats: usize| Self {
            state_bytes: 4.0 * floats as f64,
            moved_bytes: 8.0 * floats as f64,
            ..units
        };
        match core {
            Core::Attend(op) => {
                let store = graph.store(op.store);
                let granule = granule(store.heads(), op.heads / store.heads() * op.head_width);
                let units = Self::resident(graph, &tensors, store.heads(), granule, 6).with_cache(
                    store,
                    [op.heads, op.head_width],
                    keeping,
                );
                op.indexer.map_or(units, |indexer| {
                    units.with_indexer(indexer.budget, graph.tensor(indexer.norms[1].weight).cols)
                })
            }
            // Every head reads the one latent, so dividing them would copy it.
            Core::Latent(op, _) => Self::resident(graph, &[&tensors[..], &[op.absorb, op.expand]].concat(), 1, 1, 14)
                .with_cache(graph.store(op.store), [op.heads, graph.tensor(inputs[1]).rows], keeping),
            Core::Conv(op) => {
                let taps = graph.tensor(op.taps);
                with_state(Self::resident(graph, &tensors, taps.rows, block_cols.max(SPAN), 5), taps.cols - 1)
            }
            Core::Scan(op) => {
                let sharing = op.value_heads / op.key_heads;
                // Otherwise a key head's value heads lie `key_heads` apart, and that distance must be whole blocks too.
                let granule = match op.groups_heads {
                    true => granule(op.key_heads, sharing * op.value_width),
                    false if (op.key_heads * op.value_width).is_multiple_of(block_cols) => {
                        granule(op.key_heads, op.value_width)
                    }
                    false => op.key_heads,
                };
                let floats = op.key_width * op.value_width;
                let units = with_state(Self::resident(graph, &tensors, op.key_heads, granule, 4), sharing * floats);
                let journal = 4 * MAX_GUESSES * sharing * (2 * op.key_width + op.value_width);
                let context = Context::Scan { heads: op.value_heads, floats };
                Self { context, state_bytes: units.state_bytes + journal as f64, ..units }
            }
        }
    }

    fn with_cache(self, store: Store, [heads, head_width]: [usize; 2], keeping: Keeping) -> Self {
        let entry_bytes = keeping.kv.entry_bytes(head_width) as f64;
        let context = Context::Attention {
            heads,
            head_width,
            entry_bytes,
            window: store.window().unwrap_or(usize::MAX),
            is_sparse: false,
        };
        match keeping.ring_pages(store) {
            Some(pages) => Self { state_bytes: entry_bytes * (pages * PAGE_TOKENS) as f64, context, ..self },
            None => Self { cache_bytes: entry_bytes, context, ..self },
        }
    }

    /// Scoring the blocks takes too little to count.
    fn with_indexer(mut self, budget: usize, key_width: usize) -> Self {
        if let Context::Attention { window, is_sparse, .. } = &mut self.context {
            (*window, *is_sparse) = (budget, true);
        }
        Self {
            cache_bytes: self.cache_bytes + (2 * key_width) as f64 / self.total as f64,
            launches: self.launches + 6,
            ..self
        }
    }

    fn of_dense(graph: &Graph, ffn: Ffn, by_neuron: bool) -> Self {
        let neurons = graph.tensor(ffn.down).cols;
        let granule = if by_neuron { 1 } else { block_cols(graph, ffn.down) };
        let run_rows = |id: TensorId| match graph.tensor(id).layout {
            Layout::Coded(coding) if by_neuron => coding.run_rows().max(SPAN),
            _ => 1,
        };
        // In a wide layer a deal is whole chunks, which prefill is fastest on. Single neurons go in whole runs of rows.
        let chunk = if neurons >= WIDE { 256usize.div_ceil(granule) } else { 1 };
        let deal = chunk.max(run_rows(ffn.gate)).max(run_rows(ffn.up));
        Self { kind: Kind::Neurons, deal, ..Self::resident(graph, &ffn.tensors(), neurons, granule, 3) }
    }

    fn of_experts(graph: &Graph, &Experts { mlp, route, router, .. }: &Experts<'_>) -> Self {
        let shared = mlp.shared.iter().flat_map(|shared| shared.ffn.tensors().into_iter().chain(shared.gate));
        let fixed: Vec<TensorId> = shared.chain([router]).collect();
        let all = Self::resident(graph, &mlp.ffn.tensors(), route.count, 1, if mlp.shared.is_some() { 8 } else { 6 });
        let biases: Vec<TensorId> = mlp.biases.into_iter().flat_map(Ffn::tensors).collect();
        Self {
            kind: Kind::Experts { used: route.used },
            weight_bytes: all.weight_bytes + 4.0 * weights(graph, &biases) / route.count as f64,
            products: all.weights_each * route.used as f64 + weights(graph, &fixed),
            float_products: all.floats_each * route.used as f64 + Self::resident(graph, &fixed, 1, 1, 0).float_products,
            fixed_bytes: bytes(graph, &fixed),
            ..all
        }
    }

    pub fn may_be_cold(&self) -> bool {
        self.kind != Kind::Resident
    }

    pub fn granules(&self) -> usize {
        self.total.div_ceil(self.granule)
    }

    /// The units of a run of granules.
    pub fn span(&self, granules: Range<usize>) -> Range<usize> {
        (granules.start * self.granule).min(self.total)..(granules.end * self.granule).min(self.total)
    }

    pub fn weights(&self, count: usize) -> f64 {
        count as f64 * self.weight_bytes
    }

    /// The memory that this many units take, with their cache and state.
    pub fn room(&self, count: usize, capacity: Capacity) -> f64 {
        let kept = self.cache_bytes * capacity.tokens() as f64 + self.state_bytes * capacity.slots as f64;
        count as f64 * (self.weight_bytes + kept)
    }

    /// The weights of this many units that a token reads, on average.
    pub fn weights_read(&self, count: usize) -> f64 {
        match self.kind {
            Kind::Experts { used } => self.weights(count) * used as f64 / self.total as f64,
            Kind::Resident | Kind::Neurons => self.weights(count),
        }
    }

    /// What a token at this position reads of their cache.
    pub fn cache_read(&self, count: usize, position: usize) -> f64 {
        let Context::Attention { entry_bytes, window, .. } = self.context else { return 0.0 };
        count as f64 * entry_bytes * position.min(window) as f64
    }

    /// The multiplications of the whole stage's attention for a token at this position.
    pub fn attention_products(&self, position: usize) -> f64 {
        let Context::Attention { heads, head_width, window, .. } = self.context else { return 0.0 };
        (2 * heads * head_width * position.min(window)) as f64
    }

    /// Their weights that it reads, with what it moves of their state.
    pub fn traffic(&self, count: usize) -> f64 {
        self.weights_read(count) + count as f64 * self.moved_bytes
    }
}
