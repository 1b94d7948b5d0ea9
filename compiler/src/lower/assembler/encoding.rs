//! What differs in assembling an encoder: its weights stay mapped from the file, and a GPU gets them a segment at a time.

use artifact::{Action, Duty, Encoder, Home, Lane, Queue, Slice, Step};
use kernels_ir::table::PAGE_TOKENS;

use super::{Assembler, Device, LINK_BUFFERS, cover};
use crate::pack::Item;
use crate::plan::Plan;
use crate::stages::Staged;

pub(super) struct Encoding {
    /// Those of its one store, which hold all its rows.
    pub pages: u64,
    pub table_bytes: u64,
    /// The segments that have ended.
    ended: usize,
    segment: Segment,
}

#[derive(Default)]
struct Segment {
    is_streamed: bool,
    first_step: usize,
    /// Its weights for the GPU, and where each lot lies: in the file if they are streamed, and otherwise on the GPU.
    lots: Vec<(Vec<Item>, Vec<Slice>)>,
}

impl<'a> Assembler<'a> {
    pub fn for_encoder(staged: &Staged<'a>, plan: &Plan, duty: &Duty) -> Self {
        let mut asm = Self::new(staged, plan);
        let passing = staged.buffers.iter().zip(&staged.is_lasting).filter(|(_, is_lasting)| !**is_lasting);
        asm.outlasting.extend(passing.map(|((name, _), _)| (name.clone(), 0)));
        asm.gpus.iter_mut().for_each(|gpu| gpu.rounds_inputs = true);
        let (pages, table_bytes) = ((duty.rows / PAGE_TOKENS) as u64, Encoder::table_bytes(duty));
        Self { encoding: Some(Encoding { pages, table_bytes, ended: 0, segment: Segment::default() }), ..asm }
    }

    fn encoding(&mut self) -> &mut Encoding {
        self.encoding.as_mut().expect("only an encoder has segments")
    }

    pub fn start_segment(&mut self, is_streamed: bool) {
        self.encoding().segment = Segment { is_streamed, first_step: self.steps.len(), lots: vec![] };
    }

    /// Has the segment's weights cross the link before its steps, if they must. Gives their size.
    pub fn end_segment(&mut self) -> u64 {
        let Segment { is_streamed, first_step, lots } = std::mem::take(&mut self.encoding().segment);
        let all: Vec<Slice> = lots.into_iter().flat_map(|(_, slices)| slices).collect();
        if is_streamed && !all.is_empty() {
            let from = cover(&all);
            let copy = Action::Copy { from, to: self.staged_weights(from, from), per_row: false };
            let steps = [(Queue::Host, Action::Wave(None)), (Queue::Gpu(0, Lane::Link), copy)];
            self.steps.splice(first_step..first_step, steps.map(|(queue, action)| Step { queue, action }));
            self.stage_start = self.steps.len();
        }
        self.encoding().ended += 1;
        all.iter().map(|slice| slice.len_bytes).sum()
    }

    /// Where some of the segment's weights lie on the GPU, if `first` are its first.
    fn staged_weights(&mut self, first: Slice, own: Slice) -> Slice {
        let (name, offset) = (LINK_BUFFERS[self.encoding().ended % 2], own.offset - first.offset);
        self.scratch(Device::Gpu(0), name, offset + own.len_bytes).part(offset, own.len_bytes)
    }

    /// [`Self::weights`] for its GPU.
    pub(super) fn segment_weights(&mut self, items: Vec<Item>) -> Vec<Slice> {
        let Segment { is_streamed, ref lots, .. } = self.encoding().segment;
        let known = lots.iter().find(|(own, _)| *own == items).map(|(_, slices)| slices.clone());
        let slices = known.unwrap_or_else(|| {
            let (home, name) = if is_streamed { (Home::Mapped, "streamed.weights") } else { (Home::Gpu(0), "weights") };
            let slices = self.store(home, name, &items);
            self.encoding().segment.lots.push((items, slices.clone()));
            slices
        });
        let first = self.encoding().segment.lots[0].1[0];
        slices.into_iter().map(|own| if is_streamed { self.staged_weights(first, own) } else { own }).collect()
    }
}
