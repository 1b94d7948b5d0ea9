//! Carries what was asked of an artifact over to the one that is compiled from it.

use artifact::{ByteSize, Stated, Summary};
use compiler::{Options, Target};

use super::Flags;

/// Fills in the options that the command leaves out. What the planner chose is not kept, since it may now choose better.
pub fn keep(earlier: &Summary, flags: &Flags, target: &Target, options: &mut Options) {
    let Stated { context, parallel, hot_fraction, no_stream, ram, split, predictor, image_tokens } = &earlier.stated;
    let mut kept = vec![];
    if let (None, &Some(context)) = (options.context, context) {
        options.context = Some(context);
        kept.push(format!("--ctx {context}"));
    }
    if let (None, &Some(parallel)) = (options.parallel, parallel) {
        options.parallel = Some(parallel);
        kept.push(format!("--parallel {parallel}"));
    }
    if let (None, &Some(bytes)) = (options.ram, ram) {
        options.ram = Some(bytes);
        kept.push(format!("--ram {}", ByteSize(bytes)));
    }
    let drops_encoder = flags.mmproj.as_deref().is_some_and(|path| path == "none");
    if let (None, &Some(tokens), false) = (options.image_tokens, image_tokens, drops_encoder) {
        options.image_tokens = Some(tokens);
        kept.push(format!("--image-tokens {tokens}"));
    }
    // These say how to use certain cards, and would hold others back.
    if earlier.gpus.iter().map(|gpu| &gpu.name).eq(target.cards.iter().map(|card| &card.name)) {
        if let (None, &Some(fraction)) = (flags.hot_fraction, hot_fraction) {
            options.hot_fraction = Some(fraction);
            kept.push(format!("--hot-fraction {fraction}"));
        }
        if flags.no_stream.is_none() && *no_stream {
            options.stream = false;
            kept.push("--no-stream".into());
        }
        if let (None, Some(split)) = (&flags.split, split) {
            options.split = split.parse().ok();
            kept.push(format!("--split {}", split.escape_debug()));
        }
        if let (None, Some(predictor)) = (flags.predictor, predictor) {
            options.predictor = predictor.parse().unwrap_or_default();
            kept.push(format!("--predictor {}", predictor.escape_debug()));
        }
    } else if target.cards.is_empty() && flags.is_auto() {
        let old = &earlier.target;
        tracing::warn!(
            "the artifact was for {old:?}, and this machine has no GPU to use; give --target to keep the cards"
        );
    }
    if !kept.is_empty() {
        tracing::info!("keeping the artifact's {}", kept.join(" "));
    }
}
