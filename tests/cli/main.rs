//! The commands, as users and their scripts meet them.

mod artifacts;
mod cached;
mod chat;
mod commands;
mod drafters;
mod encoders;
mod failures;
mod limits;
mod memory;
mod names;
mod outputs;
mod plans;
mod profiles;
mod replies;
mod repositories;
mod samples;
mod sandbox;
mod untidy;
mod upgrades;
mod vulkan;
