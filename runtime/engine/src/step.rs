//! The one operation that a loaded model offers: a step over a list of rows.

use std::sync::Arc;

use images::{Optics, Picture};
use text::{Guess, Guide};

use crate::{Saving, StepError, Watch};

/// One token to run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Row {
    pub token: u32,
    pub position: u32,
    /// Which of the step's page lists this row's sequence uses. In a model with recurrent state it is also the slot
    /// that holds the sequence's state, so it must stay the same from step to step.
    pub sequence: usize,
    pub wants_logits: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    /// The length of a row of logits. It can exceed the tokenizer's vocabulary.
    pub vocabulary: usize,
    /// The most tokens in one sequence.
    pub context: usize,
    /// Pages in the cache, numbered from 0 and shared by all sequences.
    pub pages: usize,
    pub page_tokens: usize,
    /// Slots of recurrent state, or 0 if the model has none. Such state sums up every token so far, so a sequence can
    /// go on only from where its last step allows, or start again at position 0.
    pub slots: usize,
    /// The most rows in a step that mixes sequences.
    pub decode_rows: usize,
    /// The rows in a short chunk, which is a step over consecutive positions of one sequence.
    pub prefill_rows: usize,
    /// The most in a long one, which brings the cold weights over the link only once. Without those, it is the same.
    pub long_rows: usize,
    /// Up to so many rows are quicker in short chunks.
    pub long_above: usize,
}

impl Limits {
    /// How many of the rows that are left of a prompt its next step should take.
    pub fn chunk_rows(&self, left: usize) -> usize {
        artifact::chunk_rows(left, [self.prefill_rows, self.long_above, self.long_rows])
    }
}

/// A text for a model that embeds or ranks, with all its special tokens.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Passage {
    pub tokens: Vec<u32>,
    /// Where its second segment starts, if it is a pair.
    pub second: Option<usize>,
}

/// What an encoder has made of an image.
#[derive(Debug, PartialEq)]
pub struct Seen {
    /// Its columns and its rows of tokens.
    pub grid: [usize; 2],
    /// An equal run for each token.
    pub floats: Vec<f32>,
}

/// An image in a sequence.
#[derive(Clone, Debug)]
pub struct Shown {
    /// The position of its first token.
    pub start: usize,
    /// Its columns and its rows of tokens.
    pub grid: [usize; 2],
    /// Only a step that has some of its tokens needs this.
    pub seen: Option<Arc<Seen>>,
}

impl Shown {
    pub fn positions(&self) -> std::ops::Range<usize> {
        self.start..self.start + self.grid[0] * self.grid[1]
    }
}

/// How a loaded model's tokens may be guessed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Guessing {
    /// The guesses in each round, unless timing decides.
    pub depth: Option<usize>,
    pub drafter: Option<Drafter>,
}

/// What [`Stepper::draft`] runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Drafter {
    /// Whether its rows are the first of the last step's, each with the token that follows in place of its own. Otherwise
    /// it is a model of its own, in the same pages and slots, and its rows are as a step's.
    pub reads_state: bool,
    /// Whether it must see every token, and not only those that it guesses after.
    pub stores: bool,
    /// Whether asking after each guess costs it nothing.
    pub can_pause: bool,
    /// It guesses among so many of the first tokens.
    pub vocabulary: usize,
}

/// The guesses that are asked of a drafter.
pub struct Wanted<'a> {
    /// One for each row that wants logits.
    pub guides: &'a [Guide],
    /// The most for each. Over [`kernels_ir::picks::MOST_CHAINS`] sequences get only one.
    pub depth: usize,
    /// A drafter that can pause asks this about the first sequence's guesses so far.
    pub goes_on: &'a dyn Fn(&[Guess]) -> bool,
}

impl Wanted<'_> {
    /// The drafter only takes the rows in.
    pub const NOTHING: Wanted<'static> = Wanted { guides: &[], depth: 0, goes_on: &|_| false };
}

/// What a loaded model's parts take in memory.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Footprint {
    /// A saved page, or 0 if pages cannot be saved.
    pub page_bytes: usize,
    /// A saved slot of recurrent state.
    pub state_bytes: usize,
    pub is_cache_on_host: bool,
    /// All that is allocated on each GPU.
    pub gpu_bytes: Vec<u64>,
    /// What its weights have left of the RAM for conversations that are kept, if it must keep within a limit.
    pub reuse_bytes: Option<u64>,
}

/// Counts of the experts that decoding has wanted. A step counts each expert of each layer once.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ExpertTraffic {
    pub wanted: u64,
    pub missed: u64,
    pub link_bytes: u64,
    pub cpu_bytes: u64,
}

/// Takes the index of a row, its logits, and as many of their blocks' peaks as a GPU has found.
pub type Reader<'a> = &'a mut (dyn FnMut(usize, &[f32], &[f32]) + Send);

/// Those who wait for a step.
pub struct Audience<'a, 'r> {
    /// One for each sequence, in the order of their rows. They may run at the same time.
    pub readers: &'a mut [Reader<'r>],
    /// Whether, given the peaks, they are all done sooner than a thread wakes.
    pub are_quick: bool,
}

/// Runs steps. The caller owns the cache's pages: it says which pages hold which sequence.
pub trait Stepper: Send {
    fn limits(&self) -> Limits;

    /// Stores each row's keys and values at its position, and attends to that position and all before it.
    ///
    /// Position `p` of a row's sequence lies in page `pages[row.sequence][p / page_tokens]`. Sequences may share the
    /// pages of a common prefix. `logits` is called in order, with the index of each row that wants them.
    ///
    /// After a step of decoding, a sequence may go on from any of its rows that wanted logits, or from its last.
    fn step(&mut self, rows: &[Row], pages: &[&[u32]], logits: &mut dyn FnMut(usize, &[f32])) -> Result<(), StepError>;

    /// The same, with a reader for each sequence.
    fn step_apart(&mut self, rows: &[Row], pages: &[&[u32]], audience: Audience<'_, '_>) -> Result<(), StepError> {
        self.step(rows, pages, &mut |row, logits| audience.readers[reader_of(rows, row)](row, logits, &[]))
    }

    /// For a model that embeds or ranks: each text's vector, or its one score. Each has up to `context` tokens, and all
    /// have up to `long_rows`. The time grows with their number, and `prefill_rows` of them keep the devices busy.
    fn embed(&mut self, _passages: &[&Passage]) -> Result<Vec<Vec<f32>>, StepError> {
        Err(StepError::Refused("this model gives no embeddings".into()))
    }

    /// How it takes images, if it does.
    fn optics(&self) -> Option<&Optics> {
        None
    }

    /// Runs the encoder. It comes between steps, and changes no page or slot.
    fn see(&mut self, _picture: &Picture) -> Result<Seen, StepError> {
        Err(StepError::Refused("this model reads no images".into()))
    }

    /// Gives each sequence of the steps and drafts that follow, by its number, all its images in order. Their rows may
    /// have any valid token.
    ///
    /// A step that has tokens of an image takes one sequence. If they are mutual, neither it nor any multiple of
    /// `prefill_rows` within it may end inside the image.
    fn show(&mut self, _scenes: Vec<Vec<Shown>>) {}

    /// Whether a row's logits are the same to the bit, whatever other rows share its step of decoding.
    fn rounds_alike(&self) -> bool {
        true
    }

    /// Whether a slot can go back by `prefill_rows` from the furthest that it has been.
    fn has_only_rings(&self) -> bool {
        false
    }

    fn guessing(&self) -> Guessing {
        Guessing::default()
    }

    /// Runs the drafter over these rows, and gives its guesses at what follows each that wants logits. The pages must have
    /// room for the guesses.
    fn draft(&mut self, _rows: &[Row], _pages: &[&[u32]], _wanted: Wanted<'_>) -> Result<Vec<Vec<Guess>>, StepError> {
        Err(StepError::Refused("this model has no drafter".into()))
    }

    /// Over the file that the model was loaded from, and would be loaded from again.
    fn watch(&self) -> Option<Watch> {
        None
    }

    fn footprint(&self) -> Footprint {
        Footprint::default()
    }

    /// A copy of each of these pages. Adjacent ones are cheaper together. A model with recurrent state must offer this.
    fn save_pages(&mut self, _pages: &[u32]) -> Result<Vec<Vec<u8>>, StepError> {
        Err(StepError::Refused("this model's pages cannot be saved".into()))
    }

    /// Starts to do the same beside the steps that follow, if this model can. The copy of a page is worthless if the
    /// page is written before the save is done.
    fn start_saving_pages(&mut self, _pages: &[u32]) -> Result<Option<Saving>, StepError> {
        Ok(None)
    }

    /// Puts what [`Self::save_pages`] gave into any pages of this loaded model.
    fn restore_pages(&mut self, _pages: &[u32], _saved: &[Vec<u8>]) -> Result<(), StepError> {
        Err(StepError::Refused("this model's pages cannot be saved".into()))
    }

    /// What the caches of experts have done since loading, if there are any. It takes a small copy for each layer.
    fn expert_traffic(&mut self) -> Result<Option<ExpertTraffic>, StepError> {
        Ok(None)
    }

    /// A copy of a slot's recurrent state. With the pages of the same tokens, it lets the sequence be resumed.
    fn save_state(&mut self, slot: usize) -> Result<Vec<u8>, StepError> {
        Err(StepError::Refused(format!("there is no slot {slot} of recurrent state")))
    }

    /// Puts what [`Self::save_state`] gave into any slot of this loaded model.
    fn restore_state(&mut self, slot: usize, _state: &[u8]) -> Result<(), StepError> {
        Err(StepError::Refused(format!("there is no slot {slot} of recurrent state")))
    }
}

/// How many other sequences come before this row's.
pub(crate) fn reader_of(rows: &[Row], row: usize) -> usize {
    rows[..=row].windows(2).filter(|pair| pair[0].sequence != pair[1].sequence).count()
}
