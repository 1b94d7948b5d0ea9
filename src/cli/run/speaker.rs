//! Generates a reply, and shows it as it comes: the answer on standard output, and the reasoning on standard error.

use std::io::{IsTerminal, Write};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use anyhow::Result;
use engine::generate::{Event, Finish, GenerateError, Placed, Request};
use text::{Decoder, Part, ReplyParser, Sampling};

use crate::runner::Runner;

/// How often a reply that has no token yet looks whether it is to stop.
const LOOK_INTERVAL: Duration = Duration::from_millis(50);
const FAINT: &str = "\x1b[2m";
const NORMAL: &str = "\x1b[0m";

/// Set to stop the reply under way.
pub static INTERRUPTED: AtomicBool = AtomicBool::new(false);

pub struct Speaker {
    pub runner: Runner,
    pub sampling: Sampling,
    pub max_tokens: usize,
    pub thinking_budget: Option<usize>,
    pub speculate: bool,
}

impl Speaker {
    /// Returns all that the model wrote, up to where it was stopped.
    pub fn speak(&self, prompt: Vec<u32>, images: Vec<Placed>, mut parser: ReplyParser) -> Result<String> {
        let Runner { generator, tokenizer, .. } = &self.runner;
        let room = generator.status().context.saturating_sub(prompt.len());
        let request = Request {
            images,
            speculate: self.speculate,
            constraint: self.thinking_budget.and_then(|tokens| server::thinking_budget(tokens, &parser, tokenizer)),
            ..Request::new(prompt, self.sampling.clone(), self.max_tokens)
        };
        let (sender, events) = mpsc::channel();
        INTERRUPTED.store(false, Ordering::Relaxed);
        let _tickets = generator.submit(vec![request], move |_, event| drop(sender.send(event)))?;
        let mut screen = Screen::default();
        let mut decoder = Decoder::default();
        let mut written = String::new();
        let finish = loop {
            match events.recv_timeout(LOOK_INTERVAL) {
                _ if INTERRUPTED.load(Ordering::Relaxed) => break None,
                Ok(Event::Token(sampled)) => {
                    let text = decoder.push(tokenizer.piece(sampled.token));
                    screen.show(parser.push(&text))?;
                    written.push_str(&text);
                }
                Ok(Event::Ended(outcome)) => break Some(outcome?),
                Ok(_) | Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return Err(GenerateError::Closed.into()),
            }
        };
        let rest = decoder.finish();
        screen.show(parser.push(&rest))?;
        screen.show(parser.finish(finish != Some(Finish::Stop)))?;
        screen.end()?;
        if finish == Some(Finish::Length) && room < self.max_tokens {
            tracing::warn!("the context is full, so the reply ends here; raise --ctx");
        }
        Ok(written + &rest)
    }
}

#[derive(Default)]
struct Screen {
    is_in_reasoning: bool,
}

impl Screen {
    fn show(&mut self, parts: Vec<Part>) -> Result<()> {
        for part in parts {
            match part {
                Part::Reasoning(text) => {
                    if !std::mem::replace(&mut self.is_in_reasoning, true) {
                        aside("Thinking...\n");
                    }
                    aside(&text);
                }
                Part::Content(text) | Part::Call(text) | Part::Arguments(text) => {
                    self.leave_reasoning();
                    put(std::io::stdout().lock(), &text, ["", ""])?;
                }
            }
        }
        Ok(())
    }

    fn leave_reasoning(&mut self) {
        if std::mem::take(&mut self.is_in_reasoning) {
            aside("\n...done thinking.\n\n");
        }
    }

    fn end(mut self) -> Result<()> {
        self.leave_reasoning();
        Ok(put(std::io::stdout().lock(), "\n", ["", ""])?)
    }
}

/// Nobody need be reading it.
fn aside(text: &str) {
    let is_plain = std::env::var_os("NO_COLOR").is_some_and(|value| !value.is_empty());
    drop(put(std::io::stderr().lock(), text, if is_plain { ["", ""] } else { [FAINT, NORMAL] }));
}

/// Only a terminal gets the style's codes, and a reply's own control characters never reach one.
fn put(mut out: impl Write + IsTerminal, text: &str, [before, after]: [&str; 2]) -> std::io::Result<()> {
    if out.is_terminal() {
        let text = text.replace(|letter: char| letter.is_control() && letter != '\n' && letter != '\t', "");
        write!(out, "{before}{text}{after}")?;
    } else {
        out.write_all(text.as_bytes())?;
    }
    out.flush()
}
