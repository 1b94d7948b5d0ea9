//! Lowers what happens to values outside stages: looking them up, moving them, summing their parts, and chains.

use artifact::{Action, Contents, Grams, Home, LookUp, RowRun, Slice};
use models::graph::{Pointwise, Rotary, RotaryId, Tensor, TensorId, ValueId};
use templates::cpu::Cpu;
use templates::ops::{self, Forms, Tokens};
use templates::rowwise::{self, Out, Rowwise, Step};

use super::assembler::{Arg, Device, angles_of};
use super::{Pass, Placed, activation_of, devices};
use crate::pack::{Item, Selection};
use crate::stages::{Chain, Input, Link, Operand, Stage};

/// The scratch rows that hold a stage's input until it is transformed for folded weights.
pub(super) const UNFOLDED: &str = "unfolded";

/// Where the parts of a stage leave their results.
pub(super) struct Sums<'a> {
    /// The buffer of the stage's result.
    result: &'a str,
    /// Whether that already holds something to add to.
    is_started: bool,
    /// The device that writes straight into it, because no other holds one.
    sole: Option<Device>,
    /// The devices that have something in their `partial`.
    partials: Vec<Device>,
}

/// Those from `start` in the rows of a scratch buffer.
#[derive(Clone, Copy)]
pub(super) struct Channels<'n> {
    pub buffer: &'n str,
    pub row_width: usize,
    pub start: usize,
    /// Whether the buffer has all the rows of the step, even where only some are wanted.
    is_value: bool,
}

#[derive(Clone, Copy)]
pub(super) enum Target<'n> {
    Rows(&'n str),
    Activation(&'n str, Forms),
}

impl<'a> Sums<'a> {
    /// The scratch buffer for a device's next result, and whether to add to what is there.
    pub fn next(&mut self, device: Device) -> (&'a str, bool) {
        if self.sole == Some(device) {
            return (self.result, std::mem::replace(&mut self.is_started, true));
        }
        let is_started = self.partials.contains(&device);
        self.partials.extend((!is_started).then_some(device));
        ("partial", is_started)
    }
}

impl<'n> Channels<'n> {
    pub fn all(buffer: &'n str, row_width: usize) -> Self {
        Self { buffer, row_width, start: 0, is_value: false }
    }
}

impl<'a> Pass<'_, 'a> {
    /// What the host does before the first stage.
    pub(super) fn open(&mut self) {
        self.holders = vec![Device::Cpu];
        self.look_up();
        if self.graph.shows_images && self.is_prefill() {
            self.give(self.staged.lookups[0].1);
        }
        for chain in &self.staged.opening {
            // Streams that start alike cross the link as one.
            let widens = self.staged.width(chain.result) > self.staged.width(chain.source.value);
            self.holders = if widens { devices(&self.plan.stages[0]) } else { vec![Device::Cpu] };
            self.chain(chain);
        }
        self.angles();
    }

    /// Has the host write those of a value's rows that come from an image.
    pub(super) fn give(&mut self, value: ValueId) {
        let (count, width) = (self.rows.capacity, self.staged.width(value));
        let slice = self.asm.scratch(Device::Cpu, self.staged.buffer(value), self.rows_bytes(width));
        let first = self.asm.wave.map_or(0, |wave| wave.index * count);
        self.asm.on_host(Action::Give(RowRun { slice, first, count, width }));
    }

    pub(super) fn embedding(&self, id: TensorId, tokens: Tokens) -> ops::Embed {
        let &Tensor { layout, rows: vocabulary, cols: width, .. } = self.graph.tensor(id);
        ops::Embed { rows: self.rows, layout, vocabulary, width, fold: self.fold_of(id), tokens }
    }

    /// The host's copy of a table.
    pub(super) fn table(&mut self, id: TensorId) -> Slice {
        let home = if self.asm.fetched_tables.contains(&id) { Home::Pinned } else { Home::Host };
        self.asm.weights(home, vec![Item::Tiles(Selection::whole(self.graph, id))])[0]
    }

    /// Has the host look up the rows' tokens.
    pub(super) fn look_up(&mut self) {
        let staged = self.staged;
        for &(grams, value) in &staged.grams {
            self.places.insert(value, vec![Device::Cpu]);
            let tokens = self.asm.reserve(Device::Cpu, ("tokens", Contents::Cache), value.0, LookUp::PAGE_BYTES);
            self.look_up_on_disk(grams.table, Some(Grams { hashing: grams.hashing.clone(), tokens }), value);
        }
        for &(id, value) in &staged.lookups {
            self.places.insert(value, vec![Device::Cpu]);
            if self.stays_on_disk(id) {
                self.look_up_on_disk(id, None, value);
                continue;
            }
            let mut args = vec![("weights", Arg::Slice(self.table(id))), ("out", Arg::Scratch(staged.buffer(value)))];
            args.extend(self.all_signs(Device::Cpu, id));
            let op = self.embedding(id, Tokens::Table);
            self.asm.run(Device::Cpu, &op, |backend, op| backend.embed(op), &args);
        }
    }

    /// A table stays in RAM where a drafter or a product reads it too, or where its rows must be transformed.
    fn stays_on_disk(&self, id: TensorId) -> bool {
        if !self.plan.tiers.leaves_tables {
            return false;
        }
        let is_head = id == self.staged.head().1 && self.plan.stages[self.plan.body().len()].gpus.is_empty();
        let drafter = self.staged.draft.as_ref().filter(|_| self.plan.draft.is_some());
        let is_drafted = drafter.is_some_and(|draft| draft.lookups.iter().any(|&(table, _)| table == id));
        self.staged.prefix.is_empty() && !is_head && !is_drafted && self.fold_of(id).is_none()
    }

    fn look_up_on_disk(&mut self, id: TensorId, grams: Option<Grams>, value: ValueId) {
        let &Tensor { layout, rows, cols, .. } = self.graph.tensor(id);
        let weights = self.asm.weights(Home::Disk, vec![Item::Tiles(Selection::whole(self.graph, id))])[0];
        let out = self.asm.scratch(Device::Cpu, self.staged.buffer(value), self.rows_bytes(self.staged.width(value)));
        let step_table = self.asm.step_table(Device::Cpu);
        self.asm.on_host(Action::LookUp(Box::new(LookUp { weights, layout, rows, cols, grams, step_table, out })));
    }

    /// Gives every device the rows' cosines and sines.
    pub(super) fn angles(&mut self) {
        let (graph, rows) = (self.graph, self.rows);
        for index in self.staged.rotaries().filter(|&index| !graph.rotaries[index].frequencies.is_empty()) {
            let rotary @ &Rotary { magnitude, is_ahead, .. } = &graph.rotaries[index];
            // An encoder's rows lie one text after another, so even a plain rotation goes by their spots.
            let (pairs, has_axes) = (
                rotary.frequencies.len(),
                graph.shows_images && !rotary.axes.is_empty() || !graph.task.is_generating(),
            );
            let op = ops::Angles { rows, pairs, magnitude, ahead: is_ahead.into(), has_axes };
            let words = Item::Words(rotary.frequencies.iter().map(|frequency| frequency.to_bits()).collect());
            let (frequencies, angles) = (self.asm.weight(Device::Cpu, words), angles_of(RotaryId(index)));
            let mut args = vec![("frequencies", Arg::Slice(frequencies)), ("angles", Arg::Scratch(&angles))];
            let axes =
                || Item::Words((0..pairs).map(|pair| rotary.axes.get(pair).map_or(0, |&axis| axis.into())).collect());
            args.extend(has_axes.then(|| ("axes", Arg::Slice(self.asm.weight(Device::Cpu, axes())))));
            self.asm.run_on_cpu(&op, |op| vec![Cpu::angles(op)], &args);
            for gpu in (0..self.plan.cards.len()).map(Device::Gpu) {
                self.asm.copy_rows((Device::Cpu, &angles), (gpu, &angles), (rows.capacity * op.pairs * 8) as u64);
            }
        }
    }

    /// Gives the holders a value. GeForce cards cannot reach each other, so it goes through the host.
    pub(super) fn bring(&mut self, value: ValueId) {
        let (buffer, len_bytes) = (self.staged.buffer(value), self.rows_bytes(self.staged.width(value)));
        let places = self.places.get_mut(&value).expect("a value is made before it is read");
        for &device in &self.holders {
            for next in [Device::Cpu, device] {
                if !places.contains(&device) && !places.contains(&next) {
                    let from = if next == Device::Cpu { places[0] } else { Device::Cpu };
                    self.asm.copy_rows((from, buffer), (next, buffer), len_bytes);
                    places.push(next);
                }
            }
        }
    }

    pub(super) fn sums(&self, stage: &Stage<'_>) -> Sums<'a> {
        let sole = (self.holders.len() == 1).then(|| self.holders[0]);
        Sums { result: self.staged.buffer(stage.result), is_started: stage.onto.is_some(), sole, partials: vec![] }
    }

    /// Adds the partial results into every holder's copy, in one order, so that the copies are equal.
    pub(super) fn reduce(&mut self, Placed { index, stage, .. }: Placed<'_, '_>, sums: &Sums<'_>) {
        let (partials, width) = (&sums.partials, self.staged.width(stage.result));
        let len_bytes = self.rows_bytes(width);
        // Stages alternate between two places on the host, so that none waits for a reader.
        let posted = |device: Device| match device {
            Device::Gpu(gpu) => format!("partial_of_gpu{gpu}_{}", index % 2),
            Device::Cpu => "partial".to_owned(),
        };
        for &device in partials.iter().filter(|&&device| device != Device::Cpu) {
            self.asm.copy_rows((device, "partial"), (Device::Cpu, &posted(device)), len_bytes);
        }
        for holder in self.holders.clone().into_iter().filter(|_| !partials.is_empty()) {
            let Device::Gpu(gpu) = holder else { unreachable!("the CPU is a holder only alone") };
            let names: Vec<String> = (0..partials.len()).map(|index| format!("addend{index}")).collect();
            let mut args = vec![("out", Arg::Scratch(sums.result))];
            for (name, &device) in names.iter().zip(partials) {
                if device != holder {
                    self.asm.copy_rows((Device::Cpu, &posted(device)), (holder, name), len_bytes);
                }
                args.push((name, Arg::Scratch(if device == holder { "partial" } else { name })));
            }
            let op = ops::Add { rows: self.rows, width, addends: partials.len(), accumulate: sums.is_started };
            self.asm.run_on_gpu(gpu, &op, |backend, op| vec![backend.add(op)], &args);
        }
        self.places.insert(stage.result, self.holders.clone());
    }

    pub(super) fn chain(&mut self, chain: &Chain) {
        chain.operands().for_each(|value| self.bring(value));
        let (source, width) = (self.channels(chain.source), self.staged.width(chain.result));
        for device in self.holders.clone() {
            self.rowwise(device, (source, width), &chain.links, Target::Rows(self.staged.buffer(chain.result)));
        }
        self.places.insert(chain.result, self.holders.clone());
    }

    pub(super) fn channels(&self, Operand { value, start }: Operand) -> Channels<'a> {
        Channels { buffer: self.staged.buffer(value), row_width: self.staged.width(value), start, is_value: true }
    }

    /// The channels that an input starts from, and their number.
    pub(super) fn source_of(&self, Input { value, part, .. }: Input) -> (Channels<'a>, usize) {
        let [start, width] = part.unwrap_or([0, self.staged.width(value)]);
        (self.channels(Operand { value, start }), width)
    }

    /// Makes the activation `out` from a stage's input, for `reader` and the matrices beside it.
    pub(super) fn activate(&mut self, device: Device, (input, reader): (Input, TensorId), forms: Forms, out: &str) {
        let source = self.source_of(input);
        let Some(fold) = self.fold_of(reader) else {
            return self.rowwise(device, source, &input.links(), Target::Activation(out, forms));
        };
        self.rowwise(device, source, &input.links(), Target::Activation(UNFOLDED, Forms::FLOAT));
        self.transform(device, fold, &Selection::whole(self.graph, reader), UNFOLDED, (out, forms));
    }

    /// Takes so many channels through some links.
    pub(super) fn rowwise<'n>(
        &mut self,
        device: Device,
        (source, width): (Channels<'n>, usize),
        links: &[Link],
        target: Target<'n>,
    ) where
        'a: 'n,
    {
        // A buffer is one parameter, however often it is used.
        let mut buffers: Vec<&str> = vec![];
        let mut operand = |Channels { buffer, row_width, start, .. }: Channels<'n>| {
            buffers.extend((!buffers.contains(&buffer)).then_some(buffer));
            rowwise::Operand { buffer: buffers.iter().take_while(|&&other| other != buffer).count(), row_width, start }
        };
        let most_rows = if self.staged.prefix.is_empty() { self.plan.chunk } else { self.rows.capacity };
        let gathers_from =
            (self.rows.wanted && source.is_value && self.graph.task.is_generating()).then_some(most_rows);
        let source = operand(source);
        let (mut steps, mut args) = (vec![], vec![]);
        for (index, &link) in links.iter().enumerate() {
            let (step, vector) = match link {
                Link::Norm(norm) => {
                    (Step::Norm { run: self.graph.tensor(norm.weight).cols, epsilon: norm.epsilon }, Some(norm.weight))
                }
                Link::Map(Pointwise::Add, Some(other)) => (Step::Add(operand(self.channels(other))), None),
                Link::Map(Pointwise::Gate(activation), Some(up)) => {
                    (Step::Gate(activation_of(activation), operand(self.channels(up))), None)
                }
                Link::Map(Pointwise::Scale(factor), _) => (Step::Scale(factor), None),
                Link::Map(Pointwise::ScaleBy(number), _) => (Step::ScaleBy, Some(number)),
                Link::Map(Pointwise::Shift(vector), _) => (Step::Shift, Some(vector)),
                Link::Map(Pointwise::SoftCap(cap), _) => (Step::SoftCap(cap), None),
                Link::Map(Pointwise::Centre, _) => (Step::Centre(width), None),
                Link::Map(Pointwise::Gelu { is_exact }, _) => (Step::Gelu { is_exact }, None),
                Link::Map(Pointwise::Clamp(bounds), _) => (Step::Clamp(bounds), None),
                Link::Map(Pointwise::ScaleEach(vector), _) => (Step::ScaleEach, Some(vector)),
                Link::Silu => (Step::Silu, None),
                Link::Map(Pointwise::Repeat(times), _) => (Step::Repeat(width / times), None),
                Link::Map(Pointwise::NormEach { norm, run }, _) => {
                    (Step::NormEach { run, epsilon: norm.epsilon }, Some(norm.weight))
                }
                Link::Map(Pointwise::Weigh { run }, Some(weights)) => {
                    (Step::Weigh(run, operand(self.channels(weights))), None)
                }
                Link::Map(Pointwise::AddAt { start, width }, Some(other)) => {
                    (Step::AddAt([start, width], operand(self.channels(other))), None)
                }
                Link::Map(..) => unreachable!("a link has its inputs, and is no slice"),
            };
            steps.push(step);
            args.extend(vector.map(|vector| (format!("vector{index}"), self.vector(device, vector))));
        }
        let out = match target {
            Target::Rows(buffer) => Out::Rows(operand(Channels::all(buffer, width)).buffer),
            Target::Activation(name, forms) => {
                args.push(("out".into(), Arg::Scratch(name)));
                Out::Activation(forms)
            }
        };
        args.extend(buffers.into_iter().enumerate().map(|(index, name)| (format!("rows{index}"), Arg::Scratch(name))));
        let args: Vec<(&str, Arg<'_>)> = args.iter().map(|(name, arg)| (name.as_str(), *arg)).collect();
        let op = Rowwise { rows: self.rows, gathers_from, width, source, steps, out };
        self.asm.run(device, &op, |backend, op| backend.rowwise(op), &args);
    }
}
