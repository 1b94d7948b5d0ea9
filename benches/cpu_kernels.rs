//! Times the CPU's heavy operations, on the path that `POWERINFER_CPU` selects.
//!
//! `cargo bench --bench cpu_kernels -- [THREADS] [NAME]...` adds up the best run of each routine. A name is a GGUF type,
//! `attention`, `experts`, `delta_net` or `skipping`.

#[path = "../tests/cpu_ops/weights.rs"]
mod weights;

use std::collections::HashMap;
use std::time::Instant;

use anyhow::Result;
use engine::cpu::{Isa, Pool, Routines};
use kernels_ir::layout::{Columns, Layout};
use kernels_ir::{Extent, Kernel, table, verify};
use memmap2::MmapMut;
use rand::rngs::StdRng;
use rand::seq::SliceRandom;
use rand::{Rng, SeedableRng};
use templates::Backend;
use templates::columns::{ColumnGated, ColumnProduct, Factor, Halves};
use templates::cpu::Cpu;
use templates::ops::{
    Activation, Attention, Bank, CacheType, DeltaNet, Experts, Forms, Gated, Given, Matrix, NO_EXPERT, Product, Route,
    Rows,
};

/// Far more than any cache holds, so that decoding reads from memory.
const DECODE_BYTES: usize = 256 << 20;
const COLS: usize = 4096;
/// Their states, too, are more than any cache holds.
const SLOTS: usize = 64;
/// Those of a layer of Qwen3-8B, and the cold ones among them.
const NEURONS: usize = 12_288;
const COLD: usize = 8_704;
const LAYERS: usize = 8;
const ONE_ROW: Rows = Rows { capacity: 1, wanted: false };
const RUNS: usize = 7;
/// Memory's speed drifts on a shared machine, so skipping and its baseline take turns, and the median ratio counts.
const ROUNDS: usize = 5;
const CODED: Forms = Forms { float: false, coded: true };

struct Bench {
    isa: Isa,
    pool: Pool,
}

/// What the parameters whose names start so hold in each of several steps. These take turns, so that none finds its data
/// in the caches.
struct Turns(&'static str, Vec<Vec<u8>>);

fn main() -> Result<()> {
    let args: Vec<String> = std::env::args().skip(1).filter(|arg| !arg.starts_with('-')).collect();
    let threads = args.iter().find_map(|arg| arg.parse().ok()).unwrap_or_else(system::physical_cores);
    let names: Vec<&String> = args.iter().filter(|arg| arg.parse::<usize>().is_err()).collect();
    let chosen = |name: &str| names.is_empty() || names.iter().any(|arg| arg.eq_ignore_ascii_case(name));
    let bench = Bench { isa: Isa::select()?, pool: Pool::new(threads)? };
    println!("{}, {threads} threads", bench.isa);
    for (name, layout) in weights::LAYOUTS.into_iter().filter(|(name, _)| chosen(name)) {
        let tall = DECODE_BYTES / layout.matrix_bytes(32, COLS) * 32;
        let [one, four] = [1, 4].map(|rows| bench.product(layout, rows, tall).map(|s| DECODE_BYTES as f64 / s / 1e9));
        let cached = (256 * COLS) as f64 / bench.product(layout, 1, 256)? / 1e9;
        let prefill = (512 * 1024 * COLS) as f64 / bench.product(layout, 512, 1024)? / 1e9;
        println!(
            "{name:7} 1 row {:5.1} GB/s, 4 rows {:5.1} GB/s, 1 row in cache {cached:5.1} GMAC/s, 512 rows {prefill:5.1} GMAC/s",
            one?, four?
        );
    }
    if chosen("attention") {
        for (rows, context) in [(1, 512), (1, 16_384), (512, 512), (512, 4096)] {
            println!("attention, {rows} rows ending at {context}: {:.3} ms", 1e3 * bench.attention(rows, context)?);
        }
    }
    if chosen("experts") {
        println!("route, 1 row: {:.1} µs", 1e6 * bench.route()?);
        for (rows, present) in [(1, 0), (1, 1), (1, 3), (1, 8), (8, 8), (512, 1), (512, 2), (512, 4), (512, 8)] {
            let (seconds, bytes) = bench.experts(rows, present)?;
            println!("experts, {rows} rows of {present}: {:.1} µs, {:.1} GB/s", 1e6 * seconds, bytes / seconds / 1e9);
        }
    }
    if chosen("delta_net") {
        for rows in [1, 512] {
            println!("delta_net, {rows} rows: {:.1} µs", 1e6 * bench.delta_net(rows)?);
        }
    }
    if chosen("skipping") {
        for (name, down) in [("Q4_K", weights::Q4_K), ("Q6_K", weights::Q6_K)] {
            let round = |_| Ok((bench.cold_neurons(down)?, bench.skipping(down)?));
            let mut rounds = (0..ROUNDS).map(round).collect::<Result<Vec<_>>>()?;
            rounds.sort_by(|a, b| (a.0 / a.1.0).total_cmp(&(b.0 / b.1.0)));
            let (whole, (skipping, share)) = rounds[ROUNDS / 2];
            let [whole_us, skipping_us] = [whole, skipping].map(|seconds| 1e6 * seconds);
            println!(
                "cold neurons, {name} down: {whole_us:.0} µs; reading {share:.3} of the bytes, {skipping_us:.0} µs, {:.2} times as fast",
                whole / skipping
            );
        }
    }
    Ok(())
}

impl Bench {
    /// The cold 70% of a layer of Qwen3-8B, with nothing skipped.
    fn cold_neurons(&self, down: Layout) -> Result<f64> {
        let (mut rng, q4_k) = (StdRng::seed_from_u64(1), weights::Q4_K);
        let gated = Gated {
            rows: ONE_ROW,
            cols: COLS,
            neurons: COLD,
            gate: q4_k,
            up: q4_k,
            activation: Activation::Silu,
            forms: CODED,
        };
        let matrices = vec![Matrix { layout: down, rows: COLS }];
        let product = Product { rows: ONE_ROW, cols: COLD, matrices, accumulate: false, groups: None };
        let mut time = |kernels, layout, cols| {
            let strip: Vec<_> = (0..32).map(|_| weights::random_row(&mut rng, layout, cols)).collect();
            self.time(kernels, 1, 1, &[], Some(Turns("weights", vec![weights::pack(&strip, cols); LAYERS])))
        };
        Ok(time(Cpu.gated(&gated), q4_k, COLS)? + time(Cpu.product(&product), down, COLD)?)
    }

    /// The same neurons, scattered over the layer and under a budget: seconds, and the share of their bytes that is read.
    fn skipping(&self, down: Layout) -> Result<(f64, f64)> {
        let (mut rng, mut read_bytes, mut dense_bytes) = (StdRng::seed_from_u64(1), 0, 0);
        let mut cold = rand::seq::index::sample(&mut rng, NEURONS, COLD).into_vec();
        cold.sort_unstable();
        let mut time = |layout: Layout, rows, cols: Vec<usize>, kept: f64, make: fn(Factor) -> Vec<Kernel>| {
            let Layout::Coded(coding) = layout else { unreachable!("the benchmark's weights are coded") };
            let matrix = Columns::new(coding, rows, &cols);
            let mut bytes: Vec<u8> = matrix.index(&cols).iter().flat_map(|word| word.to_le_bytes()).collect();
            bytes.resize(matrix.len_bytes(), 0x3c);
            let input: Vec<f32> = cols.iter().map(|_| if rng.random_bool(kept) { 1.0 } else { 0.0 }).collect();
            read_bytes += matrix.codes_offset() + input.iter().sum::<f32>() as usize * matrix.column_bytes();
            dense_bytes += layout.matrix_bytes(rows, cols.len());
            let input: Vec<u8> = input.iter().flat_map(|x| x.to_le_bytes()).collect();
            let turns = Some(Turns("weights", vec![bytes; LAYERS]));
            self.time(
                make(Factor { matrix, dense_bytes: Some(0), is_relative: false, cores: self.pool.threads() }),
                1,
                2,
                &[("in_float", &input)],
                turns,
            )
        };
        let gated = |factor| {
            Cpu::column_gated(&ColumnGated {
                rows: ONE_ROW,
                halves: Halves::Stacked(factor),
                activation: Activation::Silu,
            })
        };
        let product = |factor| Cpu::column_product(&ColumnProduct { rows: ONE_ROW, factor, accumulate: false });
        let seconds =
            time(weights::Q4_K, 2 * COLD, (0..COLS).collect(), 0.63, gated)? + time(down, COLS, cold, 0.46, product)?;
        Ok((seconds, read_bytes as f64 / dense_bytes as f64))
    }

    fn product(&self, layout: Layout, rows: usize, matrix_rows: usize) -> Result<f64> {
        let mut rng = StdRng::seed_from_u64(1);
        let strip: Vec<_> = (0..32).map(|_| weights::random_row(&mut rng, layout, COLS)).collect();
        let matrices = vec![Matrix { layout, rows: matrix_rows }];
        let op = Product {
            rows: Rows { capacity: rows, wanted: false },
            cols: COLS,
            matrices,
            accumulate: false,
            groups: None,
        };
        self.time(Cpu.product(&op), rows, rows, &[("weights", &weights::pack(&strip, COLS))], None)
    }

    /// One layer of Qwen3-8B.
    fn attention(&self, rows: usize, context: usize) -> Result<f64> {
        let op = Attention {
            rows: Rows { capacity: rows, wanted: false },
            one_sequence: rows > 1,
            heads: 32,
            kv_heads: 8,
            head_width: 128,
            scale: 0.088,
            bias: false,
            head_norm: Some(1e-6),
            rotary_pairs: 64,
            adjacent_pairs: false,
            given: Given::KeysAndValues,
            ramp: None,
            window: None,
            sight: Default::default(),
            ring_pages: None,
            chosen: None,
            sinks: false,
            value_norm: None,
            gated: false,
            cache: CacheType::F16,
            forms: CODED,
        };
        self.time(Cpu.attention(&op), rows, context, &[], None)
    }

    /// One layer of Qwen3.5-35B-A3B, like the two below.
    fn route(&self) -> Result<f64> {
        let op = Route::plain(ONE_ROW, 256, 8);
        let mut rng = StdRng::seed_from_u64(1);
        let scores = (0..256).map(|_| (0..256).flat_map(|_| rng.random::<f32>().to_le_bytes()).collect()).collect();
        self.time(Cpu::route(&op), 1, 1, &[], Some(Turns("scores", scores)))
    }

    /// Seconds, and the bytes of weights that a step needs, when `present` of each row's choices are the CPU's.
    fn experts(&self, rows: usize, present: usize) -> Result<(f64, f64)> {
        let (mut rng, q4_k) = (StdRng::seed_from_u64(1), weights::Q4_K);
        let bank = Bank {
            experts: 256,
            used: 8,
            width: 2048,
            neurons: 512,
            gate: q4_k,
            up: q4_k,
            down: q4_k,
            activation: Activation::Silu,
            has_biases: false,
            fold: None,
        };
        let op = Experts { rows: Rows { capacity: rows, wanted: false }, bank, accumulate: false };
        let (steps, mut needed) = (bank.experts.div_ceil(rows * present.max(1)), 0);
        let mut order: Vec<u32> = (0..bank.experts as u32).collect();
        order.shuffle(&mut rng);
        let mut step = |step: usize| {
            let mut experts = vec![NO_EXPERT; rows * bank.used];
            for (row, choices) in experts.chunks_mut(bank.used).enumerate() {
                if row > 0 {
                    order.shuffle(&mut rng);
                }
                (0..present).for_each(|place| choices[place] = order[(step * present + place) % bank.experts]);
            }
            needed += order.iter().filter(|expert| experts.contains(expert)).count();
            experts.iter().flat_map(|expert| [expert.to_le_bytes(), 0.125f32.to_le_bytes()]).flatten().collect()
        };
        let choices = Turns("choices", (0..steps).map(&mut step).collect());
        let strip: Vec<_> = (0..32).map(|_| weights::random_row(&mut rng, q4_k, bank.width)).collect();
        let strip = weights::pack(&strip, bank.width);
        let seconds = self.time(Cpu::experts(&op), rows, rows, &[("weights", &strip)], Some(choices))?;
        Ok((seconds, (needed * bank.offsets()[2]) as f64 / steps as f64))
    }

    fn delta_net(&self, rows: usize) -> Result<f64> {
        let op = DeltaNet {
            has_sigmoid_gate: false,
            rows: Rows { capacity: rows, wanted: false },
            one_sequence: rows > 1,
            key_heads: 16,
            value_heads: 32,
            key_width: 128,
            value_width: 128,
            taps: 4,
            epsilon: 1e-6,
            groups_heads: false,
            forms: CODED,
        };
        let tables = (0..SLOTS.div_ceil(rows)).map(|slot| step_table(rows, rows + 1, slot)).collect();
        self.time(Cpu::delta_net(&op), rows, rows + 1, &[], Some(Turns("table", tables)))
    }

    /// Seconds for a step over the last `rows` positions of a context. Parameters whose names start as one of the
    /// `patterns` does repeat its bytes.
    fn time(
        &self,
        kernels: Vec<Kernel>,
        rows: usize,
        context: usize,
        patterns: &[(&str, &[u8])],
        turns: Option<Turns>,
    ) -> Result<f64> {
        let kernels = kernels.into_iter().map(verify).collect::<Result<Vec<_>, _>>()?;
        let (routines, pages) = (Routines::compile(&kernels, self.isa)?, context.div_ceil(table::PAGE_TOKENS));
        let step = step_table(rows, context, 0);
        let Turns(changing, contents) = turns.unwrap_or_else(|| Turns("table", vec![step.clone()]));
        let mut buffers = HashMap::new();
        let mut bind = |turn: usize, param: &kernels_ir::Param| {
            let turn = param.name.starts_with(changing).then_some(turn);
            let pattern =
                patterns.iter().find(|(start, _)| param.name.starts_with(start)).map_or(&[0x3c; 64][..], |p| p.1);
            // These bytes make small, normal numbers, as f16 and as f32.
            let buffer = buffers.entry((param.name.clone(), turn)).or_insert_with(|| match (turn, param.extent) {
                (Some(turn), Extent::Bytes(len)) => repeated(&contents[turn], len as usize),
                (Some(turn), _) => repeated(&contents[turn], contents[turn].len()),
                (_, Extent::Table) => repeated(&step, step.len()),
                (_, Extent::Bytes(len)) if param.name == "decay" => repeated(&[0xbc; 64], len as usize),
                (_, Extent::Bytes(len)) => repeated(pattern, len as usize),
                (_, Extent::Items { .. }) => unreachable!("only lowering scatters weights"),
                (_, Extent::PerSlot(len)) => repeated(&[0x3c; 64], len as usize * SLOTS),
                (_, Extent::PerPage(len)) => repeated(&[0x3c; 64], len as usize * pages),
            });
            buffer.as_mut_ptr()
        };
        let mut calls = vec![];
        for turn in 0..contents.len() {
            for (index, kernel) in kernels.iter().enumerate() {
                calls.push((index, kernel.params.iter().map(|param| bind(turn, param)).collect::<Vec<_>>()));
            }
        }
        let mut best = vec![f64::INFINITY; calls.len()];
        self.pool.enter(|crew| {
            for _ in 0..RUNS {
                for ((index, args), best) in calls.iter().zip(&mut best) {
                    let start = Instant::now();
                    // SAFETY: each buffer is a separate mapping that covers its extent, and the table's pages and slots
                    // exist.
                    unsafe { crew.run(&routines, *index, args) };
                    *best = best.min(start.elapsed().as_secs_f64());
                }
            }
        });
        Ok(best.iter().sum::<f64>() / contents.len() as f64)
    }
}

fn step_table(rows: usize, context: usize, slot: usize) -> Vec<u8> {
    let mut words = vec![0; table::ROWS + rows * table::ROW_WORDS];
    let (page_list, pages) = (words.len(), context.div_ceil(table::PAGE_TOKENS));
    words[table::ROW_COUNT] = rows;
    for (row, position) in words[table::ROWS..].chunks_mut(table::ROW_WORDS).zip(context - rows..) {
        (row[table::POSITION], row[table::PAGE_LIST], row[table::SEQUENCE]) = (position, page_list, slot);
    }
    words.into_iter().chain(0..pages).flat_map(|word| (word as u32).to_le_bytes()).collect()
}

/// In huge pages where the system has them, as the engine's buffers are.
fn repeated(pattern: &[u8], len_bytes: usize) -> MmapMut {
    let mut map = system::anonymous(len_bytes).expect("there is memory for the benchmark");
    map.chunks_mut(pattern.len()).for_each(|chunk| chunk.copy_from_slice(&pattern[..chunk.len()]));
    map
}
