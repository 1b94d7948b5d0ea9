//! Packs the scratch memory that a GPU needs within one stage into one buffer, by how long each part lives.

use std::ops::RangeInclusive;

use artifact::{Action, BufferId, Slice, Step};

/// The most that a Vulkan device may ask of a binding's offset.
const ALIGNMENT: u64 = 256;

/// The scratch of the stage in hand. Until the stage ends, each part stands in the steps as a buffer that does not exist.
#[derive(Default)]
pub(super) struct Arena {
    parts: Vec<Part>,
}

struct Part {
    gpu: usize,
    name: String,
    len_bytes: u64,
}

fn slices(step: &mut Step) -> Vec<&mut Slice> {
    match &mut step.action {
        Action::Run { args, .. } => args.iter_mut().collect(),
        Action::Copy { from, to, .. } => vec![from, to],
        _ => vec![],
    }
}

impl Arena {
    /// The part with this name, which grows to the largest use. Only the GPU's kernels and their copies may use it.
    pub fn part(&mut self, gpu: usize, name: &str, len_bytes: u64) -> Slice {
        let index = self.parts.iter().take_while(|part| (part.gpu, part.name.as_str()) != (gpu, name)).count();
        if index == self.parts.len() {
            self.parts.push(Part { gpu, name: name.to_owned(), len_bytes });
        }
        self.parts[index].len_bytes = len_bytes.max(self.parts[index].len_bytes);
        Slice { buffer: BufferId(!index), offset: 0, len_bytes }
    }

    /// Parts share their bytes, so nothing later could tell that one is read before it is written.
    pub fn assert_written_first(&self, accesses: impl Iterator<Item = (Slice, bool)>) {
        let mut is_written = vec![false; self.parts.len()];
        for (slice, writes) in accesses {
            if let Some(was) = is_written.get_mut(!slice.buffer.0) {
                *was |= writes;
                assert!(*was, "{} is read before its stage writes it", self.parts[!slice.buffer.0].name);
            }
        }
    }

    /// Gives the parts their places in the stage's steps. `room` provides a GPU's buffer, of at least so many bytes.
    pub fn settle(self, steps: &mut [Step], mut room: impl FnMut(usize, u64) -> BufferId) {
        let mut lives: Vec<Option<RangeInclusive<usize>>> = vec![None; self.parts.len()];
        for (time, step) in steps.iter_mut().enumerate() {
            for slice in slices(step) {
                if let Some(life) = lives.get_mut(!slice.buffer.0) {
                    *life = Some(life.as_ref().map_or(time, |life| *life.start())..=time);
                }
            }
        }
        let mut order: Vec<usize> = (0..self.parts.len()).collect();
        order.sort_by_key(|&index| std::cmp::Reverse(self.parts[index].len_bytes));
        let mut places: Vec<Option<Slice>> = vec![None; self.parts.len()];
        for index in order {
            let (&Part { gpu, len_bytes, .. }, Some(life)) = (&self.parts[index], &lives[index]) else { continue };
            let meets = |&other: &usize| {
                let is_alive =
                    |theirs: &RangeInclusive<usize>| theirs.start() <= life.end() && life.start() <= theirs.end();
                self.parts[other].gpu == gpu && lives[other].as_ref().is_some_and(is_alive)
            };
            let mut taken: Vec<Slice> = (0..places.len()).filter(meets).filter_map(|other| places[other]).collect();
            taken.sort_by_key(|slice| slice.offset);
            let offset = taken.iter().fold(0, |offset, other| match offset + len_bytes <= other.offset {
                true => offset,
                false => offset.max((other.offset + other.len_bytes).next_multiple_of(ALIGNMENT)),
            });
            places[index] = Some(Slice { buffer: BufferId(!index), offset, len_bytes });
        }
        let placed = || self.parts.iter().zip(&places).filter_map(|(part, place)| Some((part.gpu, (*place)?)));
        let end = |gpu| placed().filter(|own| own.0 == gpu).map(|(_, place)| place.offset + place.len_bytes).max();
        let buffers: Vec<_> = self.parts.iter().map(|part| end(part.gpu).map(|end| room(part.gpu, end))).collect();
        for slice in steps.iter_mut().flat_map(slices) {
            if let Some((&Some(place), &Some(buffer))) = places.get(!slice.buffer.0).zip(buffers.get(!slice.buffer.0)) {
                *slice = Slice { buffer, ..place.part(slice.offset, slice.len_bytes) };
            }
        }
    }
}
