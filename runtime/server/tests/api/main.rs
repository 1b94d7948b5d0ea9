//! Checks the server over loopback, with a model that recites a script.

mod agents;
mod deferred;
mod embeddings;
mod families;
mod formats;
mod harness;
mod images;
mod limits;
mod llama;
mod models;
mod ollama;
mod openai;
mod operation;
mod options;
