//! Takes the samples of a model's weights that tie a profile to it.

use artifact::profile::{Identity, Layer, Profile};
use kernels_ir::layout::Row;
use models::Model;
use models::graph::TensorId;

use super::{Profiled, profiled};

// Profiles store these samples, so a change here is a change of their format.
const SAMPLED_LAYERS: usize = 8;
const SAMPLED_COLS: usize = 64;

/// The model's profile before any token.
pub(crate) fn blank(model: &Model) -> Profile {
    let graph = &model.graph;
    let start_of = |id: TensorId, index: usize| {
        let tensor = graph.tensor(id);
        let (mut row, mut floats) = (Row::zeros(tensor.layout, tensor.cols), vec![0.0; tensor.cols]);
        model.read_row(id, index, &mut row);
        row.dequantise(&mut floats);
        // JSON has no such numbers, and packing refuses the model for them.
        floats.into_iter().take(SAMPLED_COLS).map(|weight| if weight.is_finite() { weight } else { 0.0 })
    };
    let mut identity = Identity {
        name: model.name.clone(),
        architecture: graph.architecture.clone(),
        width: graph.width,
        vocabulary: graph.vocabulary_size(),
        ..Identity::default()
    };
    let every = profiled(graph).count().div_ceil(SAMPLED_LAYERS).max(1);
    for Profiled { mlp, norm, .. } in profiled(graph).step_by(every) {
        let gate = mlp.ffn.gate;
        identity.weights.extend([0, graph.tensor(gate).rows / 2].into_iter().flat_map(|row| start_of(gate, row)));
        identity.norms.extend(norm.into_iter().flat_map(|norm| start_of(norm.weight, 0)));
    }
    let layers = profiled(graph).map(|one| Layer {
        number: one.layer,
        unit: one.unit(),
        count: one.count,
        rates: vec![],
        strengths: vec![],
        predictor: None,
    });
    Profile { model: identity, layers: layers.collect(), ..Profile::default() }
}
