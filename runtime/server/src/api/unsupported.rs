//! Refuses other servers' options that would change the answer, unless they are switched off.

use std::ops::RangeInclusive;

use crate::error::Result;
use crate::fields::Field;

const ALL: f64 = f64::INFINITY;

/// Each with the values at which it does nothing. Front ends send them all, whether they are in use or not.
const NUMBERS: &[(&str, RangeInclusive<f64>)] = &[
    ("adaptive_target", -ALL..=0.0),
    ("dynatemp_range", -ALL..=0.0),
    ("encoder_repetition_penalty", 1.0..=1.0),
    ("epsilon_cutoff", 0.0..=0.0),
    ("eta_cutoff", 0.0..=0.0),
    ("guidance_scale", 1.0..=1.0),
    ("length_penalty", 1.0..=1.0),
    ("min_keep", 0.0..=1.0),
    ("min_length", 0.0..=0.0),
    ("mirostat", 0.0..=0.0),
    ("mirostat_mode", 0.0..=0.0),
    ("n_indent", 0.0..=0.0),
    ("no_repeat_ngram_size", 0.0..=0.0),
    ("num_beams", 1.0..=1.0),
    ("penalty_alpha", 0.0..=0.0),
    ("skew", 0.0..=0.0),
    ("smoothing_factor", 0.0..=0.0),
    ("t_max_predict_ms", -ALL..=0.0),
    ("tfs", 1.0..=ALL),
    ("tfs_z", 1.0..=ALL),
    ("top_a", 0.0..=0.0),
];

/// Options, and what to do in their place.
const OTHERS: &[(&[&str], &str)] = &[
    (
        &["ebnf", "format", "regex", "regex_pattern", "structural_tag", "structured_outputs"],
        "use `grammar`, or ask for a JSON Schema in the API's own way",
    ),
    (
        &["guided_choice", "guided_grammar", "guided_json", "guided_regex"],
        "use `grammar`, or ask for a JSON Schema in the API's own way",
    ),
    (
        &["allowed_token_ids", "bad_words", "ban_eos_token", "banned_strings", "banned_tokens", "custom_token_bans"],
        "use `logit_bias`",
    ),
    (&["chat_template"], "start the server with --chat-template"),
    (&["documents", "prompt_embeds"], "put the text in a message"),
    (&["image_data", "images", "multimodal_data"], "put the images in a chat's message"),
    (&["lora", "lora_path", "lora_request"], "merge the adapter into its model"),
    (&["options"], "give the options beside `model`"),
    (&["prompt_logprobs"], "use `echo` and `logprobs` in /v1/completions"),
    (&["stop_regex"], "use `stop`"),
    (&["truncate_prompt_tokens"], "shorten the prompt"),
    (&["custom_logit_processor", "dynamic_temperature", "logits_processors", "use_beam_search"], "leave it out"),
    (&["include_stop_str_in_output", "no_stop_trim", "post_sampling_probs"], "leave it out"),
];

pub fn refuse(body: &Field) -> Result<()> {
    for (key, off) in NUMBERS {
        if !body.value[key].as_f64().is_some_and(|number| off.contains(&number)) {
            let number = if off.start().is_finite() { off.start() } else { off.end() };
            body.get(key).refuse(&format!("leave it out, or set it to {number}"))?;
        }
    }
    for (keys, remedy) in OTHERS {
        keys.iter().try_for_each(|key| body.get(key).refuse(remedy))?;
    }
    for key in ["add_bos_token", "skip_special_tokens"] {
        if body.value[key] == false {
            return Err(body.get(key).error("cannot be false; leave it out").with_code("unsupported_parameter"));
        }
    }
    if body.value["reasoning_format"] == "none" {
        body.get("reasoning_format").refuse("reasoning always comes apart from the answer")?;
    }
    Ok(())
}

/// For options that only another of our routes has.
pub fn refuse_here(body: &Field, keys: &[&str]) -> Result<()> {
    keys.iter()
        .filter(|&&key| body.value[key] != 1)
        .try_for_each(|key| body.get(key).refuse("it belongs to another route"))
}
