//! Puts an artifact's engine, tokenizer and generator together.

use std::sync::{Arc, OnceLock};

use anyhow::{Result, ensure};
use artifact::Artifact;
use engine::generate::{Completion, Generator, Request};
use engine::{Engine, Settings, Stepper};
use text::{Chat, ChatError, ChatTemplate, Sampling, Tokenizer, Vocabulary};

pub struct Runner {
    pub tokenizer: Arc<Tokenizer>,
    pub generator: Generator,
    template: OnceLock<Result<ChatTemplate, ChatError>>,
}

pub fn vocabulary(artifact: &Artifact) -> Result<Vocabulary> {
    Ok(Vocabulary::from_bytes(artifact.section(artifact::VOCABULARY)?)?)
}

pub fn load(artifact: &Arc<Artifact>, settings: &Settings) -> Result<Box<dyn Stepper>, String> {
    Ok(Box::new(Engine::load(artifact, settings).map_err(|error| error.to_string())?))
}

pub fn check_writes(artifact: &Artifact) -> Result<()> {
    let summary = &artifact.manifest().summary;
    ensure!(
        summary.task.is_generating(),
        "{} writes no text; serve it with `powerinfer up`, and call /v1/embeddings or /v1/rerank",
        summary.model
    );
    Ok(())
}

impl Runner {
    pub fn start(artifact: Arc<Artifact>, settings: Settings) -> Result<Self> {
        check_writes(&artifact)?;
        let tokenizer = Arc::new(Tokenizer::new(vocabulary(&artifact)?)?);
        let generator = Generator::start(move || load(&artifact, &settings), tokenizer.clone(), Default::default())?;
        Ok(Self { tokenizer, generator, template: OnceLock::new() })
    }

    pub fn sampling(&self) -> Sampling {
        Sampling::recommended(&self.tokenizer.vocabulary().sampling)
    }

    pub fn template(&self) -> Result<&ChatTemplate, ChatError> {
        self.template.get_or_init(|| ChatTemplate::new(self.tokenizer.clone(), None)).as_ref().map_err(Clone::clone)
    }

    pub fn encode_chat(&self, chat: &Chat) -> Result<Vec<u32>> {
        Ok(self.template()?.encode(chat)?)
    }

    /// Samples as the model recommends.
    pub fn generate(&self, prompt: Vec<u32>, max_tokens: usize) -> Result<Completion> {
        Ok(self.generator.complete(Request::new(prompt, self.sampling(), max_tokens), |_| true)?)
    }
}
