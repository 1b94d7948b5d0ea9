//! What the requests for all models share, and which model a request means.

use std::sync::{Arc, OnceLock};

use axum::http::StatusCode;
use engine::Task;
use engine::generate::Status;

use crate::error::{ApiError, Result};
use crate::fleet::Fleet;
use crate::metrics::Metrics;
use crate::model::{About, Model};
use crate::options::Options;
use crate::service::{Common, Service, StartError, now};
use crate::visit::Memory;

/// An error names no more than this many, since a folder can hold any number.
const MOST_NAMED: usize = 100;

/// What a request wants of a model.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Work {
    Generate,
    Embed,
    Rank,
}

impl Work {
    pub fn of(about: &About) -> Self {
        match about.task {
            Task::Embed(_) => Work::Embed,
            Task::Rank { .. } => Work::Rank,
            Task::Generate | Task::See(_) => Work::Generate,
        }
    }

    /// Its name among a model's capabilities.
    pub fn capability(self) -> &'static str {
        match self {
            Work::Generate => "completion",
            Work::Embed => "embedding",
            Work::Rank => "rerank",
        }
    }

    fn model(self) -> &'static str {
        match self {
            Work::Generate => "a chat model",
            Work::Embed => "an embedding model",
            Work::Rank => "a reranker",
        }
    }

    fn path(self) -> &'static str {
        match self {
            Work::Generate => "/v1/chat/completions",
            Work::Embed => "/v1/embeddings",
            Work::Rank => "/v1/rerank",
        }
    }
}

pub struct Site {
    pub common: Arc<Common>,
    pub is_on_loopback: bool,
    pub memory: Memory,
    models: Vec<Entry>,
}

pub struct Entry {
    model: Arc<Model>,
    /// A tokenizer takes a moment and tens of megabytes, which a model that nobody asks for is spared.
    service: OnceLock<Result<Arc<Service>, StartError>>,
}

impl Entry {
    pub fn about(&self) -> &About {
        &self.model.about
    }

    pub fn status(&self) -> Status {
        match self.service.get() {
            Some(Ok(service)) => service.generator.status(),
            Some(Err(error)) => Status { fault: Some(error.to_string()), ..Status::default() },
            None => Status::default(),
        }
    }

    pub fn context(&self) -> usize {
        Some(self.status().context).filter(|&context| context > 0).unwrap_or(self.about().context)
    }
}

impl Site {
    pub fn new(models: Vec<Model>, options: Options, is_on_loopback: bool) -> std::io::Result<Self> {
        let memory = Memory::new(options.request_bytes);
        let fleet = Fleet::start(&options)?;
        let common = Common { options, fleet, metrics: Metrics::new(), responses: Arc::default(), started_at: now() };
        let entry = |model| Entry { model: Arc::new(model), service: OnceLock::new() };
        Ok(Site { common: Arc::new(common), is_on_loopback, memory, models: models.into_iter().map(entry).collect() })
    }

    pub fn models(&self) -> &[Entry] {
        &self.models
    }

    /// For a question about a model of any kind. Without a known name, it is as a chat request would be taken.
    pub fn find(&self, name: Option<&str>) -> Result<&Entry> {
        let first = Work::of(self.models[0].about());
        let usual = if self.doing(Work::Generate).next().is_some() { Work::Generate } else { first };
        name.and_then(|name| self.named(name)).map_or_else(|| self.find_for(usual, name), Ok)
    }

    /// A request that names none means the first that can do the work, and so does an unknown name if only one can.
    fn find_for(&self, work: Work, name: Option<&str>) -> Result<&Entry> {
        let name = name.filter(|name| !name.is_empty());
        let able: Vec<&Entry> = self.doing(work).take(MOST_NAMED).collect();
        let names = || Vec::from_iter(able.iter().map(|entry| &*entry.about().name)).join(", ");
        let error = |status, message| ApiError { param: Some("model".into()), ..ApiError::new(status, message) };
        let wanted = work.model();
        match (name.and_then(|name| self.named(name)), &able[..], name) {
            (Some(entry), ..) if Work::of(entry.about()) == work => Ok(entry),
            (None, [first, ..], None) | (None, [first], _) => Ok(first),
            (Some(entry), ..) => {
                let own = Work::of(entry.about());
                let remedy = match able.is_empty() {
                    true => format!("start the server with {wanted} too"),
                    false => format!("for {wanted}, name {}", names()),
                };
                let message =
                    format!("{:?} is {}, which answers at {}; {remedy}", entry.about().name, own.model(), own.path());
                Err(error(StatusCode::BAD_REQUEST, message))
            }
            (None, [], _) => {
                let path = Work::of(self.models[0].about()).path();
                let message = format!(
                    "this request needs {wanted}, and this server has none; start it with one too, or call {path}"
                );
                Err(error(StatusCode::BAD_REQUEST, message))
            }
            (None, _, Some(name)) => {
                let name = &name[..name.floor_char_boundary(200)];
                let message = format!("model {name:?} not found; this server has {}", names());
                Err(error(StatusCode::NOT_FOUND, message).with_code("model_not_found"))
            }
        }
    }

    fn doing(&self, work: Work) -> impl Iterator<Item = &Entry> {
        self.models.iter().filter(move |entry| Work::of(entry.about()) == work)
    }

    fn named(&self, name: &str) -> Option<&Entry> {
        // Ollama's clients add this tag, and its names have no case.
        let bare = name.strip_suffix(":latest").unwrap_or(name);
        let exact = self.models.iter().find(|entry| entry.about().name == name);
        exact.or_else(|| self.models.iter().find(|entry| entry.about().name.eq_ignore_ascii_case(bare)))
    }

    /// It blocks the first time, and loads no weights.
    pub fn open(&self, entry: &Entry) -> Result<Arc<Service>, StartError> {
        entry.service.get_or_init(|| Service::new(entry.model.clone(), self.common.clone()).map(Arc::new)).clone()
    }

    /// Of a model that can do the work, or without that, of any kind.
    pub fn service(&self, work: Option<Work>, name: Option<&str>) -> Result<Arc<Service>> {
        let entry = work.map_or_else(|| self.find(name), |work| self.find_for(work, name))?;
        self.open(entry).map_err(|error| ApiError::new(StatusCode::SERVICE_UNAVAILABLE, error.to_string()))
    }
}
