//! Turns text into tokens, logits into tokens, and tokens back into text.

mod chat;
pub mod format;
mod reply;
mod sample;
mod saved;
mod schema;
mod stop;
mod tokenizer;
mod vocabulary;

pub use chat::{
    Chat, ChatError, ChatTemplate, ImageFrame, ImagePlace, Message, OWN_VARIABLES, Prompt, Role, ToolCall, image_mark,
    meet_at_image,
};
pub use format::ReplyFormat;
pub use reply::{Callable, Demands, Part, ReplyParser, Thinking};
pub use sample::{
    Breakers, Constraint, Dry, Guess, Guide, Infill, Logprobs, SampleError, Sampled, Sampler, Sampling, Stage,
};
pub use saved::{SavedTextError, read_saved_text, read_text};
pub use schema::{JsonTypes, alternatives};
pub use stop::StopStrings;
pub use tokenizer::{Decoder, Encoding, Frame, Tokenizer};
pub use vocabulary::{Metadata, SamplingDefaults, TokenType, TokenizerKind, Vocabulary, VocabularyError};
