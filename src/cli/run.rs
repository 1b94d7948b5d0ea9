//! `powerinfer run`: one prompt, or a chat in the terminal.

mod conversation;
mod pictures;
mod speaker;
mod terminal;

use std::io::IsTerminal;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;
use artifact::Artifact;
use conversation::Conversation;
use pictures::ImageFiles;
use speaker::Speaker;
use text::{ReplyFormat, ReplyParser, Sampling, Thinking};

use super::{compile, load, positive, sampling, up};
use crate::runner::Runner;
use crate::text_file;

#[derive(clap::Args)]
pub struct Args {
    /// A name that `list` shows, an artifact, or a model to compile as `up` does
    model: String,
    /// The same as --prompt
    #[arg(value_name = "PROMPT", group = "message")]
    text: Option<String>,
    /// The message to answer, which piped input joins. Without it, each line of standard input is a message in one chat
    #[arg(short, long, value_name = "TEXT", allow_hyphen_values = true, group = "message")]
    prompt: Option<String>,
    /// The system message, which tells the model how to behave
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true, conflicts_with = "raw")]
    system: Option<String>,
    /// A PNG, JPEG, WebP or GIF file to show with the first message. Repeat it for several
    #[arg(long, value_name = "FILE", conflicts_with = "raw")]
    image: Vec<PathBuf>,
    /// Continue the text, without the chat template
    #[arg(long, requires = "message")]
    raw: bool,
    /// The most tokens in a reply [default: until the context is full]
    #[arg(short = 'n', long, value_name = "N", value_parser = positive)]
    max_tokens: Option<usize>,
    #[command(flatten)]
    reasoning: sampling::Reasoning,
    #[command(flatten)]
    sampling: sampling::Flags,
    /// Makes sampling repeatable; -1 picks one
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    seed: Option<i128>,
    /// Never check guessed tokens in a step, even where that is faster
    #[arg(long, env = "POWERINFER_NO_SPECULATION", value_parser = clap::builder::BoolishValueParser::new())]
    no_speculation: bool,
    #[command(flatten)]
    load: load::Flags,
    #[command(flatten)]
    compile: compile::Flags,
}

pub fn run(mut args: Args) -> Result<()> {
    args.compile.ram = args.load.ram;
    let files = ImageFiles::read(&args.image)?;
    let is_interactive = std::io::stdin().is_terminal();
    let mut prompt = args.prompt.or(args.text);
    if let Some(prompt) = prompt.as_mut().filter(|_| !is_interactive) {
        let piped = text_file::read_standard_input()?;
        if !piped.trim().is_empty() {
            prompt.push_str(if args.raw || prompt.is_empty() { "" } else { "\n\n" });
            prompt.push_str(&piped);
        }
    }
    let path = up::artifact_or_compiled(&args.model, &args.compile, args.load.ctx, None)?;
    let artifact = Arc::new(Artifact::open(&path)?);
    let pictures = files.pictures(artifact.manifest().summary.images.as_ref())?;
    let runner = Runner::start(artifact, args.load.settings_unless(args.no_speculation))?;
    let seed = args.seed.and_then(|seed| Sampling::seed_of(seed as i64));
    let speaker = Speaker {
        sampling: Sampling { seed, ..runner.sampling().with(&args.sampling.stated()) },
        max_tokens: args.max_tokens.unwrap_or(usize::MAX),
        thinking_budget: args.reasoning.thinking_budget,
        speculate: !args.no_speculation,
        runner,
    };
    let mut conversation = Conversation::new(&speaker, args.system.as_deref(), args.reasoning.is_on(), pictures);
    match prompt {
        Some(text) if args.raw => {
            // Without thinking or tools, this format passes any text through.
            let parser = ReplyParser::new(ReplyFormat::QWEN, Thinking::Off, None);
            speaker.speak(speaker.runner.tokenizer.encode_prompt(&text), Vec::new(), parser).map(drop)
        }
        Some(message) => conversation.answer(message),
        None if is_interactive => {
            speaker.runner.template().map_err(Into::into).and_then(|_| terminal::chat(&mut conversation))
        }
        None => terminal::read_lines(&mut conversation),
    }
}
