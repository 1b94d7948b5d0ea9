//! The flags of every command that runs an artifact.

use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use artifact::{Artifact, ByteSize};
use engine::{Devices, Engine, Settings};
use kernels_ir::table::MAX_GUESSES;

use super::{positive, tokens};

#[derive(Clone, clap::Args)]
#[group(id = "load")]
pub struct Flags {
    /// The most tokens in one prompt and its reply, such as 64k [default: what the artifact left room for]
    #[arg(long, env = "POWERINFER_CTX", value_name = "N", value_parser = tokens)]
    pub ctx: Option<usize>,
    /// The most RAM to use, such as 12GiB; weights past that are read from disk [default: what is free, or the artifact's own]
    #[arg(long, env = "POWERINFER_RAM", value_name = "SIZE")]
    pub ram: Option<ByteSize>,
    /// CPU threads [default: one for each physical core]
    #[arg(long, env = "POWERINFER_THREADS", value_name = "N", value_parser = positive)]
    threads: Option<usize>,
    /// The card for each planned GPU, such as 0,1; or sim, the interpreter
    #[arg(long, env = "POWERINFER_DEVICES", value_name = "LIST", default_value = "auto")]
    devices: Devices,
    /// Guesses that each step of a reply checks, from 0 to 7 [default: as many as prove fastest]
    #[arg(long, env = "POWERINFER_DRAFT_TOKENS", value_name = "N", value_parser = guesses)]
    pub draft_tokens: Option<usize>,
}

fn guesses(text: &str) -> Result<usize, String> {
    let count = text.trim().parse().ok().filter(|&count| count <= MAX_GUESSES);
    count.ok_or_else(|| format!("give a whole number from 0 to {MAX_GUESSES}"))
}

impl Flags {
    pub fn settings(&self) -> Settings {
        let Self { ctx: context, ram, threads, devices, draft_tokens } = self.clone();
        Settings { threads, devices, context, draft_tokens, ram: ram.map(|size| size.0), ..Settings::default() }
    }

    /// The same under `--no-speculation`, if that is given.
    pub fn settings_unless(&self, no_speculation: bool) -> Settings {
        Settings { draft_tokens: if no_speculation { Some(0) } else { self.draft_tokens }, ..self.settings() }
    }

    pub fn load(&self, path: &Path) -> Result<(Arc<Artifact>, Engine)> {
        let artifact = Arc::new(Artifact::open(path)?);
        let engine = Engine::load(&artifact, &self.settings())?;
        Ok((artifact, engine))
    }
}
