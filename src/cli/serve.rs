//! `powerinfer-serve`, and the flags that `up` shares with it.

pub mod models;
mod record;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use artifact::ByteSize;
use models::Served;

use super::{load, positive, sampling};
use crate::cache::Cache;
use crate::text_file;

/// Serves artifacts behind the APIs of OpenAI, Anthropic, Ollama and llama.cpp.
#[derive(clap::Parser)]
#[command(name = "powerinfer-serve", version)]
pub struct Args {
    /// Files from powerinfer-compile, folders of them, or names that `powerinfer list` shows
    #[arg(env = "POWERINFER_ARTIFACT", value_name = "ARTIFACT", required = true)]
    artifacts: Vec<PathBuf>,
    #[command(flatten)]
    flags: Flags,
}

#[derive(clap::Args)]
#[group(id = "serve")]
pub struct Flags {
    /// The address to listen on
    #[arg(long, env = "POWERINFER_HOST", default_value = "127.0.0.1")]
    host: String,
    /// The port to listen on; 0 takes any free one
    #[arg(long, env = "POWERINFER_PORT", default_value_t = 8080)]
    port: u16,
    /// The most replies to generate at once [default: 4, or as many as have room for their state]
    #[arg(long, env = "POWERINFER_PARALLEL", value_name = "N", value_parser = positive)]
    pub parallel: Option<usize>,
    /// Once this many requests wait, further ones get 429
    #[arg(long, env = "POWERINFER_QUEUE", value_name = "N", default_value_t = 64, value_parser = positive)]
    queue: usize,
    /// The key that clients must send
    #[arg(long, env = "POWERINFER_API_KEY", value_name = "KEY", hide_env_values = true)]
    api_key: Option<String>,
    /// Without a key, also answer when called by this name, as through a proxy; repeat it for several
    #[arg(long, env = "POWERINFER_ALLOW_HOST", value_name = "NAME", value_delimiter = ',', value_parser = host_name)]
    allow_host: Vec<String>,
    /// Let this origin's web pages call the server; repeat it, or give * for all
    #[arg(long, env = "POWERINFER_CORS", value_name = "ORIGIN", value_delimiter = ',', value_parser = origin)]
    cors: Vec<String>,
    /// A Jinja template that replaces the model's own
    #[arg(long, env = "POWERINFER_CHAT_TEMPLATE", value_name = "FILE")]
    chat_template: Option<PathBuf>,
    /// Give the GPU back after this long without a request
    #[arg(long, env = "POWERINFER_IDLE_UNLOAD", value_name = "SECONDS", value_parser = positive)]
    idle_unload: Option<usize>,
    /// Host memory in which conversations wait to be reused, such as 2GiB [default: a quarter of what is free, up to 4GiB]
    #[arg(long, env = "POWERINFER_HOST_CACHE", value_name = "SIZE")]
    host_cache: Option<ByteSize>,
    /// Also keep conversations on disk, up to this size, so that they need not be read again after a restart
    #[arg(long, env = "POWERINFER_DISK_CACHE", value_name = "SIZE")]
    disk_cache: Option<ByteSize>,
    /// The most chat models in memory at once, and as many that embed and that rank [default: as many as fit]
    #[arg(long, env = "POWERINFER_MAX_LOADED", value_name = "N", value_parser = positive)]
    max_loaded: Option<usize>,
    /// Never check guessed tokens in a step, even where that is faster
    #[arg(long, env = "POWERINFER_NO_SPECULATION", value_parser = clap::builder::BoolishValueParser::new())]
    no_speculation: bool,
    /// Count which neurons or experts fire, and keep adding that to this profile; no text is stored
    #[arg(long, env = "POWERINFER_RECORD_PROFILE", value_name = "FILE")]
    record_profile: Option<PathBuf>,
    #[command(flatten)]
    reasoning: sampling::Reasoning,
    #[command(flatten)]
    sampling: sampling::Flags,
    #[command(flatten)]
    pub load: load::Flags,
}

/// Browsers send an origin in lower case and with no path, and anything else would never match.
fn origin(text: &str) -> Result<String, String> {
    let origin = text.trim().trim_end_matches('/').to_ascii_lowercase();
    let is_origin = origin == "*" || origin.split_once("://").is_some_and(|(_, host)| !host.contains('/'));
    is_origin.then_some(origin).ok_or_else(|| "give a scheme and a host, such as http://localhost:3000, or *".into())
}

fn host_name(text: &str) -> Result<String, String> {
    let name = Some(text.trim()).filter(|name| !name.is_empty() && !name.contains(['/', ' ']));
    name.map(String::from).ok_or_else(|| "give a name without a scheme, such as llm.example.com".into())
}

impl Flags {
    pub fn check_count(&self, models: usize) -> Result<()> {
        ensure!(
            models == 1 || self.record_profile.is_none() && self.chat_template.is_none(),
            "--record-profile and --chat-template are for one model, and here are {models}; serve that one by itself"
        );
        Ok(())
    }
}

pub fn run(args: Args) -> Result<()> {
    serve(models::find(&args.artifacts)?, args.flags)
}

pub fn serve(served: Vec<Served>, flags: Flags) -> Result<()> {
    flags.check_count(served.len())?;
    models::check_names(served.iter().filter_map(|served| Some((served.name.as_deref()?, served.path.as_path()))))?;
    let options = server::Options {
        host: flags.host,
        port: flags.port,
        api_key: flags.api_key,
        most_loaded: flags.max_loaded.unwrap_or(usize::MAX),
        chat_template: flags.chat_template.as_deref().map(text_file::read).transpose()?,
        idle_unload: flags.idle_unload.map(|seconds| Duration::from_secs(seconds as u64)),
        host_cache_bytes: flags.host_cache.map(|size| size.0),
        ram_bytes: flags.load.ram.map(|size| size.0),
        queue: flags.queue,
        thinking: flags.reasoning.is_on(),
        thinking_budget: flags.reasoning.thinking_budget,
        sampling: flags.sampling.stated(),
        allowed_hosts: flags.allow_host,
        cors_origins: flags.cors,
        speculate: !flags.no_speculation,
        ..Default::default()
    };
    let mut recorder = None;
    let mut described = Vec::new();
    let artifacts = served.iter().map(models::open).collect::<Result<Vec<_>>>()?;
    let has_chat = artifacts.iter().any(|artifact| artifact.manifest().summary.task.is_generating());
    for (served, artifact) in served.into_iter().zip(artifacts) {
        let recording =
            flags.record_profile.as_ref().map(|path| record::Recorder::start(&artifact, path)).transpose()?;
        let reports;
        (recorder, reports) = recording.unzip();
        let (parallel, reuse_bytes) = (flags.parallel, options.host_cache_bytes);
        let mut settings =
            engine::Settings { parallel, reports, reuse_bytes, ..flags.load.settings_unless(flags.no_speculation) };
        let summary = &artifact.manifest().summary;
        // These are meant for the chat model.
        if has_chat && !summary.task.is_generating() {
            settings.context = None;
            if summary.gpus.is_empty() {
                settings.devices = engine::Settings::default().devices;
            }
        }
        described.push(models::describe(served, artifact, settings, flags.disk_cache)?);
    }
    if described.len() > 1 {
        let names: Vec<&str> = described.iter().map(|model| &*model.about.name).collect();
        tracing::info!("serving {names:?}; each is loaded when a request names it");
    }
    let server = server::Server::start(described, options)?;
    // A server needs no cache, and `ps` can still be told its address.
    let _listing = Cache::find().ok().and_then(|cache| cache.list_server(server.address()).ok());
    server.run_until_signal()?;
    recorder.map_or(Ok(()), record::Recorder::finish)
}
