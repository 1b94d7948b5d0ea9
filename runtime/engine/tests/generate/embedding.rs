//! Embedding through a generator.
