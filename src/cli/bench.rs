//! `powerinfer bench`: times prefill and decoding on seeded random tokens, as `llama-batched-bench` does.

mod reply;
mod rounds;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Result, ensure};
use artifact::{Artifact, ByteSize};
use engine::{Engine, Row, Settings, Stepper, Wanted};
use rand::rngs::StdRng;
use rand::seq::{IndexedMutRandom, IndexedRandom};
use rand::{Rng, SeedableRng};
use serde::Serialize;

use super::{compile, load, positive, print, report, sampling, tokens, up};
use crate::text_file;

#[derive(clap::Args)]
pub struct Args {
    /// An artifact, or a model to compile as `up` does
    model: String,
    /// Tokens to prefill in each sequence
    #[arg(long, value_name = "N", default_value_t = 512, value_parser = tokens)]
    prompt: usize,
    /// Tokens to decode after them
    #[arg(long, value_name = "N", default_value_t = 64, value_parser = positive)]
    generate: usize,
    /// Sequences to decode at once
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = positive)]
    parallel: usize,
    /// Decode tokens from a set of this many, one of which is replaced at every fourth step, as a topic drifts
    #[arg(long, value_name = "N", value_parser = positive)]
    topic: Option<usize>,
    /// Time the reply to this message instead, with speculation and without
    #[arg(long, value_name = "FILE", conflicts_with_all = ["prompt", "parallel", "topic"])]
    text: Option<PathBuf>,
    /// Continue the text, without the chat template
    #[arg(long, requires = "text")]
    raw: bool,
    /// Of that reply [default: 0, which always takes the likeliest token]
    #[arg(long, value_name = "T", requires = "text", value_parser = sampling::temperature)]
    temperature: Option<f32>,
    /// Print the speeds as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    load: load::Flags,
    #[command(flatten)]
    compile: compile::Flags,
}

#[derive(Serialize)]
struct Speeds {
    prefill_tps: f64,
    /// For all the sequences together.
    decode_tps: f64,
    /// What the plan expected for one sequence with this prompt, from the target's figures.
    predicted_decode_tps: f64,
    predicted_prefill_tps: f64,
    /// All that crossed a link for the prompt, either way.
    prefill_link_bytes_per_token: u64,
    decode_bytes_per_token: u64,
    /// The weights that the CPU read while decoding.
    cpu_bytes_per_token: u64,
    /// The weights that crossed a link while decoding.
    link_bytes_per_token: u64,
    /// What was read from the disk for each token of the reply, and of the prompt.
    disk_bytes_per_token: u64,
    prefill_disk_bytes_per_token: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    expert_hit_rate: Option<f64>,
    #[serde(flatten)]
    rounds: Option<rounds::Rounds>,
}

struct Bench {
    engine: Engine,
    pages: Vec<Vec<u32>>,
    random: StdRng,
    /// The tokens that are drawn from, unless it is empty.
    topic: Vec<u32>,
}

impl Bench {
    /// Runs a step over random tokens at these sequences and positions. Logits are computed where `wanted` says.
    fn step(
        &mut self,
        places: impl Iterator<Item = (usize, usize)>,
        wanted: impl Fn(usize) -> bool,
    ) -> Result<Vec<Row>> {
        let row = |(sequence, position): (usize, usize)| Row {
            token: self.token(),
            position: position as u32,
            sequence,
            wants_logits: wanted(position),
        };
        let (rows, pages): (Vec<Row>, Vec<&[u32]>) =
            (places.map(row).collect(), self.pages.iter().map(Vec::as_slice).collect());
        self.engine.step(&rows, &pages, &mut |_, logits| _ = std::hint::black_box(logits))?;
        Ok(rows)
    }

    fn token(&mut self) -> u32 {
        let vocabulary = self.engine.limits().vocabulary as u32;
        self.topic.choose(&mut self.random).copied().unwrap_or_else(|| self.random.random_range(0..vocabulary))
    }

    /// Has any drafter take in the rows of a chunk, as it does when it serves.
    fn follow(&mut self, mut rows: Vec<Row>) -> Result<()> {
        let Some(drafter) = self.engine.guessing().drafter.filter(|drafter| drafter.stores) else { return Ok(()) };
        rows.iter_mut().for_each(|row| row.wants_logits = false);
        let pages: Vec<&[u32]> = self.pages.iter().map(Vec::as_slice).collect();
        for rows in rows.chunks(if drafter.reads_state { rows.len() } else { self.engine.limits().prefill_rows }) {
            self.engine.draft(rows, &pages, Wanted::NOTHING)?;
        }
        Ok(())
    }

    /// Returns tokens a second.
    fn prefill(&mut self, tokens: usize) -> Result<f64> {
        let start = Instant::now();
        for sequence in 0..self.pages.len() {
            let mut first = 0;
            while first < tokens {
                let end = first + self.engine.limits().chunk_rows(tokens - first);
                let rows =
                    self.step((first..end).map(|position| (sequence, position)), |position| position + 1 == tokens)?;
                self.follow(rows)?;
                first = end;
            }
        }
        Ok((self.pages.len() * tokens) as f64 / start.elapsed().as_secs_f64())
    }

    /// Returns tokens a second.
    fn decode(&mut self, first: usize, tokens: usize) -> Result<f64> {
        let (start, sequences): (_, Vec<usize>) = (Instant::now(), (0..self.pages.len()).collect());
        for position in first..first + tokens {
            if let Some(token) = self.topic.choose_mut(&mut self.random).filter(|_| position % 4 == 0) {
                *token = self.random.random_range(0..self.engine.limits().vocabulary as u32);
            }
            for batch in sequences.chunks(self.engine.limits().decode_rows) {
                self.step(batch.iter().map(|&sequence| (sequence, position)), |_| true)?;
            }
        }
        Ok((sequences.len() * tokens) as f64 / start.elapsed().as_secs_f64())
    }
}

pub fn run(mut args: Args) -> Result<()> {
    args.compile.ram = args.load.ram;
    let text = args.text.as_deref().map(text_file::read).transpose()?;
    let path = up::artifact_or_compiled(
        &args.model,
        &args.compile,
        args.load.ctx,
        (args.parallel > 1).then_some(args.parallel.max(super::PARALLEL)),
    )?;
    let artifact = Arc::new(Artifact::open(&path)?);
    crate::runner::check_writes(&artifact)?;
    if let Some(text) = text {
        return reply::run(artifact, text, &args);
    }
    let engine = Engine::load(&artifact, &Settings { parallel: Some(args.parallel), ..args.load.settings() })?;
    let (limits, length) = (engine.limits(), args.prompt + args.generate);
    // A lone sequence goes on past its length, to time rounds of guesses.
    let each = if args.parallel == 1 { limits.pages } else { length.div_ceil(limits.page_tokens) };
    ensure!(
        length <= limits.context && each * args.parallel <= limits.pages,
        "{} sequence(s) of {length} tokens do not fit in a context of {}; use fewer, or raise --ctx",
        args.parallel,
        limits.context
    );
    let pages =
        (0..args.parallel).map(|sequence| (sequence * each..(sequence + 1) * each).map(|page| page as u32).collect());
    let mut random = StdRng::seed_from_u64(0);
    let topic = (0..args.topic.unwrap_or(0).min(limits.vocabulary))
        .map(|_| random.random_range(0..limits.vocabulary as u32))
        .collect();
    let mut bench = Bench { engine, pages: pages.collect(), random, topic };

    // The warm-up brings in the weights, the clocks and the caches of experts, on other tokens than those that are timed.
    let (warm_up, has_caches) = (args.prompt.min(4 * limits.decode_rows), bench.engine.expert_traffic()?.is_some());
    bench.prefill(warm_up).and_then(|_| bench.decode(warm_up, args.generate.min(if has_caches { 64 } else { 16 })))?;
    let (warm_bytes, warm_reads) = (bench.engine.prefill_link_bytes()?, bench.engine.disk_bytes());
    let prefill_tps = bench.prefill(args.prompt)?;
    let prefill_bytes = bench.engine.prefill_link_bytes()? - warm_bytes;
    let (before, prefill_reads) = (bench.engine.expert_traffic()?.unwrap_or_default(), bench.engine.disk_bytes());
    let decode_tps = bench.decode(args.prompt, args.generate)?;
    let (after, all_reads) = (bench.engine.expert_traffic()?.unwrap_or_default(), bench.engine.disk_bytes());

    let (summary, tokens) = (&artifact.manifest().summary, (args.generate * args.parallel) as u64);
    let guesses = args.load.draft_tokens.or(summary.drafter.as_ref().map(|drafter| drafter.tokens));
    let guesses = guesses.filter(|&count| count > 0 && args.parallel == 1);
    let rounds = guesses.map(|count| bench.rounds(count, length, args.generate)).transpose()?.flatten();
    let predicted = summary.predicted_for(args.prompt);
    let speeds = Speeds {
        prefill_tps,
        decode_tps,
        predicted_decode_tps: predicted.decode_tps,
        predicted_prefill_tps: predicted.prefill_tps,
        prefill_link_bytes_per_token: prefill_bytes / (args.prompt * args.parallel) as u64,
        decode_bytes_per_token: summary.decode_bytes_per_token,
        cpu_bytes_per_token: summary.cpu_bytes_per_token + (after.cpu_bytes - before.cpu_bytes) / tokens,
        link_bytes_per_token: summary.link_bytes_per_token + (after.link_bytes - before.link_bytes) / tokens,
        disk_bytes_per_token: (all_reads - prefill_reads) / tokens,
        prefill_disk_bytes_per_token: (prefill_reads - warm_reads) / (args.prompt * args.parallel) as u64,
        expert_hit_rate: has_caches
            .then(|| 1.0 - (after.missed - before.missed) as f64 / (after.wanted - before.wanted) as f64),
        rounds,
    };
    if args.json {
        return print(serde_json::to_string(&speeds)?);
    }
    let [all, cpu, link] =
        [speeds.decode_bytes_per_token, speeds.cpu_bytes_per_token, speeds.link_bytes_per_token].map(ByteSize);
    print(report::plain(&format!("model    {} for {}", summary.model, summary.target)))?;
    print(format_args!("prefill  {prefill_tps:.1} tokens a second (predicted: {:.1})", predicted.prefill_tps))?;
    print(format_args!(
        "decode   {decode_tps:.1} tokens a second (predicted for one sequence: {:.1})",
        predicted.decode_tps
    ))?;
    print(format_args!("weights  {all} a token, of which the CPU reads {cpu} and the link carries {link}"))?;
    if all_reads > warm_reads {
        let [reply, prompt] = [speeds.disk_bytes_per_token, speeds.prefill_disk_bytes_per_token].map(ByteSize);
        print(format_args!("disk     {reply} for a token of the reply, and {prompt} for one of the prompt"))?;
    }
    if let Some(rounds::Rounds { draft_tokens, round_cost, drafting_cost }) = speeds.rounds {
        print(format_args!(
            "round    {draft_tokens} guesses cost {round_cost:.2} plain steps, {drafting_cost:.2} of it to make them"
        ))?;
    }
    speeds
        .expert_hit_rate
        .map_or(Ok(()), |rate| print(format_args!("experts  {:.1}% found in the cache", 100.0 * rate)))
}
