//! Serves models behind the APIs of OpenAI, Anthropic, Ollama and llama.cpp.
//!
//! Each module of `api` translates its requests into a `Job`, and the `Update`s of that job's `Run` back into its own
//! JSON. Nothing else knows a wire format.

mod access;
mod album;
mod api;
mod body;
mod connections;
mod error;
mod fields;
mod fleet;
mod guide;
mod job;
mod lines;
mod listen;
mod markdown;
mod metrics;
mod model;
mod options;
mod page;
mod respond;
mod routes;
mod run;
mod service;
mod site;
mod start;
mod store;
mod visit;

pub use guide::thinking_budget;
pub use listen::{ServeError, Server};
pub use model::{About, Model, Parts};
pub use options::Options;
