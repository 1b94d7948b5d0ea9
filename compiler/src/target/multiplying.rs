//! Times the product that the CPU reads a prompt with. CPUs that read equally fast differ threefold in this.

use std::collections::BTreeMap;
use std::error::Error;
use std::time::{Duration, Instant};

use engine::cpu::{Isa, Pool, Routines};
use kernels_ir::{Extent, table, verify};
use models::WeightType;
use templates::Backend;
use templates::cpu::Cpu;
use templates::ops::{Matrix, Product, Rows};

const ROWS: usize = 64;
const COLS: usize = 2048;
const OUTPUTS_PER_CORE: usize = 512;
const TABLE_BYTES: usize = 4 * (table::ROWS + ROWS * table::ROW_WORDS);
const TRIAL: Duration = Duration::from_millis(100);
/// Other programs can only slow a trial down, so the fastest counts.
const TRIALS: usize = 3;

/// Billions of multiplications a second, by all the cores together.
pub(super) fn measure(cores: usize) -> Result<f64, Box<dyn Error>> {
    let (layout, outputs) = (WeightType::named("Q4_K").ok_or("Q4_K is unknown")?.layout, OUTPUTS_PER_CORE * cores);
    let (rows, matrices) = (Rows { capacity: ROWS, wanted: false }, vec![Matrix { layout, rows: outputs }]);
    let kernels = Cpu.product(&Product { rows, cols: COLS, matrices, accumulate: false, groups: None });
    let kernels = kernels.into_iter().map(verify).collect::<Result<Vec<_>, _>>()?;
    let routines = Routines::compile(&kernels, Isa::select()?)?;
    let mut buffers = BTreeMap::new();
    for param in kernels.iter().flat_map(|kernel| &kernel.params) {
        let is_table = !matches!(param.extent, Extent::Bytes(_));
        let len_bytes = if let Extent::Bytes(len) = param.extent { len as usize } else { TABLE_BYTES };
        let mut buffer = system::anonymous(len_bytes)?;
        match is_table {
            true => buffer[4 * table::ROW_COUNT..][..4].copy_from_slice(&(ROWS as u32).to_le_bytes()),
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
            (runs * ROWS * COLS * outputs) as f64 / start.elapsed().as_secs_f64() / 1e9
        };
        (0..TRIALS).map(trial).fold(0.0, f64::max)
    }))
}
