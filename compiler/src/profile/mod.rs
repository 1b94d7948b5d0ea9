//! How strongly each neuron or expert fires: reading that from files, and measuring it.

mod embed;
mod identity;
mod imatrix;
mod measure;
mod samples;
mod train;
mod trials;

use std::path::Path;

use artifact::profile::{self as stored, ProfileError, Unit};
pub(crate) use identity::blank;
use models::Model;
use models::graph::{self, Graph, Node, Norm, Op, Route, TensorId};
pub use models::predictor::Mlp;
pub(crate) use samples::{SAMPLES, stride};

use crate::CompileError;

/// A profile that is known to be of the model in hand.
#[derive(Clone, Debug, PartialEq)]
pub struct Profile(stored::Profile);

/// What has just happened.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Progress {
    /// This many more have been read.
    Tokens(usize),
    /// The training of this many predictors starts.
    Training(usize),
    Trained,
}

/// What one of a profile's layers counts.
#[derive(Clone, Copy)]
pub(crate) struct Profiled<'a> {
    pub layer: usize,
    pub mlp: &'a graph::Mlp,
    /// Of its input.
    pub norm: Option<Norm>,
    /// For experts: how they are chosen, the matrix that scores them, and the norm of that one's input.
    pub router: Option<(&'a Route, TensorId, Option<Norm>)>,
    /// Its neurons or experts.
    pub count: usize,
}

/// A model's experts or, if it has none, its dense MLPs. Those beside experts are never cold.
pub(crate) fn profiled(graph: &Graph) -> impl Iterator<Item = Profiled<'_>> {
    let (entry, has_experts) = (&graph.entries.decode, graph.routes().next().is_some());
    let norm_of = |node: &Node| entry.norm_behind(node.inputs[0]).map(|(norm, _)| norm);
    entry.nodes.iter().filter_map(move |node| {
        let Op::Mlp(mlp) = &node.op else { return None };
        let dense = Profiled {
            layer: node.layer,
            mlp,
            norm: norm_of(node),
            router: None,
            count: graph.tensor(mlp.ffn.down).cols,
        };
        if !has_experts {
            return Some(dense);
        }
        let weights = entry.node(*node.inputs.get(1)?);
        let scores = entry.node(weights.inputs[0]);
        let (Op::Route(route), &Op::Linear(router)) = (&weights.op, &scores.op) else { return None };
        Some(Profiled { router: Some((route, router, norm_of(scores))), count: route.count, ..dense })
    })
}

impl Profiled<'_> {
    pub fn unit(&self) -> Unit {
        if self.router.is_some() { Unit::Experts } else { Unit::Neurons }
    }
}

impl Profile {
    /// Reads and merges profiles and imatrix files of this model.
    pub fn read(model: &Model, paths: &[impl AsRef<Path>]) -> Result<Self, CompileError> {
        let blank = blank(model);
        let mut merged = blank.clone();
        for path in paths.iter().map(AsRef::as_ref) {
            let foreign = |mismatch: String| CompileError::Profile { path: path.to_owned(), mismatch };
            let profile = if stored::Profile::is_one(path) {
                stored::Profile::read(path)?
            } else {
                imatrix::convert(&model.graph, &blank, path, &models::imatrix::read(path)?).map_err(foreign)?
            };
            blank.mismatch(&profile).map_or(Ok(()), |mismatch| Err(foreign(mismatch)))?;
            merged.merge(profile);
        }
        Ok(Self(merged))
    }

    /// Reads what an artifact keeps. Its weights may have been packed since, but its shape has not changed.
    pub(crate) fn from_bytes(graph: &Graph, path: &Path, bytes: &[u8]) -> Result<Self, CompileError> {
        let profile = stored::Profile::from_bytes(path, bytes)?;
        let shapes = profile.layers.iter().map(|layer| (layer.number, layer.unit, layer.count));
        let fits = shapes.eq(profiled(graph).map(|one| (one.layer, one.unit(), one.count)));
        if !fits || profile.model.width != graph.width {
            return Err(ProfileError::Damaged { path: path.into(), problem: "it is of another model".into() }.into());
        }
        Ok(Self(profile))
    }

    /// Adds another profile of the same model.
    pub fn merge(&mut self, other: Self) {
        self.0.merge(other.0);
    }

    /// All that a profile's file holds.
    pub fn stored(&self) -> &stored::Profile {
        &self.0
    }

    fn layer(&self, number: usize) -> Option<&stored::Layer> {
        self.0.layers.iter().find(|layer| layer.number == number)
    }

    /// The mean square of each of a layer's neurons, or the share of tokens that choose each of its experts.
    pub fn heat(&self, layer: usize) -> Option<&[f32]> {
        self.layer(layer).map(stored::Layer::heat).filter(|heat| !heat.is_empty())
    }

    /// The square of each neuron's mean magnitude, or its [`Self::heat`] where the profile has no rates. A few strong
    /// firings sway it less, and those are never skipped anyway.
    pub(crate) fn usual_heat(&self, layer: usize) -> Option<Vec<f32>> {
        let (heat, rates) = (self.heat(layer)?, &self.layer(layer)?.rates);
        Some(heat.iter().enumerate().map(|(neuron, heat)| heat * rates.get(neuron).unwrap_or(&1.0)).collect())
    }

    /// Scores a dense layer's neurons from its normed input, or a layer's experts from that of the layer before. A
    /// score is above zero where the unit is likelier than not to be chosen, or to be among the strongest quarter.
    pub fn predictor(&self, layer: usize) -> Option<Mlp> {
        let layer = self.layer(layer)?;
        let stored::Predictor { hidden, parameters, .. } = layer.predictor.clone()?;
        Some(Mlp { inputs: self.0.model.width, hidden, outputs: layer.count, parameters })
    }

    /// A sample of the token sequences that were profiled. Imatrix files and recorded traffic have none.
    pub fn passages(&self) -> &[Vec<u32>] {
        &self.0.passages
    }

    /// The same profile with none of the user's text.
    pub fn without_passages(&self) -> Self {
        Self(stored::Profile { passages: vec![], ..self.0.clone() })
    }
}
