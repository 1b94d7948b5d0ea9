//! A model whose every token depends on all that its pages and its slot hold.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use powerinfer_engine::{ExpertTraffic, Footprint, Limits, Row, Saving, StepError, Stepper};

pub const LETTERS: u32 = 26;
pub const END: u32 = LETTERS;
/// In a prompt, these make the model end its reply, fail, and panic.
pub const QUIT: u32 = 27;
pub const FAULT: u32 = 28;
pub const PANIC: u32 = 29;
/// After this prompt the model mostly repeats itself, so that guesses are worth checking.
pub const REFRAIN: [u32; 3] = [25, 0, 25];
pub const LIMITS: Limits = Limits {
    vocabulary: 32,
    context: 128,
    pages: 64,
    page_tokens: 4,
    slots: 0,
    decode_rows: 3,
    prefill_rows: 10,
    long_rows: 10,
    long_above: 12,
};

pub const RECURRENT: Limits = Limits { slots: 3, ..LIMITS };
pub const STATE_BYTES: usize = 64;

fn absorb(hash: u32, token: u32) -> u32 {
    (hash ^ token).wrapping_mul(0x0100_0193).rotate_left(9)
}

pub fn digest(tokens: &[u32]) -> u32 {
    tokens.iter().copied().fold(7, absorb)
}

pub fn follower(tokens: &[u32]) -> u32 {
    match tokens {
        [.., QUIT] => END,
        [.., earlier, _, _] if tokens.starts_with(&REFRAIN) && !digest(tokens).is_multiple_of(11) => *earlier,
        _ => digest(tokens) % LETTERS,
    }
}

pub fn alone(prompt: &[u32], count: usize) -> Vec<u32> {
    let mut tokens = prompt.to_vec();
    (0..count).for_each(|_| tokens.push(follower(&tokens)));
    tokens.split_off(prompt.len())
}

/// What a test sees of the model. Steps wait while it holds `gate`.
#[derive(Default)]
pub struct Probe {
    pub gate: Mutex<()>,
    pub entered: AtomicUsize,
    pub steps: Mutex<Vec<Vec<Row>>>,
    pub loads: AtomicUsize,
    pub saved_states: AtomicUsize,
    pub expert_readings: AtomicUsize,
    pub rounds_apart: AtomicBool,
    pub saves_beside: AtomicBool,
    /// Saves beside the steps wait while a test holds this.
    pub saving_gate: Mutex<()>,
    pub saves_started: AtomicUsize,
    /// Saves that steps had to wait for from their start.
    pub saves_in_line: AtomicUsize,
}

pub struct Model {
    limits: Limits,
    cache: Vec<u32>,
    /// The digest of the tokens that each slot has run.
    states: Vec<u32>,
    /// For each slot, the same after those rows of its last step that it may go on from, by the next position.
    journals: Vec<Vec<(u32, u32)>>,
    probe: Arc<Probe>,
}

impl Model {
    pub fn new(limits: Limits, probe: Arc<Probe>) -> Self {
        let cache = vec![u32::MAX; limits.pages * limits.page_tokens];
        Self { limits, cache, states: vec![0; limits.slots], journals: vec![vec![]; limits.slots], probe }
    }

    fn page(&mut self, page: u32) -> &mut [u32] {
        self.cache.chunks_mut(self.limits.page_tokens).nth(page as usize).unwrap()
    }

    fn copies(&mut self, pages: &[u32]) -> Vec<Vec<u8>> {
        pages.iter().map(|&page| self.page(page).iter().flat_map(|token| token.to_le_bytes()).collect()).collect()
    }
}

impl Stepper for Model {
    fn limits(&self) -> Limits {
        self.limits
    }

    fn step(&mut self, rows: &[Row], pages: &[&[u32]], logits: &mut dyn FnMut(usize, &[f32])) -> Result<(), StepError> {
        self.probe.entered.fetch_add(1, Ordering::SeqCst);
        drop(self.probe.gate.lock());
        self.probe.steps.lock().unwrap().push(rows.to_vec());
        let Limits { page_tokens, decode_rows, long_rows, .. } = self.limits;
        let is_mixed = rows.iter().any(|row| row.sequence != rows[0].sequence);
        assert!(rows.len() <= if is_mixed { decode_rows } else { long_rows });
        let slot =
            |row: &Row, at: usize| pages[row.sequence][at / page_tokens] as usize * page_tokens + at % page_tokens;
        let mut states = Vec::new();
        for own in rows.chunk_by(|a, b| a.sequence == b.sequence).filter(|_| self.limits.slots > 0) {
            let mut journal = self.journals[own[0].sequence].drain(..);
            journal.find(|kept| kept.0 == own[0].position).inspect(|kept| self.states[own[0].sequence] = kept.1);
        }
        for row in rows {
            assert_ne!(row.token, PANIC, "the test asked for a panic");
            if row.token == FAULT {
                return Err(StepError::Fault("the card fell off the bus".into()));
            }
            self.cache[slot(row, row.position as usize)] = row.token;
            if self.limits.slots > 0 {
                let state = &mut self.states[row.sequence];
                *state = absorb(if row.position == 0 { digest(&[]) } else { *state }, row.token);
                states.push(*state);
                self.journals[row.sequence].extend(row.wants_logits.then_some((row.position + 1, *state)));
            }
        }
        for (index, row) in rows.iter().enumerate().filter(|(_, row)| row.wants_logits) {
            let seen: Vec<u32> = (0..=row.position as usize).map(|at| self.cache[slot(row, at)]).collect();
            let mut values = [0.0; LIMITS.vocabulary];
            // A state that disagrees with the pages gives a token that no right reply has.
            let agrees = states.get(index).is_none_or(|&state| state == digest(&seen));
            values[if agrees { follower(&seen) } else { QUIT } as usize] = 1.0;
            // Padding past the tokenizer's vocabulary must never be chosen.
            values[31] = 9.0;
            logits(index, &values);
        }
        Ok(())
    }

    fn footprint(&self) -> Footprint {
        let state_bytes = if self.limits.slots > 0 { STATE_BYTES } else { 0 };
        Footprint {
            reuse_bytes: None,
            page_bytes: 4 * self.limits.page_tokens,
            state_bytes,
            is_cache_on_host: false,
            gpu_bytes: vec![77],
        }
    }

    fn save_pages(&mut self, pages: &[u32]) -> Result<Vec<Vec<u8>>, StepError> {
        self.probe.saves_in_line.fetch_add(1, Ordering::SeqCst);
        Ok(self.copies(pages))
    }

    fn start_saving_pages(&mut self, pages: &[u32]) -> Result<Option<Saving>, StepError> {
        if !self.probe.saves_beside.load(Ordering::SeqCst) {
            return Ok(None);
        }
        self.probe.saves_started.fetch_add(1, Ordering::SeqCst);
        let (copies, probe) = (self.copies(pages), self.probe.clone());
        let save = move || {
            drop(probe.saving_gate.lock());
            Ok(copies)
        };
        Ok(Saving::start(save))
    }

    fn restore_pages(&mut self, pages: &[u32], saved: &[Vec<u8>]) -> Result<(), StepError> {
        for (&page, bytes) in pages.iter().zip(saved) {
            let tokens: Vec<u32> = bytes.as_chunks().0.iter().map(|&word| u32::from_le_bytes(word)).collect();
            self.page(page).copy_from_slice(&tokens);
        }
        Ok(())
    }

    fn save_state(&mut self, slot: usize) -> Result<Vec<u8>, StepError> {
        self.probe.saved_states.fetch_add(1, Ordering::SeqCst);
        let journal = self.journals[slot].iter().flat_map(|&(position, state)| [position, state]);
        let words = [self.states[slot]].into_iter().chain(journal).chain(std::iter::repeat(0));
        Ok(words.flat_map(u32::to_le_bytes).take(STATE_BYTES).collect())
    }

    fn restore_state(&mut self, slot: usize, state: &[u8]) -> Result<(), StepError> {
        let words: Vec<u32> = state.as_chunks().0.iter().map(|&word| u32::from_le_bytes(word)).collect();
        self.states[slot] = words[0];
        self.journals[slot] = words[1..].chunks_exact(2).map(|pair| (pair[0], pair[1])).collect();
        Ok(())
    }

    fn rounds_alike(&self) -> bool {
        !self.probe.rounds_apart.load(Ordering::SeqCst)
    }

    fn expert_traffic(&mut self) -> Result<Option<ExpertTraffic>, StepError> {
        self.probe.expert_readings.fetch_add(1, Ordering::SeqCst);
        Ok(Some(ExpertTraffic { wanted: self.probe.steps.lock().unwrap().len() as u64, ..ExpertTraffic::default() }))
    }
}
