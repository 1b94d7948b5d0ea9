//! Kernels for GPUs.

mod activation;
mod attention;
mod columns;
mod delta_net;
mod epilogue;
pub mod experts;
mod hadamard;
mod matmul;
mod matvec;
mod mma;
mod parts;
mod products;
mod rowwise;
mod scaling;
mod taps;
mod weights;

use kernels_ir::layout::{TILE_ROWS, padded};
use kernels_ir::picks::CANDIDATES;
use kernels_ir::{Builder, Float, Int, Kernel, Shape};

use crate::embed::picked_token;
use crate::index::Index;
use crate::rowwise::{Join, Rowwise};
use crate::step::StepTable;
use crate::{Backend, ops};
use crate::{reduce, streams};
use activation::Output;

/// What templates may ask of a GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Gpu {
    /// Streaming multiprocessors. Kernels split their work until all of them are busy.
    pub processors: usize,
    /// Threads that run in lockstep: a power of two from 8 to 64.
    pub subgroup: usize,
    /// The most shared memory that a workgroup may take: at least 32 KiB.
    pub shared_bytes: usize,
    /// Whether [`kernels_ir::Statement::Mma`] and [`kernels_ir::Statement::Stage`] are available.
    pub tensor_cores: bool,
    /// Whether those also take floats.
    pub float_mma: bool,
    /// Whether products with 16-bit floats may round their input to f16, to run on those. Encoders allow that.
    pub rounds_inputs: bool,
}

/// The largest finite `f16`.
const HALF_MAX: f32 = 65_504.0;

impl Gpu {
    fn kernel(&self, name: String, grid: [usize; 3], threads: usize) -> Builder {
        let shape = Shape { grid: grid.map(|n| n as u32), threads: threads as u32, subgroup: self.subgroup as u32 };
        Builder::new(name, shape)
    }

    /// A kernel with a thread for each four floats of each row.
    fn per_quad(&self, name: &str, rows: ops::Rows, width: usize) -> Builder {
        const THREADS: usize = 128;
        let grid = [(padded(width) / 4).div_ceil(THREADS), rows.capacity, 1];
        self.kernel(format!("{name}_{width}_r{}", rows.capacity), grid, THREADS)
    }

    /// A kernel with a workgroup for each row.
    fn per_row(&self, name: String, rows: ops::Rows, each: impl for<'k> FnOnce(&'k Builder, Int<'k>)) -> Kernel {
        let k = self.kernel(name, [rows.capacity, 1, 1], CANDIDATES);
        k.when(k.workgroup(0).below(StepTable::new(&k).count(rows)), || each(&k, k.workgroup(0)));
        k.finish()
    }

    pub fn list_tiles(&self, ops::ListTiles(op): &ops::ListTiles) -> Vec<Kernel> {
        vec![self.per_row(format!("list_tiles_r{}", op.rows.capacity), op.rows, |k, row| {
            let list = k.buffer("list", 8 + 8 * op.rows.capacity);
            let tile = picked_token(k, op.rows, row).min(op.vocabulary - 1) / TILE_ROWS;
            k.when(k.thread().equals(0), || {
                k.when(row.equals(0), || list.set_ints([StepTable::new(k).count(op.rows), k.int(0)]));
                (list + 8 + row * 8).set_ints([tile, row]);
            });
        })]
    }

    /// For the kernels that a workgroup of any size can run.
    fn start(&self, name: &str, [x, rows]: [usize; 2], threads: usize) -> Builder {
        self.kernel(format!("{name}_r{rows}"), [x, rows, 1], threads.min(256))
    }

    pub fn index(&self, op: &Index) -> Vec<Kernel> {
        let parts = (4 * self.processors / op.rows.capacity).clamp(1, op.context.div_ceil(512).min(64));
        op.kernels(&|name, grid, threads| self.start(name, grid, threads), parts)
    }

    pub fn recall(&self, op: &streams::Recall) -> Vec<Kernel> {
        vec![op.kernel(&|name, grid, threads| self.start(name, grid, threads))]
    }

    pub fn blend(&self, op: &streams::Blend) -> Vec<Kernel> {
        vec![rowwise::blend(self, op)]
    }

    pub fn delta_net(&self, op: &ops::DeltaNet) -> Vec<Kernel> {
        delta_net::kernels(self, op)
    }

    pub fn hadamard(&self, op: &ops::Hadamard) -> Vec<Kernel> {
        vec![hadamard::hadamard(self, op)]
    }

    pub fn add(&self, op: &ops::Add) -> Kernel {
        let k = self.per_quad("add", op.rows, op.width);
        let (quads, row) = (padded(op.width) / 4, k.workgroup(1));
        let quad = k.workgroup(0) * k.shape().threads as usize + k.thread();
        k.when(row.below(StepTable::new(&k).count(op.rows)).and(quad.below(quads)), || {
            let at = |name: &str| k.buffer(name, op.rows.capacity * quads * 16) + (row * quads + quad) * 16;
            let mut terms = Vec::from_iter(op.accumulate.then(|| at("out").floats::<4>()));
            terms.extend((0..op.addends).map(|index| at(&format!("addend{index}")).floats::<4>()));
            at("out").set_floats::<4>(std::array::from_fn(|i| reduce::sum(terms.iter().map(|term| term[i]))));
        });
        k.finish()
    }

    /// Eight threads take a block. Peaks in the padding repeat the last.
    pub fn peaks(&self, op: &ops::Peaks) -> Kernel {
        let (blocks, name) = (op.width / op.block, format!("peaks_{}_r{}", op.width, op.rows.capacity));
        let k = self.kernel(name, [padded(blocks) / 16, op.rows.capacity, 1], 16 * 8);
        let (row, block, lane) = (k.workgroup(1), k.workgroup(0) * 16 + k.thread() / 8, k.thread() % 8);
        k.when(row.below(StepTable::new(&k).count(op.rows)), || {
            let row_of = |name, width| k.buffer(name, op.rows.capacity * padded(width) * 4).at(row * padded(width));
            let own = row_of("logits", op.width).at(block.min(blocks - 1) * op.block + lane * 4);
            let logits = (0..op.block).step_by(32).flat_map(|first| own.at(first).floats::<4>());
            let peak = reduce::across(logits.reduce(Float::max).expect("a block has a span"), 1, 8, Float::max);
            k.when(lane.equals(0), || row_of("peaks", blocks).at(block).set_float(peak));
        });
        k.finish()
    }
}

/// `1 + exp(-x)`. The clamp keeps it below 2^126, past which a GPU's fast division gives up.
fn logistic_divisor(x: Float<'_>) -> Float<'_> {
    (x * -1.0).min(80.0).exp() + 1.0
}

fn silu(x: Float<'_>) -> Float<'_> {
    x / logistic_divisor(x)
}

fn sigmoid<'k>(k: &'k Builder, x: Float<'k>) -> Float<'k> {
    k.float(1.0) / logistic_divisor(x)
}

impl Backend for Gpu {
    fn embed(&self, op: &ops::Embed) -> Vec<Kernel> {
        let name = format!("embed_{}_r{}", op.width, op.rows.capacity);
        vec![self.per_row(name, op.rows, |k, row| _ = op.unpack(k, row, k.thread()))]
    }

    fn pick(&self, op: &ops::Pick) -> Vec<Kernel> {
        let name = format!("pick_{}_r{}", op.width, op.rows.capacity);
        vec![self.per_row(name, op.rows, |k, row| op.pick(k, row, k.thread()))]
    }

    fn rowwise(&self, op: &Rowwise) -> Vec<Kernel> {
        vec![rowwise::rowwise(self, op)]
    }

    fn join(&self, op: &Join) -> Vec<Kernel> {
        vec![rowwise::join(self, op)]
    }

    fn convolution(&self, op: &ops::Convolution) -> Vec<Kernel> {
        let [convolve, keep] = ["convolve", "keep"].map(|name| self.per_quad(name, op.rows, op.channels));
        for (k, keeps) in [(&convolve, false), (&keep, true)] {
            let (row, quad) = (k.workgroup(1), k.workgroup(0) * k.shape().threads as usize + k.thread());
            let (exists, channel) = (quad.below(op.channels / 4), (quad * 4).min(op.channels - 4));
            k.when(row.below(StepTable::new(k).count(op.rows)), || {
                if keeps {
                    return k.when(exists.and(op.is_kept(k, row)), || op.keep(k, row, channel));
                }
                Output::new(k, op.forms, op.rows.capacity, op.channels).store(
                    row,
                    quad,
                    op.results(k, row, channel),
                    exists,
                );
            });
        }
        vec![convolve.finish(), keep.finish()]
    }

    fn product(&self, op: &ops::Product) -> Vec<Kernel> {
        products::product(self, op)
    }

    fn gated(&self, op: &ops::Gated) -> Vec<Kernel> {
        vec![products::gated(self, op)]
    }

    fn attention(&self, op: &ops::Attention) -> Vec<Kernel> {
        attention::attention(self, op)
    }
}
