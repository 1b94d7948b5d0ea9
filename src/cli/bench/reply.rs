//! `powerinfer bench --text`: times a real reply with speculation and without.

use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use artifact::Artifact;
use engine::generate::{Event, Generator, Request, Reuse};
use serde::Serialize;
use text::{Chat, Message, Role, Sampling};

use super::Args;
use crate::cli::{print, report};
use crate::runner::Runner;

/// The two ways take turns, so that a machine whose speed drifts treats them alike.
const ROUNDS: u64 = 3;

#[derive(Serialize)]
struct Speeds {
    prompt_tokens: usize,
    /// In the last round.
    reply_tokens: usize,
    decode_tps: f64,
    plain_decode_tps: f64,
    speedup: f64,
    /// By the processor time of all threads, which other work on the machine disturbs less.
    cpu_speedup: f64,
    drafted_tokens: u64,
    accepted_tokens: u64,
    /// Whether each round's two replies were equal.
    same_reply: bool,
    reply: String,
}

/// What followed the replies' first tokens.
#[derive(Default)]
struct Totals {
    tokens: usize,
    wall: Duration,
    processor: Duration,
}

impl Totals {
    fn add(&mut self, generator: &Generator, request: Request) -> Result<Vec<u32>> {
        let (sender, events) = mpsc::channel();
        let sink = move |_, event| drop(sender.send((event, Instant::now(), system::processor_time())));
        let _tickets = generator.submit(vec![request], sink)?;
        let (mut reply, mut last) = (Vec::new(), None);
        for (event, wall, processor) in events {
            match event {
                Event::Token(sampled) => reply.push(sampled.token),
                Event::EndToken => {}
                Event::Ended(Err(error)) => return Err(error.into()),
                _ => continue,
            }
            if let Some((wall_before, processor_before)) = last.replace((wall, processor)) {
                self.tokens += 1;
                self.wall += wall - wall_before;
                self.processor += processor - processor_before;
            }
        }
        Ok(reply)
    }

    fn rates(&self) -> [f64; 2] {
        [self.wall, self.processor].map(|time| self.tokens as f64 / time.as_secs_f64())
    }
}

pub fn run(artifact: Arc<Artifact>, text: String, args: &Args) -> Result<()> {
    let summary = artifact.manifest().summary.clone();
    let runner = Runner::start(artifact, args.load.settings())?;
    let prompt = match args.raw {
        true => runner.tokenizer.encode_prompt(&text),
        false => runner.encode_chat(&Chat { messages: vec![Message::new(Role::User, text)], ..Chat::default() })?,
    };
    let request = |speculate, round: u64| {
        // A seed turns speculation off on a GPU, and keeps a drafter from drawing its guesses.
        let seed = (summary.gpus.is_empty() && summary.drafter.is_none()).then_some(round);
        let sampling = Sampling { temperature: args.temperature.unwrap_or(0.0), seed, ..runner.sampling() };
        // Without reuse, a plain reply does not run the drafter at all.
        Request { speculate, reuse: Reuse::Never, ..Request::new(prompt.clone(), sampling, args.generate) }
    };
    // This brings in the weights and the clocks.
    Totals::default().add(&runner.generator, Request { max_tokens: args.generate.min(32), ..request(false, 0) })?;
    let (mut plain, mut speculative) = (Totals::default(), Totals::default());
    let (mut reply, mut same_reply) = (Vec::new(), true);
    for round in 0..ROUNDS {
        reply = speculative.add(&runner.generator, request(true, round))?;
        same_reply &= reply == plain.add(&runner.generator, request(false, round))?;
    }
    ensure!(plain.tokens.min(speculative.tokens) > 0, "the reply is too short to time; give another --text");

    let ([decode_tps, cpu_tps], [plain_decode_tps, plain_cpu_tps]) = (speculative.rates(), plain.rates());
    let counts = runner.generator.status().speculation;
    let speeds = Speeds {
        prompt_tokens: prompt.len(),
        reply_tokens: reply.len(),
        decode_tps,
        plain_decode_tps,
        speedup: decode_tps / plain_decode_tps,
        cpu_speedup: cpu_tps / plain_cpu_tps,
        drafted_tokens: counts.drafted,
        accepted_tokens: counts.accepted,
        same_reply,
        reply: runner.tokenizer.decode(&reply),
    };
    if args.json {
        return print(serde_json::to_string(&speeds)?);
    }
    let Speeds { prompt_tokens, reply_tokens, speedup, cpu_speedup, .. } = speeds;
    let sameness = if same_reply { "the same" } else { "different" };
    print(report::plain(&format!("model    {} for {}", summary.model, summary.target)))?;
    print(format_args!("reply    {reply_tokens} tokens after {prompt_tokens}, {sameness} with and without guesses"))?;
    print(format_args!("plain    {plain_decode_tps:.1} tokens a second"))?;
    print(format_args!("guessed  {decode_tps:.1} tokens a second: {speedup:.2}x, or {cpu_speedup:.2}x by CPU time"))?;
    let guessers = match summary.drafter.filter(|drafter| drafter.tokens > 0) {
        Some(drafter) => format!("{} and repeats", drafter.name),
        None => "repeats alone, with no drafter".into(),
    };
    print(report::plain(&format!("guesses  {} right of {} checked, from {guessers}", counts.accepted, counts.drafted)))
}
