//! Counts what the server does, for Prometheus.

use axum::http::StatusCode;
use engine::ExpertTraffic;
use engine::generate::Status;
use prometheus_client::metrics::counter::{ConstCounter, Counter};
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;

pub struct Metrics {
    pub prompt_tokens: Counter,
    pub cached_tokens: Counter,
    pub generated_tokens: Counter,
    pub embedded_inputs: Counter,
    pub embedded_tokens: Counter,
    pub cancelled: Counter,
    pub failed: Counter,
    pub first_token_seconds: Histogram,
    pub token_seconds: Histogram,
    pub embedding_seconds: Histogram,
    responses: Family<[(&'static str, u16); 1], Counter>,
}

impl Metrics {
    pub fn new() -> Self {
        Metrics {
            prompt_tokens: Counter::default(),
            cached_tokens: Counter::default(),
            generated_tokens: Counter::default(),
            embedded_inputs: Counter::default(),
            embedded_tokens: Counter::default(),
            cancelled: Counter::default(),
            failed: Counter::default(),
            first_token_seconds: Histogram::new(exponential_buckets(0.01, 2.0, 17)),
            token_seconds: Histogram::new(exponential_buckets(0.001, 2.0, 14)),
            embedding_seconds: Histogram::new(exponential_buckets(0.001, 2.0, 20)),
            responses: Family::default(),
        }
    }

    pub fn count_response(&self, status: StatusCode) {
        self.responses.get_or_create(&[("status", status.as_u16())]).inc();
    }

    /// In the OpenMetrics text format, for all models together. `held_back` requests wait for theirs to load.
    pub fn encode(&self, statuses: &[Status], held_back: usize, request_bytes: usize) -> String {
        let sum = |count: fn(&Status) -> u64| statuses.iter().map(count).sum::<u64>();
        let mut registry = Registry::with_prefix("powerinfer");
        let counters = [
            ("prompt_tokens", "Tokens in prompts, reused ones included", &self.prompt_tokens),
            ("cached_tokens", "Prompt tokens that were found in the cache", &self.cached_tokens),
            ("generated_tokens", "Tokens generated", &self.generated_tokens),
            ("embedded_inputs", "Texts that were embedded or ranked", &self.embedded_inputs),
            ("embedded_tokens", "Tokens in those texts", &self.embedded_tokens),
            ("requests_cancelled", "Requests whose client left before the end", &self.cancelled),
            ("requests_failed", "Requests that failed while their model ran", &self.failed),
        ];
        for (name, help, counter) in counters {
            registry.register(name, help, counter.clone());
        }
        registry.register("http_responses", "Responses by status", self.responses.clone());
        let first = "Time from a request to its first token, the queue included";
        registry.register("time_to_first_token_seconds", first, self.first_token_seconds.clone());
        registry.register("time_per_token_seconds", "Time between a reply's tokens", self.token_seconds.clone());
        let whole = "Time from a request for embeddings or ranks to its results, the queue included";
        registry.register("embedding_seconds", whole, self.embedding_seconds.clone());
        let gauges = [
            (
                "sequences_running",
                "Replies being generated, and requests being embedded",
                sum(|status| status.running as u64),
            ),
            ("sequences_waiting", "Replies in the queue", sum(|status| status.waiting as u64) + held_back as u64),
            ("cache_pages", "Pages in the cache", sum(|status| status.pages as u64)),
            ("cache_pages_in_use", "Pages that running replies hold", sum(|status| status.pages_in_use as u64)),
            ("cache_pages_kept", "Pages kept for later prompts to reuse", sum(|status| status.pages_kept as u64)),
            ("cache_pages_parked", "Pages that wait in host memory", sum(|status| status.pages_parked as u64)),
            ("checkpoints", "Copies of recurrent state in host memory", sum(|status| status.checkpoints as u64)),
            (
                "host_cache_bytes",
                "Memory of the parked pages and the checkpoints",
                sum(|status| status.host_cache_bytes),
            ),
            ("request_bytes", "Memory that the requests under way hold", request_bytes as u64),
            ("model_loaded", "Models that are in memory", sum(|status| status.is_loaded.into())),
        ];
        for (name, help, value) in gauges {
            registry.register(name, help, ConstGauge::new(value as i64));
        }
        let gpus = Family::<[(&str, usize); 1], Gauge>::default();
        for (gpu, &bytes) in statuses.iter().flat_map(|status| status.gpu_bytes.iter().enumerate()) {
            gpus.get_or_create(&[("gpu", gpu)]).inc_by(bytes as i64);
        }
        registry.register("gpu_memory_bytes", "Memory allocated on each GPU, beyond the driver's context", gpus);
        let experts = statuses.iter().filter_map(|status| status.experts).reduce(|a, b| ExpertTraffic {
            wanted: a.wanted + b.wanted,
            missed: a.missed + b.missed,
            link_bytes: a.link_bytes + b.link_bytes,
            cpu_bytes: a.cpu_bytes + b.cpu_bytes,
        });
        let experts = experts.iter().flat_map(|experts| {
            [
                ("expert_hits", "Experts that decoding found on a GPU", experts.wanted.saturating_sub(experts.missed)),
                ("expert_misses", "Experts that decoding did not find on a GPU", experts.missed),
                ("expert_link_bytes", "Missed experts that were copied to a GPU", experts.link_bytes),
                ("expert_cpu_bytes", "Missed experts that the CPU computed", experts.cpu_bytes),
            ]
        });
        let speculation = [
            ("draft_tokens", "Tokens that were guessed and checked", sum(|status| status.speculation.drafted)),
            ("draft_tokens_accepted", "Guessed tokens that were right", sum(|status| status.speculation.accepted)),
            (
                "draft_rollbacks",
                "Wrong guesses that took recurrent state back",
                sum(|status| status.speculation.rollbacks),
            ),
        ];
        for (name, help, value) in experts.chain(speculation) {
            registry.register(name, help, ConstCounter::new(value));
        }
        let mut text = String::new();
        prometheus_client::encoding::text::encode(&mut text, &registry).expect("a string accepts any text");
        text
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_gpu_and_the_experts_are_shown_where_there_are_any() {
        let experts = Some(ExpertTraffic { wanted: 10, missed: 3, ..ExpertTraffic::default() });
        let text = Metrics::new().encode(&[Status { gpu_bytes: vec![5, 6], experts, ..Status::default() }], 0, 0);
        for line in ["gpu_memory_bytes{gpu=\"1\"} 6", "expert_hits_total 7", "expert_misses_total 3"] {
            assert!(text.contains(&format!("\npowerinfer_{line}\n")), "{text}");
        }
        assert!(!Metrics::new().encode(&[Status::default()], 0, 0).contains("expert"));
    }
}
