//! Packs texts into the steps of a model that embeds or ranks.
