//! Times the CPU's own products, which differ from what a plain loop would suggest.

use std::collections::BTreeMap;
use std::error::Error;
use std::time::{Duration, Instant};

use engine::cpu::{Isa, Pool, Routines};
use kernels_ir::layout::{Layout, SPAN};
use kernels_ir::{Extent, table, verify};
use models::WeightType;
use templates::Backend;
use templates::cpu::Cpu;
use templates::ops::{Matrix, Product, Rows};

const ROWS: usize = 64;
const COLS: usize = 2048;
const OUTPUTS_PER_CORE: usize = 512;
/// A routine's offsets have 32 bits.
const MOST_BYTES: usize = 3 << 30;
const TABLE_BYTES: usize = 4 * (table::ROWS + ROWS * table::ROW_WORDS);
const TRIAL: Duration = Duration::from_millis(100);
/// Other programs can only slow a trial down, so the fastest counts.
const TRIALS: usize = 3;

/// Billions of multiplications a second for a prompt, by all the cores together. CPUs that read equally fast differ threefold in this.
pub(super) fn multiply_gops(cores: usize) -> Result<f64, Box<dyn Error>> {
    let outputs = OUTPUTS_PER_CORE * cores;
    Ok(runs_per_second(cores, ROWS, outputs)? * (ROWS * COLS * outputs) as f64 / 1e9)
}

/// How fast decoding reads about so many bytes of weights. It asks for them ahead, which on some CPUs gains half.
pub(super) fn read_gbps(cores: usize, len_bytes: usize) -> Result<f64, Box<dyn Error>> {
    let span_bytes = layout()?.matrix_bytes(SPAN, COLS);
    let spans = len_bytes.min(MOST_BYTES) / span_bytes;
    Ok(runs_per_second(cores, 1, spans * SPAN)? * (spans * span_bytes) as f64 / 1e9)
}

fn layout() -> Result<Layout, &'static str> {
    WeightType::named("Q4_K").map(|kind| kind.layout).ok_or("Q4_K is unknown")
}

fn runs_per_second(cores: usize, count: usize, outputs: usize) -> Result<f64, Box<dyn Error>> {
    let (rows, matrices) = (Rows { capacity: count, wanted: false }, vec![Matrix { layout: layout()?, rows: outputs }]);
    let kernels = Cpu.product(&Product { rows, cols: COLS, matrices, accumulate: false, groups: None });
    let kernels = kernels.into_iter().map(verify).collect::<Result<Vec<_>, _>>()?;
    let routines = Routines::compile(&kernels, Isa::select()?)?;
    let mut buffers = BTreeMap::new();
    for param in kernels.iter().flat_map(|kernel| &kernel.params) {
        let is_table = !matches!(param.extent, Extent::Bytes(_));
        let len_bytes = if let Extent::Bytes(len) = param.extent { len as usize } else { TABLE_BYTES };
        let mut buffer = system::anonymous(len_bytes)?;
        match is_table {
            true => buffer[4 * table::ROW_COUNT..][..4].copy_from_slice(&(count as u32).to_le_bytes()),
            // These bytes make small, normal numbers, as f16 and as f32.
            false => buffer.fill(0x3c),
        }
        if buffers.get(&param.name).is_none_or(|&(_, earlier)| earlier < len_bytes) {
            buffers.insert(&param.name, (buffer, len_bytes));
        }
    }
    let addresses: BTreeMap<_, _> =
        buffers.iter_mut().map(|(&name, (buffer, _))| (name, buffer.as_mut_ptr())).collect();
    let calls: Vec<Vec<_>> =
        kernels.iter().map(|kernel| kernel.params.iter().map(|param| addresses[&param.name]).collect()).collect();
    Ok(Pool::new(cores)?.enter(|crew| {
        let trial = |_| {
            let (start, mut runs) = (Instant::now(), 0);
            while runs == 0 || start.elapsed() < TRIAL {
                for (index, args) in calls.iter().enumerate() {
                    // SAFETY: each buffer is a mapping of its own that covers its extent, and outlives the calls. A
                    // product takes only its number of rows from the table, and has no pages or slots.
                    unsafe { crew.run(&routines, index, args) };
                }
                runs += 1;
            }
            f64::from(runs) / start.elapsed().as_secs_f64()
        };
        (0..TRIALS).map(trial).fold(0.0, f64::max)
    }))
}
