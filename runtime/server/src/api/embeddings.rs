//! Reads requests for embeddings and for ranking, in each API's form.

mod inputs;
mod rerank;
mod run;
mod vectors;

use engine::Passage;
pub use rerank::rerank;
pub use run::Pending;
pub use vectors::{llama, ollama, ollama_legacy, openai, unprefixed};

use crate::job::Stay;

/// A request that has been understood.
pub struct Order {
    passages: Vec<Passage>,
    stay: Stay,
    write: Box<dyn FnOnce(Results) -> String + Send>,
}

/// What an answer's JSON is made from.
struct Results {
    /// A vector for each passage, or its one score. All are finite.
    vectors: Vec<Vec<f32>>,
    tokens: usize,
    load_ns: u64,
    total_ns: u64,
}
