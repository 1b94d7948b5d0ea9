//! What a compilation starts from: a model, or an earlier artifact of one.

use std::path::Path;
use std::sync::Arc;

use artifact::Artifact;
use models::graph::{Graph, TensorId};
use models::{Drafter, Eyes, Metadata, Model, Quant};
use text::{TokenType, Tokenizer, Vocabulary};

use crate::pack::{Catalog, Unpacker};
use crate::stored::{self, Stored};
use crate::{CompileError, Profile, quant_name};

/// A profile's file, if the model was compiled with one.
const PROFILE: &str = "profile";

pub struct Source {
    pub model: Model,
    pub profile: Option<Profile>,
    /// Such as `Q4_K_M`.
    pub(crate) quant: String,
    vocabulary: Vec<u8>,
}

impl Source {
    /// Opens a GGUF file, a safetensors folder (which is quantised to `quant`), or an artifact.
    pub fn open(path: &Path, quant: Quant) -> Result<Self, CompileError> {
        if Artifact::is_one(path) {
            return Self::unpack(Artifact::open(path)?);
        }
        let model = Model::open(path, quant)?;
        // A tokenizer that cannot be built should fail now, and not when the artifact is served.
        let vocabulary = Tokenizer::new(read_vocabulary(&model.metadata)?)?.vocabulary().to_bytes();
        let profile = Profile::embedded(&model, path).unwrap_or_else(|error| {
            tracing::warn!("the model's own profile is not used: {error}");
            None
        });
        let mut source = Self { quant: quant_name::of(&model), model, profile, vocabulary };
        if !source.model.graph.task.is_generating() {
            return Ok(source);
        }
        let own = Drafter::of(&source.model.metadata, path, quant).map_err(CompileError::from);
        if let Err(error) = own.and_then(|own| own.map_or(Ok(()), |own| source.set_drafter(&own))) {
            tracing::warn!("the drafter that comes with the model is not used: {error}");
        }
        Ok(source)
    }

    /// Takes the first encoder of images that fits, of those that come with the model at `path`.
    pub fn find_eyes(&mut self, path: &Path) {
        let architecture = self.model.graph.architecture.clone();
        if Artifact::is_one(path) {
            return;
        }
        let (mut failures, [places, passed_over]) = (Vec::new(), Eyes::places(path, &architecture));
        for place in places {
            match Eyes::find(&place, &architecture)
                .and_then(|eyes| eyes.map(|eyes| self.model.set_eyes(&eyes)).transpose())
            {
                Ok(Some(())) => return,
                Ok(None) => {}
                Err(error) => failures.push((place, error)),
            }
        }
        for (place, error) in failures {
            tracing::warn!("the model will read no images, since {place:?} cannot be used: {error}");
        }
        if let Some(other) = passed_over.first() {
            tracing::warn!(
                "the model will read no images, since {other:?} is named for another; if it is this one's, give it to --mmproj"
            );
        }
    }

    /// What at `path` drafts for this model. One of its own size would gain nothing, so that gives its block, if it has one.
    pub fn drafter_at(&self, path: &Path) -> Result<Drafter, CompileError> {
        let size = |graph: &Graph| (graph.architecture.clone(), graph.width, graph.own_tensors().len());
        let twin =
            Model::open(path, Quant::default()).ok().filter(|other| size(&other.graph) == size(&self.model.graph));
        let block = twin.map(|twin| Drafter::of(&twin.metadata, path, Quant::default())).transpose()?.flatten();
        Ok(block.map_or_else(|| Drafter::open(path, Quant::default()), Ok)?)
    }

    /// Takes it in place of any other, if its tokens are the model's. Those that either leaves unused may differ.
    pub fn set_drafter(&mut self, drafter: &Drafter) -> Result<(), CompileError> {
        if drafter.metadata().strings("tokenizer.ggml.tokens").is_some() {
            let (own, other) = (Vocabulary::from_bytes(&self.vocabulary)?, read_vocabulary(drafter.metadata())?);
            let is_used =
                |vocabulary: &Vocabulary, id: usize| vocabulary.token_types.get(id) != Some(&TokenType::Unused);
            let is_text =
                |vocabulary: &Vocabulary, id: usize| vocabulary.token_types.get(id) == Some(&TokenType::Normal);
            let differs = |&id: &usize| match (own.tokens.get(id), other.tokens.get(id)) {
                (Some(a), Some(b)) => a != b && is_used(&own, id) && is_used(&other, id),
                _ => is_text(&own, id) || is_text(&other, id),
            };
            if let Some(id) = (0..own.tokens.len().max(other.tokens.len())).find(differs) {
                let spelled = |vocabulary: &Vocabulary| {
                    vocabulary.tokens.get(id).map_or("missing".into(), |text| format!("{text:.40?}"))
                };
                let (name, model, theirs, ours) = (drafter.name(), &self.model.name, spelled(&other), spelled(&own));
                return Err(CompileError::Option(format!(
                    "{name:?} has another vocabulary than {model:?}: token {id} is {theirs} in it, and {ours} in the model; \
                     give --draft a small model of the same family"
                )));
            }
        }
        Ok(self.model.set_drafter(drafter)?)
    }

    /// Has every plan use the drafter, whatever it predicts.
    pub fn insist_on_drafter(&mut self) -> Result<(), CompileError> {
        let lacking =
            "no drafter comes with this file, or it was left out; give --draft a file with one, or drop that flag";
        self.model.graph.entries.draft.as_mut().ok_or_else(|| CompileError::Option(lacking.into()))?.is_wanted = true;
        Ok(())
    }

    pub fn tokenizer(&self) -> Result<Tokenizer, CompileError> {
        Ok(Tokenizer::new(Vocabulary::from_bytes(&self.vocabulary)?)?)
    }

    /// Whether the two are quants of one model, as far as a sample of their weights shows.
    pub fn is_same_model(&self, other: &Self) -> bool {
        let identity = |source: &Self| crate::profile::blank(&source.model).model;
        identity(self).mismatch(&identity(other)).is_none()
    }

    /// Stands for all that a compilation takes from the source but the values of its weights.
    pub fn fingerprint(&self) -> blake3::Hash {
        let described = serde_json::to_vec(&(&self.model.name, &self.model.graph));
        let profile = self.profile.as_ref().map(|profile| profile.stored().to_bytes()).unwrap_or_default();
        let mut hasher = blake3::Hasher::new();
        hasher.update(&described.expect("a graph holds only plain data")).update(&self.vocabulary).update(&profile);
        // A drafter may come from other files than those that the model is known by.
        for id in self.model.graph.own_tensors().len()..self.model.graph.tensors.len() {
            let row = self.model.read_float_rows(TensorId(id as u32), 0..1);
            row.iter().for_each(|weight| _ = hasher.update(&weight.to_le_bytes()));
        }
        // So may the encoder of its images, where fine-tunes differ only in their weights.
        if let Some(eyes) = &self.model.eyes {
            hasher.update(&serde_json::to_vec(&eyes.graph).expect("a graph holds only plain data"));
            let rows = (0..eyes.graph.tensors.len()).flat_map(|id| eyes.read_float_rows(TensorId(id as u32), 0..1));
            rows.for_each(|weight| _ = hasher.update(&weight.to_le_bytes()));
        }
        hasher.finalize()
    }

    fn unpack(artifact: Artifact) -> Result<Self, CompileError> {
        let Stored { mut graph, catalog, eyes } = Stored::read(&artifact)?;
        let profile = read_profile(&artifact, &graph)?;
        let (name, vocabulary) =
            (artifact.manifest().summary.model.clone(), artifact.section(artifact::VOCABULARY)?.to_vec());
        let stated = Some(artifact.manifest().summary.quant.clone()).filter(|quant| !quant.is_empty());
        let artifact = Arc::new(artifact);
        let weights = Box::new(Unpacker::new(artifact.clone(), &mut graph, catalog)?);
        let mut model = Model::new(name, graph, Metadata::default(), weights);
        if let Some((name, mut eyes)) = eyes {
            let weights = Box::new(Unpacker::new(artifact, &mut eyes.graph, eyes.catalog)?);
            model.eyes = Some(Box::new(Model::new(name, eyes.graph, Metadata::default(), weights)));
        }
        Ok(Self { quant: stated.unwrap_or_else(|| quant_name::of(&model)), model, profile, vocabulary })
    }

    /// `packed` has the model, and then any encoder of its images. The profile's passages are the user's text, which only a KL budget needs, to be fitted again.
    pub(crate) fn stored_sections(
        &self,
        packed: &[(&Model, &Catalog)],
        with_passages: bool,
    ) -> Vec<(&'static str, Vec<u8>)> {
        let alone = |&(model, catalog): &(&Model, &Catalog)| Stored {
            graph: model.graph.clone(),
            catalog: catalog.clone(),
            eyes: None,
        };
        let eyes = packed.get(1).map(|eyes| (eyes.0.name.clone(), Box::new(alone(eyes))));
        let stored = Stored { eyes, ..alone(&packed[0]) };
        let mut sections = vec![(artifact::VOCABULARY, self.vocabulary.clone()), (stored::SECTION, stored.to_bytes())];
        let profile = self.profile.as_ref().map(|all| if with_passages { all.clone() } else { all.without_passages() });
        sections.extend(profile.map(|profile| (PROFILE, profile.stored().to_bytes())));
        sections
    }
}

/// What an artifact keeps of its model, without reading any weights.
pub fn read_graph_and_profile(artifact: &Artifact) -> Result<(Graph, Option<Profile>), CompileError> {
    let stored = Stored::read(artifact)?;
    let profile = read_profile(artifact, &stored.graph)?;
    Ok((stored.graph, profile))
}

fn read_profile(artifact: &Artifact, graph: &Graph) -> Result<Option<Profile>, CompileError> {
    let is_there = artifact.manifest().sections.iter().any(|section| section.name == PROFILE);
    is_there.then(|| Profile::from_bytes(graph, artifact.path(), artifact.section(PROFILE)?)).transpose()
}

/// The tokenizer and the chat template in a model's metadata.
pub fn read_vocabulary(metadata: &Metadata) -> Result<Vocabulary, text::VocabularyError> {
    Vocabulary::from_metadata(&Keys(metadata))
}

struct Keys<'a>(&'a Metadata);

impl text::Metadata for Keys<'_> {
    fn string(&self, key: &str) -> Option<String> {
        self.0.string(key).map(str::to_owned)
    }

    fn integer(&self, key: &str) -> Option<i64> {
        self.0.integer(key)
    }

    fn float(&self, key: &str) -> Option<f32> {
        self.0.float(key).map(|number| number as f32)
    }

    fn boolean(&self, key: &str) -> Option<bool> {
        self.0.boolean(key)
    }

    fn strings(&self, key: &str) -> Option<Vec<String>> {
        self.0.strings(key).map(<[String]>::to_vec)
    }

    fn integers(&self, key: &str) -> Option<Vec<i64>> {
        self.0.integers(key)
    }

    fn floats(&self, key: &str) -> Option<Vec<f32>> {
        self.0.floats(key)
    }
}
