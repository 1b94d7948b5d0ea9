//! The state of one request, from the queue to its last token.

use std::sync::Arc;

use text::{Guess, SampleError, Sampled, Sampler};

use super::outlet::Outlet;
use super::pages::Lease;
use super::repeats::Repeats;
use super::scene::{self, Scene};
use super::{Event, Finish, GenerateError, Request, Reuse};

pub(super) struct Sequence {
    /// The prompt, then the reply so far. They are as the cache knows them: with words for the images, and perhaps an
    /// alias for `first_token`.
    pub tokens: Vec<u32>,
    pub first_token: u32,
    pub scene: Scene,
    pub lease: Lease,
    /// Where its recurrent state is, if the model has any, from its first step until it leaves the batch.
    pub slot: Option<usize>,
    /// Positions at which the reading of the prompt pauses for a checkpoint.
    pub marks: Vec<usize>,
    /// The guesses that its next step checks.
    pub draft: Vec<Guess>,
    /// Whether those are the drafter's, and no repeats.
    pub is_drafted: bool,
    /// How many of its positions a drafter that is a model of its own has stored.
    pub followed: usize,
    /// Whether it, or a request that reuses its pages, may need the drafter.
    pub is_followed: bool,
    pub sampler: Sampler,
    /// While the prompt is being scored, its tokens from the second on.
    pub scores: Option<Vec<Sampled>>,
    /// Tokens that steps have run for it, as opposed to those found in the cache.
    pub computed: usize,
    pub prompt_tokens: usize,
    pub is_seeded: bool,
    /// Whether the disk has been searched for its start, since it joined the batch.
    pub is_recalled: bool,
    /// Absent if it takes no guesses.
    pub repeats: Option<Repeats>,
    max_tokens: usize,
    ignore_end: bool,
    pub outlet: Arc<Outlet>,
}

impl Sequence {
    pub fn new(mut request: Request, circle: &[u8; 32], outlet: Arc<Outlet>) -> Self {
        let first_token = request.prompt[0];
        let scene = Scene::new(request.images, &mut request.prompt, circle);
        let text: Vec<u32> = request.prompt.iter().copied().filter(|&token| scene::is_token(token)).collect();
        Sequence {
            is_seeded: request.sampling.seed.is_some(),
            sampler: Sampler::new(request.sampling, &text, request.constraint),
            prompt_tokens: request.prompt.len(),
            first_token,
            scene,
            tokens: request.prompt,
            lease: Lease::default(),
            slot: None,
            marks: Vec::new(),
            draft: Vec::new(),
            is_drafted: false,
            followed: 0,
            is_followed: request.speculate || request.reuse != Reuse::Never,
            scores: request.score_prompt.then(Vec::new),
            computed: 0,
            is_recalled: false,
            repeats: request.speculate.then(Repeats::new),
            max_tokens: request.max_tokens,
            ignore_end: request.ignore_end,
            outlet,
        }
    }

    /// Tokens still to run before the next can be chosen.
    pub fn pending(&self) -> usize {
        self.tokens.len() - self.lease.stored
    }

    /// Whether its next step is one that replies share.
    pub fn is_decoding(&self) -> bool {
        self.pending() == 1
    }

    /// The tokens whose logits are not needed, and which the cache may therefore supply.
    pub fn skippable(&self) -> usize {
        self.scores.as_ref().map_or(self.tokens.len() - 1, Vec::len)
    }

    pub fn is_over(&self) -> bool {
        self.outlet.is_over()
    }

    /// The most guesses that it has a use for. The reply's last token needs no row, so it is never among them.
    pub fn room_for_guesses(&self, context: usize) -> usize {
        let longest = context.min(self.prompt_tokens.saturating_add(self.max_tokens));
        if self.repeats.is_none() || self.is_over() { 0 } else { longest.saturating_sub(self.tokens.len() + 1) }
    }

    pub fn ends_at(&self, token: u32, end_ids: &[u32]) -> bool {
        !self.ignore_end && end_ids.contains(&token)
    }

    /// As the model is to read it.
    pub fn token_at(&self, position: usize) -> u32 {
        if position == 0 { self.first_token } else { self.scene.token_at(position).unwrap_or(self.tokens[position]) }
    }

    /// Takes the token that was chosen to follow `tokens`.
    pub fn advance(&mut self, sampled: Result<Sampled, SampleError>, end_ids: &[u32], context: usize) {
        let sampled = match sampled {
            Ok(sampled) => sampled,
            Err(error) => return self.end(Err(error.into())),
        };
        if self.tokens.len() == self.prompt_tokens {
            self.outlet.send(Event::Started { cached_tokens: self.prompt_tokens.saturating_sub(self.computed) });
            self.scores.take().into_iter().for_each(|scores| self.outlet.send(Event::Scored(scores)));
        }
        if self.max_tokens == 0 {
            return self.end(Ok(Finish::Length));
        }
        let is_end = self.ends_at(sampled.token, end_ids);
        self.tokens.push(sampled.token);
        self.outlet.send(if is_end { Event::EndToken } else { Event::Token(sampled) });
        if is_end {
            self.end(Ok(Finish::Stop));
        } else if self.tokens.len() - self.prompt_tokens >= self.max_tokens || self.tokens.len() >= context {
            self.end(Ok(Finish::Length));
        } else if let Some(repeats) = &mut self.repeats {
            repeats.follow(&self.tokens);
        }
    }

    pub fn end(&self, outcome: Result<Finish, GenerateError>) {
        self.outlet.send(Event::Ended(outcome));
    }
}
