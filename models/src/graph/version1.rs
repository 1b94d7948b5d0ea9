//! Reads the graph in an artifact of format 1, which was a list of blocks that each added to one stream.

use serde::Deserialize;

use super::{
    Activation, Attend, Entries, Entry, Ffn, Graph, Mlp, Norm, Op, Pointwise, Rotary, RotaryId, Route, Scan,
    SharedExpert, Store, StoreId, Tensor, TensorId, ValueId,
};

#[derive(Deserialize)]
pub struct Version1 {
    architecture: String,
    width: usize,
    max_context: usize,
    tensors: Vec<Tensor>,
    embedding: TensorId,
    rotary: Rotary,
    blocks: Vec<Block>,
    output_norm: Norm,
    output: TensorId,
}

#[derive(Deserialize)]
struct Block {
    layer: usize,
    norm: Norm,
    operation: Operation,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Operation {
    Attention {
        heads: usize,
        kv_heads: usize,
        head_width: usize,
        scale: f32,
        query: TensorId,
        key: TensorId,
        value: TensorId,
        output: TensorId,
        biases: Option<[TensorId; 3]>,
        head_norms: Option<[Norm; 2]>,
        #[serde(default)]
        gated: bool,
    },
    Ffn(Ffn),
    Experts {
        count: usize,
        used: usize,
        router: TensorId,
        renormalise: bool,
        bank: Ffn,
        shared: Option<SharedExpert>,
    },
    DeltaNet {
        key_heads: usize,
        value_heads: usize,
        key_width: usize,
        value_width: usize,
        qkv: TensorId,
        gate: TensorId,
        beta: TensorId,
        alpha: TensorId,
        convolution: TensorId,
        decay: TensorId,
        step_bias: TensorId,
        norm: Norm,
        output: TensorId,
    },
}

/// The result has yet to be validated.
impl From<Version1> for Graph {
    fn from(old: Version1) -> Self {
        let mut decode = Entry::default();
        let mut stores = Vec::new();
        let mut x = decode.push(0, Op::Lookup(old.embedding), &[]);
        let last = old.blocks.last().map_or(0, |block| block.layer);
        for Block { layer, norm, operation } in old.blocks {
            let normed = decode.push(layer, Op::Norm(norm), &[x]);
            let update = operation.append(&mut decode, &mut stores, layer, normed);
            x = decode.push(layer, Op::Map(Pointwise::Add), &[x, update]);
        }
        let normed = decode.push(last, Op::Norm(old.output_norm), &[x]);
        decode.push(last, Op::Linear(old.output), &[normed]);
        Self {
            task: Default::default(),
            shows_images: false,
            architecture: old.architecture,
            width: old.width,
            max_context: old.max_context,
            yarn_from: None,
            tensors: old.tensors,
            rotaries: vec![old.rotary],
            stores,
            entries: Entries { decode, draft: None },
            hadamard: None,
        }
    }
}

impl Operation {
    fn append(self, entry: &mut Entry, stores: &mut Vec<Store>, layer: usize, x: ValueId) -> ValueId {
        let store = StoreId(stores.len());
        let mut between = |inputs: &[TensorId], core: Op, output: TensorId| {
            let inputs: Vec<ValueId> = inputs.iter().map(|&id| entry.push(layer, Op::Linear(id), &[x])).collect();
            let core = entry.push(layer, core, &inputs);
            entry.push(layer, Op::Linear(output), &[core])
        };
        match self {
            Self::Attention {
                heads,
                kv_heads,
                head_width,
                scale,
                query,
                key,
                value,
                output,
                biases,
                head_norms,
                gated,
            } => {
                stores.push(Store::Paged { heads: kv_heads });
                let attend = Attend {
                    heads,
                    head_width,
                    scale,
                    store,
                    rotary: RotaryId(0),
                    biases: biases.into_iter().flatten().collect(),
                    norms: head_norms.into_iter().flatten().collect(),
                    value_norm: None,
                    gated,
                    sinks: None,
                    ramp: None,
                    indexer: None,
                    sight: Default::default(),
                };
                between(&[query, key, value], Op::Attend(attend), output)
            }
            Self::DeltaNet {
                key_heads,
                value_heads,
                key_width,
                value_width,
                qkv,
                gate,
                beta,
                alpha,
                convolution,
                decay,
                step_bias,
                norm,
                output,
            } => {
                stores.push(Store::Slot);
                let scan = Scan {
                    key_heads,
                    value_heads,
                    key_width,
                    value_width,
                    store,
                    convolution,
                    decay,
                    step_bias,
                    norm,
                    groups_heads: false,
                    has_sigmoid_gate: false,
                };
                between(&[qkv, gate, beta, alpha], Op::Scan(scan), output)
            }
            Self::Ffn(ffn) => entry.push(layer, Op::Mlp(Mlp::plain(ffn, Activation::Silu)), &[x]),
            Self::Experts { count, used, router, renormalise, bank, shared } => {
                let scores = entry.push(layer, Op::Linear(router), &[x]);
                let weights =
                    entry.push(layer, Op::Route(Route { renormalise, ..Route::plain(count, used) }), &[scores]);
                entry.push(layer, Op::Mlp(Mlp { shared, ..Mlp::plain(bank, Activation::Silu) }), &[x, weights])
            }
        }
    }
}
