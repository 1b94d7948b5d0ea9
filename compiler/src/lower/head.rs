//! Lowers the last stage, which gives the logits of the rows that want them. Each part takes some of the vocabulary.

use artifact::{BufferId, Logits, Slice};
use templates::ops::{self, Rows};

use super::assembler::{Arg, Device};
use super::rows::{Channels, Target};
use super::{Pass, device_of};
use crate::pack::{Item, Selection, count};

impl Pass<'_, '_> {
    pub(super) fn head(&mut self) {
        let (placement, (_, matrix)) = (&self.plan.stages[self.plan.body().len()], self.staged.head());
        self.rows.wanted = true;
        self.asm.program.logits.clear();
        for (index, part) in placement.parts.iter().enumerate() {
            let (device, width, name) = (device_of(part.site), count(&part.units), format!("logits{index}"));
            let own = Selection::rows(self.graph, matrix, part.units.clone());
            let weights = self.asm.weight(device, Item::Tiles(own.clone()));
            self.logits(device, (&own, weights), &name);
            if device != Device::Cpu {
                self.asm.copy_rows((device, &name), (Device::Cpu, &name), self.rows_bytes(width));
            }
            let buffer = self.asm.scratch(Device::Cpu, &name, 0).buffer;
            let peaks = if placement.parts.len() == 1 { self.peaks(device, self.rows, &name, width) } else { None };
            self.asm.program.logits.push(Logits { buffer, width, peaks });
        }
        self.asm.end_stage();
    }

    /// Leaves in `out` the logits for some rows of the output matrix.
    pub(super) fn logits(&mut self, device: Device, own: (&Selection, Slice), out: &str) {
        let ((stage, matrix), width) = (self.staged.head(), count(&own.0.rows));
        self.activate(device, (stage.input, matrix), self.forms(&[matrix]), "normed");
        self.product(device, self.rows, "normed", &[own], (out, false));
        for chain in &stage.after {
            self.rowwise(device, (Channels::all(out, width), width), &chain.links, Target::Rows(out));
        }
    }

    /// Where one GPU has all the logits, it also does the sampler's pass over them, while the host would only wait.
    fn peaks(&mut self, device: Device, rows: Rows, logits: &str, width: usize) -> Option<BufferId> {
        let (Device::Gpu(gpu), 1..) = (device, width / Logits::BLOCK) else { return None };
        let args = [("logits", Arg::Scratch(logits)), ("peaks", Arg::Scratch("peaks"))];
        let op = ops::Peaks { rows, width, block: Logits::BLOCK };
        self.asm.run_on_gpu(gpu, &op, |backend, op| vec![backend.peaks(op)], &args);
        self.asm.copy_rows((device, "peaks"), (Device::Cpu, "peaks"), self.rows_bytes(width / Logits::BLOCK));
        Some(self.asm.scratch(Device::Cpu, "peaks", 0).buffer)
    }
}
