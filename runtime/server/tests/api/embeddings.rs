//! Embeddings and reranking.
