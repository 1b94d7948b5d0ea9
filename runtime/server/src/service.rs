//! One model's side of the server, and the prompts that it can take.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use engine::generate::{self, GenerateError, Generator};
use text::{ChatError, ChatTemplate, Message, Prompt, Role, Sampling, Tokenizer};

use crate::album::Album;
use crate::error::{ApiError, Result};
use crate::fleet::{Errand, Fleet, Member};
use crate::guide::Guides;
use crate::job::{Conversation, ToolNeed};
use crate::metrics::Metrics;
use crate::model::Model;
use crate::options::Options;
use crate::store::Store;

/// Ordinary text has about four bytes to a token. Only runs of one character have more, and those are slow to encode.
const MOST_TOKEN_BYTES: usize = 16;
/// A shorter prompt is always encoded, so that an error has the exact count.
const SHORT_PROMPT_BYTES: usize = 1 << 20;

/// Claude Code heads its system prompt with this line, and changes it with each request.
const BILLING_LINE: &str = "x-anthropic-billing-header:";

/// What the services of all models share.
pub struct Common {
    pub options: Options,
    pub fleet: Fleet,
    pub metrics: Metrics,
    pub responses: Arc<Store>,
    pub started_at: u64,
}

pub struct Service {
    pub common: Arc<Common>,
    pub model: Arc<Model>,
    pub generator: Arc<Generator>,
    pub tokenizer: Arc<Tokenizer>,
    pub template: Result<ChatTemplate, ChatError>,
    pub guides: Guides,
}

#[derive(Clone, Debug, thiserror::Error)]
pub enum StartError {
    #[error("{0}")]
    Vocabulary(String),
    #[error(transparent)]
    Template(#[from] ChatError),
    #[error(transparent)]
    Load(#[from] GenerateError),
}

impl Service {
    /// It loads no weights.
    pub fn new(model: Arc<Model>, common: Arc<Common>) -> Result<Self, StartError> {
        let vocabulary = model.parts.vocabulary().map_err(StartError::Vocabulary)?;
        let tokenizer =
            Arc::new(Tokenizer::new(vocabulary).map_err(|error| StartError::Vocabulary(error.to_string()))?);
        let template = match ChatTemplate::new(tokenizer.clone(), common.options.chat_template.as_deref()) {
            template if !model.about.task.is_generating() => template,
            Err(error) if common.options.chat_template.is_some() => return Err(error.into()),
            template => template.inspect_err(|error| tracing::warn!("chat requests will be refused: {error}")),
        };
        let Options { queue, idle_unload, host_cache_bytes, patience, .. } = common.options;
        let scheduling = generate::Options {
            parallel: model.parallel,
            disk_cache: model.disk_cache.clone(),
            times_guesses: true,
            queue,
            idle_unload,
            host_cache_bytes,
            patience,
        };
        let own = model.clone();
        let mut lacks_tools =
            model.about.task.is_generating() && template.as_ref().is_ok_and(|template| !template.knows_tools());
        let load = move || {
            let stepper = own.parts.load()?;
            if std::mem::take(&mut lacks_tools) {
                tracing::info!(
                    "the chat template has no tool calls in a known form, so any tools are described in words"
                );
            }
            Ok(stepper)
        };
        let generator = Generator::unloaded(load, tokenizer.clone(), scheduling, model.about.context)?;
        let guides = Guides::new(tokenizer.clone());
        Ok(Service { common, model, generator: Arc::new(generator), tokenizer, template, guides })
    }

    pub fn name(&self) -> &str {
        &self.model.about.name
    }

    /// Runs the errand once the model is loaded.
    pub fn send(&self, errand: impl Errand + 'static) -> Result<(), GenerateError> {
        let member = Member { model: self.model.clone(), generator: self.generator.clone() };
        self.common.fleet.send(&member, Box::new(errand))
    }

    /// Unloads the model now, or if it has requests, once they end.
    pub fn unload(&self) -> Result<(), GenerateError> {
        self.generator.unload_when_idle_for(Some(Duration::ZERO));
        self.generator.unload()
    }

    /// For a request that states nothing.
    pub fn usual_sampling(&self) -> Sampling {
        Sampling::recommended(&self.tokenizer.vocabulary().sampling).with(&self.common.options.sampling)
    }

    /// It is empty if there is none.
    pub fn template_source(&self) -> &str {
        let own = self.tokenizer.vocabulary().chat_template.as_deref();
        self.common.options.chat_template.as_deref().or(own).unwrap_or_default()
    }

    /// For the images of one request.
    pub fn album(&self) -> Album {
        Album::new(self.model.about.images.as_ref())
    }

    /// Settles what the model is shown.
    pub fn prompt(&self, conversation: &mut Conversation) -> Result<Prompt> {
        let (template, Conversation { chat, tool_use, thinking, .. }) = (self.template.as_ref()?, conversation);
        if chat.messages.is_empty() && chat.reply_start.is_empty() {
            return Err(ApiError::invalid("the conversation says nothing; add a message from the user"));
        }
        let names: BTreeSet<_> = tool_use.offered.iter().filter_map(|tool| tool["function"]["name"].as_str()).collect();
        if let Some(name) = tool_use.only.iter().flatten().find(|name| !names.contains(name.as_str())) {
            let problem =
                format!("names {name:?}, which is not among the `tools`, or is hosted, deferred or withdrawn");
            return Err(ApiError::about("tool_choice", problem));
        }
        let has_none = tool_use.offered.is_empty() || tool_use.only.as_ref().is_some_and(BTreeSet::is_empty);
        if has_none && tool_use.need == ToolNeed::Required {
            return Err(ApiError::about(
                "tool_choice",
                "demands a call, but there is no tool that this server can call",
            ));
        } else if has_none && !chat.tools.is_empty() {
            tool_use.need = ToolNeed::Forbidden;
        }
        // The tools head the prompt, so they stay in it wherever a call can be prevented in another way.
        if tool_use.need == ToolNeed::Forbidden && template.call_token().is_none() {
            chat.tools.clear();
        }
        if let Some(thinking) = thinking.or(self.common.options.thinking) {
            chat.variables.entry("enable_thinking").or_insert(thinking.into());
        }
        let system = chat.messages.first_mut().filter(|first| first.role == Role::System);
        if let Some(system) = system.filter(|system| system.content.starts_with(BILLING_LINE)) {
            system.content = system.content.split_once('\n').map_or("", |(_, rest)| rest.trim_start()).into();
        }
        // Templates drop earlier reasoning and trim white space, so neither counts, but each message takes a token.
        let message_bytes = |message: &Message| {
            let said = message.content.rsplit(template.format().thought.close).next().unwrap_or_default();
            said.trim().len() + MOST_TOKEN_BYTES
        };
        let tool_bytes = chat.tools.iter().map(|tool| tool.to_string().len());
        self.check_size(chat.messages.iter().map(message_bytes).chain(tool_bytes).sum())?;
        let prompt = template.prompt(chat).map_err(|error| ApiError::from(&error))?;
        self.check_size(prompt.len_bytes()).map(|()| prompt)
    }

    pub fn check_length(&self, tokens: usize) -> Result<()> {
        Ok(GenerateError::check_length(tokens, self.generator.status().context)?)
    }

    /// Refuses now what the generator would, which may be only after a load.
    pub fn check_prompt(&self, prompt: &[u32]) -> Result<()> {
        Ok(self.generator.check(prompt)?)
    }

    /// Saves encoding megabytes that cannot fit.
    pub fn check_size(&self, text_bytes: usize) -> Result<()> {
        let (least, context) = (text_bytes / MOST_TOKEN_BYTES, self.generator.status().context);
        if text_bytes < SHORT_PROMPT_BYTES || least < context {
            return Ok(());
        }
        let message = format!(
            "the prompt has at least {text_bytes} bytes, which count as {least} tokens, but the context holds \
             {context}, including the reply; shorten the prompt, or raise --ctx"
        );
        Err(ApiError::too_long(message, least, context))
    }
}

/// Seconds since 1970.
pub fn now() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |time| time.as_secs())
}
