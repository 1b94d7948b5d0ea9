//! Queues the texts that a model embeds or ranks.
