//! A workgroup's columns of a head's state, and the convolution and the recurrence on them.

use kernels_ir::table::MAX_GUESSES;
use kernels_ir::{Bool, Float, Int, Pointer, Variable};

use super::head::{Head, Kept};
use crate::gpu::{Gpu, silu};
use crate::ops::DeltaNet;
use crate::reduce::{across, sum};
use crate::step::StepRow;

const MOST_THREADS: usize = 512;
/// With more rows in a batch, the convolution's registers would leave a processor two workgroups, and not three.
const MOST_BATCH: usize = 12;
/// What a batch's rows may take in shared memory.
const MOST_BATCH_FLOATS: usize = 8192;
/// Rows of the journal that are taken in together.
const JOURNAL_BATCH: usize = 4;
/// A fading below this is applied at once, which keeps the columns far from overflow.
const LEAST_FADING: f32 = 1e-12;

/// How strips are cut, and shared among threads.
#[derive(Clone, Copy)]
pub(super) struct Form {
    /// Columns in a strip.
    pub width: usize,
    /// Rows that go through together.
    pub batch: usize,
    /// Threads that share a column. The arrangement of a slot follows from it, so it is the same for all numbers of rows.
    lanes: usize,
    /// How far apart those are. With 2, adjacent threads read the same keys, which shared memory serves twice as fast.
    spacing: usize,
    /// Columns that a thread has a share of. Each key that it reads serves them all.
    columns: usize,
}

pub(super) struct Strip<'k, 'a> {
    pub kept: Kept<'k>,
    head: Head<'k, 'a>,
    form: Form,
    first_column: Int<'k>,
    /// In shared memory, for each row of the batch: its query, its key and the strip's values, after the convolution.
    convolved: Pointer<'k>,
    /// In shared memory, for each row: the factors of its query and key, its decay and its beta.
    factors: Pointer<'k>,
    channels: Vec<Channel<'k>>,
    /// For each of this thread's columns, its quads.
    matrix: Vec<Vec<[Variable<'k>; 4]>>,
    /// The product of the decays that `matrix` has yet to be multiplied by. That spares a quarter of a row's arithmetic.
    fading: Variable<'k>,
}

/// One of the channels that a thread convolves.
pub(super) struct Channel<'k> {
    /// Among the head's query, key and value channels.
    pub index: Int<'k>,
    /// Among the strip's. Those past the last are left out.
    place: Int<'k>,
    /// In a row of `projected`.
    source: Int<'k>,
    taps: Vec<Float<'k>>,
    /// Its last inputs, the oldest first.
    history: Vec<Variable<'k>>,
}

impl Form {
    pub fn new(gpu: &Gpu, op: &DeltaNet) -> Self {
        // For a small head, `ptxas` would spill registers to fit two of the largest workgroups on a processor.
        let most = if op.key_width * op.value_width <= 64 * 64 { MOST_THREADS / 2 } else { MOST_THREADS };
        let lanes: usize = 1 << (most / op.value_width).min(8).ilog2();
        let width = match op.one_sequence {
            true if op.value_width.is_multiple_of(64) => 64,
            true => 32,
            false => op.value_width,
        };
        let pairs =
            op.one_sequence && op.key_width / lanes <= gpu.subgroup.min(32) && width * lanes >= 2 * gpu.subgroup;
        // Decoding also has the results there. Each of the three arrays is rounded up to 64 bytes.
        let floats = 2 * (op.key_width + width);
        let batch = (MOST_BATCH_FLOATS / floats).min((gpu.shared_bytes - 3 * 64) / (4 * floats + 16));
        Self {
            width,
            batch: batch.min(op.rows.capacity).min(MOST_BATCH),
            lanes,
            spacing: if 2 * lanes <= gpu.subgroup { 2 } else { 1 },
            columns: if pairs { 2 } else { 1 },
        }
    }

    pub fn threads(self) -> usize {
        self.width * self.lanes / self.columns
    }
}

impl<'k, 'a> Strip<'k, 'a> {
    /// Brings it up to the position of `step`. Also says how many rows of the journal that took.
    pub fn load(head: Head<'k, 'a>, form: Form, first_column: Int<'k>, step: StepRow<'k>) -> (Self, Int<'k>) {
        let (k, count, is_fresh) = (head.k, 2 * head.op.key_width + form.width, step.position.equals(0));
        let mut strip = Self {
            kept: head.kept(step.sequence),
            head,
            form,
            first_column,
            convolved: k.shared(form.batch * count * 4),
            factors: k.shared(form.batch * 16),
            channels: vec![],
            matrix: vec![],
            fading: k.variable(1.0),
        };
        let start = |old| k.variable(is_fresh.select(0.0, old));
        let column = |own| strip.quads(own).map(|quad| quad.floats::<4>().map(start)).collect();
        strip.matrix = (0..form.columns).map(column).collect();
        let places = (0..count).step_by(form.threads()).map(|first| k.thread() + first);
        strip.channels = places.map(|place| strip.channel(place, is_fresh)).collect();
        let behind = is_fresh.select_int(0, (step.position - strip.kept.reached.int()).min(MAX_GUESSES));
        strip.catch_up(behind);
        (strip, behind)
    }

    fn channel_count(&self) -> usize {
        2 * self.head.op.key_width + self.form.width
    }

    /// One of this thread's columns, counted within the strip.
    fn column(&self, own: usize) -> Int<'k> {
        let (thread, Form { width, lanes, spacing, columns, .. }) = (self.head.k.thread(), self.form);
        thread / (spacing * lanes) * spacing + thread % spacing + own * width / columns
    }

    /// This thread's place among those that share its columns.
    fn lane(&self) -> Int<'k> {
        self.head.k.thread() / self.form.spacing % self.form.lanes
    }

    /// Where the slot has this thread's share of one of its columns.
    fn quads(&self, own: usize) -> impl Iterator<Item = Pointer<'k>> + use<'k> {
        let (&DeltaNet { key_width, value_width, .. }, lanes) = (self.head.op, self.form.lanes);
        let first = self.kept.matrix + ((self.first_column + self.column(own)) * lanes + self.lane()) * 16;
        (0..key_width / 4 / lanes).map(move |quad| first + quad * value_width * lanes * 16)
    }

    fn channel(&self, place: Int<'k>, is_fresh: Bool<'k>) -> Channel<'k> {
        let (Head { k, op }, inside) = (self.head, place.min(self.channel_count() - 1));
        let index = inside + inside.below(2 * op.key_width).select_int(0, self.first_column);
        let source = self.head.source(index);
        let taps = k.buffer("convolution", op.channels() * op.taps * 4).at(source * op.taps);
        let past = |age: usize| self.kept.history.at(index + age * self.head.channels()).float();
        Channel {
            index,
            place,
            source,
            taps: (0..op.taps).map(|tap| taps.at(tap).float()).collect(),
            history: (0..op.taps - 1).map(|age| k.variable(is_fresh.select(0.0, past(age)))).collect(),
        }
    }

    /// Takes in the first rows of the journal.
    fn catch_up(&self, count: Int<'k>) {
        let (head @ Head { k, .. }, kept, batch) = (self.head, self.kept, self.form.batch.min(JOURNAL_BATCH));
        k.repeat(0, count, batch, |start| {
            let rows = (count - start).min(batch);
            let read = |own: &Channel<'k>, row| kept.inputs.at((start + row) * head.channels() + own.index).float();
            self.convolve((rows, batch), read, |_, _, _| ());
            self.take_rates(rows, |row| (kept.rates + (start + row) * 8).floats());
            k.barrier();
            head.each_row(rows, |row| self.weigh(row));
            k.barrier();
            k.repeat(0, rows, 1, |row| self.recur(row));
            k.barrier();
        });
    }

    pub fn save_matrix(&self) {
        let quads = (0..self.form.columns).flat_map(|own| self.quads(own));
        for (quad, own) in quads.zip(self.matrix.iter().flatten()) {
            quad.set_floats(own.map(|state| state.get() * self.fading.get()));
        }
    }

    pub fn save_history(&self, Channel { index, history, .. }: &Channel<'k>, to: Pointer<'k>) {
        for (age, input) in history.iter().enumerate() {
            to.at(*index + age * self.head.channels()).set_float(input.get());
        }
    }

    /// Those of the strip's values, and for the first strip those of the queries and keys.
    pub fn save_histories(&self, to: Pointer<'k>) {
        let first = self.first_column.equals(0).select_int(0, 2 * self.head.op.key_width);
        for own in &self.channels {
            let is_due = first.below(own.place + 1).and(own.place.below(self.channel_count()));
            self.head.k.when(is_due, || self.save_history(own, to));
        }
    }

    /// Takes so many rows of the step from `start`. `then` gets each channel's input for each, once the history has it.
    pub fn convolve_step(&self, start: Int<'k>, rows: Int<'k>, then: impl Fn(&Channel<'k>, usize, Float<'k>)) {
        let read = |own: &Channel<'k>, row| self.head.projected(start + row).at(own.source).float();
        self.convolve((rows, self.form.batch), read, then);
    }

    /// It computes all the rows of `batch`, with no branch between them, so that their waits overlap.
    fn convolve(
        &self,
        (rows, batch): (Int<'k>, usize),
        read: impl Fn(&Channel<'k>, Int<'k>) -> Float<'k>,
        then: impl Fn(&Channel<'k>, usize, Float<'k>),
    ) {
        let k = self.head.k;
        for channel @ Channel { place, taps, history, .. } in &self.channels {
            k.when(place.below(self.channel_count()), || {
                let inputs = (0..batch).map(|row| read(channel, (rows - 1).min(row)));
                let inputs = Vec::from_iter(history.iter().map(|past| past.get()).chain(inputs));
                for (row, window) in inputs.windows(taps.len()).enumerate() {
                    let mixed =
                        window.iter().zip(taps).fold(k.float(0.0), |sum, (input, &tap)| input.mul_add(tap, sum));
                    self.convolved.at(*place + row * self.channel_count()).set_float(silu(mixed));
                }
                for (row, window) in inputs.windows(taps.len()).enumerate() {
                    k.when(k.int(row).below(rows), || {
                        history.iter().zip(&window[1..]).for_each(|(past, &next)| past.set(next));
                        then(channel, row, window[taps.len() - 1]);
                    });
                }
            });
        }
    }

    /// `rates` gives the decay and the beta of a row of the batch. The last threads do that, since they have the fewest channels.
    pub fn take_rates(&self, rows: Int<'k>, rates: impl FnOnce(Int<'k>) -> [Float<'k>; 2]) {
        let row = self.head.k.int(self.form.threads() - 1) - self.head.k.thread();
        self.head.k.when(row.below(rows), || (self.factors + row * 16 + 8).set_floats(rates(row)));
    }

    /// A subgroup works out the factors of a row's query and key.
    pub fn weigh(&self, row: Int<'k>) {
        let (head @ Head { k, op }, convolved) = (self.head, self.convolved.at(row * self.channel_count()));
        let length = |offset: usize| (head.squares(convolved.at(offset), op.key_width) + 1e-6).sqrt();
        let (query, key) =
            (k.float((op.key_width as f32).sqrt().recip()) / length(0), k.float(1.0) / length(op.key_width));
        k.when(head.lane().equals(0), || (self.factors + row * 16).set_floats([query, key]));
    }

    /// This thread's share of a row's query or key, which starts at `offset`.
    fn vector(&self, row: Int<'k>, offset: usize) -> Vec<Float<'k>> {
        let start = self.convolved.at(row * self.channel_count() + self.lane() * 4 + offset);
        (0..self.head.op.key_width).step_by(4 * self.form.lanes).flat_map(|at| start.at(at).floats::<4>()).collect()
    }

    /// The products of this thread's columns with a vector. Four chains in all keep the pipeline full.
    fn recall(&self, vector: &[Float<'k>]) -> Vec<Float<'k>> {
        let (zero, Form { lanes, spacing, columns, .. }) = (self.head.k.float(0.0), self.form);
        let product = |quads: &Vec<[Variable<'k>; 4]>| {
            let chain = |first: usize| {
                let terms = quads.iter().flatten().zip(vector).skip(first).step_by(4 / columns);
                terms.fold(zero, |sum, (state, &x)| state.get().mul_add(x, sum))
            };
            across(sum((0..4 / columns).map(chain)), spacing, spacing * lanes, |a, b| a + b)
        };
        self.matrix.iter().map(product).collect()
    }

    pub fn recur(&self, row: Int<'k>) {
        let (Head { k, op }, fading) = (self.head, self.fading);
        let ([_, key_factor, decay, beta], key) = ((self.factors + row * 16).floats(), self.vector(row, op.key_width));
        fading.set(fading.get() * decay);
        k.when(fading.get().below(LEAST_FADING), || {
            self.matrix.iter().flatten().flatten().for_each(|state| state.set(state.get() * fading.get()));
            fading.set(1.0);
        });
        let (recall_factor, change_factor) = (key_factor * fading.get(), beta * key_factor / fading.get());
        let values = self.convolved.at(row * self.channel_count() + 2 * op.key_width);
        for (own, (quads, recalled)) in self.matrix.iter().zip(self.recall(&key)).enumerate() {
            let change = (values.at(self.column(own)).float() - recalled * recall_factor) * change_factor;
            quads.iter().flatten().zip(&key).for_each(|(state, &key)| state.add_product(key, change));
        }
    }

    /// Leaves a result for each of the strip's columns at `to`.
    pub fn answer(&self, row: Int<'k>, to: Pointer<'k>) {
        let (factor, results) =
            ((self.factors + row * 16).float() * self.fading.get(), self.recall(&self.vector(row, 0)));
        self.head.k.when(self.lane().equals(0), || {
            results.iter().enumerate().for_each(|(own, &result)| to.at(self.column(own)).set_float(result * factor));
        });
    }
}
