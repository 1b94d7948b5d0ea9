//! How a server is set up.

use std::time::Duration;

use text::SamplingDefaults;

#[derive(Clone)]
pub struct Options {
    pub host: String,
    /// 0 takes any free port.
    pub port: u16,
    pub api_key: Option<String>,
    /// The most models of one task in memory at once.
    pub most_loaded: usize,
    /// The host memory that they may take together. `None` takes what is free at the start.
    pub ram_bytes: Option<u64>,
    /// Once this many wait, further requests get 429.
    pub queue: usize,
    /// Jinja source that replaces the model's own.
    pub chat_template: Option<String>,
    /// Whether the model thinks when a request does not say. `None` leaves that to the template.
    pub thinking: Option<bool>,
    /// Tokens after which the reasoning is closed, for requests that do not say.
    pub thinking_budget: Option<usize>,
    /// For requests that do not say, in place of what the model recommends.
    pub sampling: SamplingDefaults,
    /// Names by which a server on loopback may be called without a key, beside `localhost` and its address.
    pub allowed_hosts: Vec<String>,
    /// The most memory that all requests hold together.
    pub request_bytes: usize,
    /// Origins whose web pages may call the server, or `*` for all.
    pub cors_origins: Vec<String>,
    pub idle_unload: Option<Duration>,
    /// Host memory in which conversations wait to be reused. `None` takes a share of what is free.
    pub host_cache_bytes: Option<u64>,
    /// Whether steps also check guesses from the context, when that is faster.
    pub speculate: bool,
    /// How long a client may take over a request's headers, and again over its body. The model gets as long for a step,
    /// beyond what its rows should need.
    pub patience: Duration,
}

impl Default for Options {
    fn default() -> Self {
        let engine::generate::Options { queue, idle_unload, host_cache_bytes, patience, .. } = Default::default();
        Options {
            host: "127.0.0.1".into(),
            port: 8080,
            api_key: None,
            most_loaded: usize::MAX,
            ram_bytes: None,
            queue,
            chat_template: None,
            thinking: None,
            thinking_budget: None,
            sampling: SamplingDefaults::default(),
            allowed_hosts: Vec::new(),
            request_bytes: 512 << 20,
            cors_origins: Vec::new(),
            idle_unload,
            host_cache_bytes,
            speculate: true,
            patience,
        }
    }
}
