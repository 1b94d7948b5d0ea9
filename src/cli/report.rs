//! Prints a plan for people.

use std::ops::Range;

use artifact::{ByteSize, DrafterSummary, EncoderSummary, LayerSummary, Summary};
use engine::Task;

use super::advice;

/// A file's own words may hold anything, and must not steer the terminal.
pub fn plain(text: &str) -> String {
    text.chars().map(|c| if c.is_control() { '\u{fffd}' } else { c }).collect()
}

/// Each column is as wide as its longest text.
pub fn table<const COLUMNS: usize>(heads: [&str; COLUMNS], rows: &[[String; COLUMNS]]) -> String {
    let heads = [heads.map(String::from)];
    let all = || heads.iter().chain(rows);
    let width = |column: usize| all().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let widths: [usize; COLUMNS] = std::array::from_fn(width);
    let line = |row: &[String; COLUMNS]| {
        let cells = row.iter().zip(widths).map(|(text, width)| format!("{text:<width$}  "));
        plain(cells.collect::<String>().trim_end())
    };
    all().map(line).collect::<Vec<_>>().join("\n")
}

fn hot_count(layer: &LayerSummary) -> usize {
    layer.hot.iter().map(Range::len).sum()
}

pub fn plan(summary: &Summary) -> String {
    let lines = plan_lines(summary).into_iter().map(|(label, text)| plain(&format!("{label:<10} {text}")));
    lines.collect::<Vec<_>>().join("\n")
}

/// Each with its label, which is empty where it goes on from the line before.
pub fn plan_lines(summary: &Summary) -> Vec<(String, String)> {
    let Summary { model, architecture, target, context, kv, layers, .. } = summary;
    let mut lines = Vec::new();
    let mut add = |label: &str, text: String| lines.push((label.to_owned(), text));
    let size = match summary.parameters as f64 {
        count @ ..1e9 => format!("{:.1} M", count / 1e6),
        count => format!("{:.2} B", count / 1e9),
    };
    let quant = if summary.quant.is_empty() { String::new() } else { format!(", {}", summary.quant) };
    add("model", format!("{model} ({architecture}, {size} parameters{quant})"));
    add("target", target.clone());
    if !summary.task.is_generating() {
        encoder_lines(summary).into_iter().for_each(|(label, text)| add(label, text));
        return lines;
    }
    let yarn = if summary.yarn { " through YaRN" } else { "" };
    add("context", format!("{context} tokens{yarn}, {kv} cache, for a prompt and its reply together"));
    if summary.context_is_cut {
        add("", "a longer one would take memory that the weights need, and so slow them; --ctx sets it".into());
    }
    if summary.state_slots > 0 {
        add("replies", format!("{} at a time; --parallel changes that", summary.state_slots));
    }
    let layers_on =
        |device: &str| layers.iter().filter(|layer| layer.device.split('+').any(|name| name == device)).count();
    for (index, gpu) in summary.gpus.iter().enumerate() {
        let device = format!("gpu{index}");
        let [planned, budget] = [gpu.planned_bytes, gpu.budget_bytes].map(ByteSize);
        let used = format!("{} ({}): {planned} of {budget}, {} layers", gpu.name, gpu.architecture, layers_on(&device));
        add(
            &device,
            if planned.0 > 0 { used } else { format!("{}: unused, since the plan is faster without it", gpu.name) },
        );
    }
    let pinned = Some(summary.pinned_bytes).filter(|_| summary.pin_limit.is_some());
    let pinned = pinned.map(|bytes| format!(", of which {} is pinned", ByteSize(bytes))).unwrap_or_default();
    let on_cpu = Some(layers_on("cpu")).filter(|&count| count > 0);
    let on_cpu = on_cpu.map(|count| format!(", and the CPU runs {count} of the layers")).unwrap_or_default();
    add("RAM", format!("{}{pinned}{on_cpu}", ByteSize(summary.host_bytes)));
    match [summary.disk_bytes, summary.disk_bytes_per_token].map(ByteSize) {
        [ByteSize(0), _] => {}
        [all, ByteSize(0)] => {
            add("disk", format!("{all} of tables, of which only the rows that are looked up are read"))
        }
        [all, each] => {
            add("disk", format!("{all} does not fit in RAM, and a token is predicted to read {each} of that"))
        }
    }
    if summary.split != "none" {
        add("split", format!("the cards divide the model by {}", summary.split));
    }
    if let Some(first) = layers.first().filter(|_| !summary.gpus.is_empty() || summary.max_kl.is_some()) {
        add(&first.unit, shares(summary, &first.unit));
    }
    if let Some(max_kl) = summary.max_kl {
        let measured = summary.measured_kl.zip(summary.measured_read_fraction);
        add(
            "budget",
            measured.map_or(format!("KL {max_kl}, not yet fitted"), |(kl, share)| {
                format!("KL {max_kl}; measured {kl:.4}, with {:.0}% of the CPU's cold bytes read", 100.0 * share)
            }),
        );
    }
    if let Some(guesser) = summary.predictor {
        add("predictor", format!("the {} guesses experts a layer ahead", guesser.name()));
    }
    let [writing, reading] = [summary.predicted_decode_tps, summary.predicted_prefill_tps];
    add(
        "predicted",
        format!("{writing:.1} tokens a second when it writes a reply, and {reading:.0} when it reads a short prompt"),
    );
    if let [_, .., full] = summary.predicted_by_prompt[..] {
        let [writing, reading] = [full.decode_tps, full.prefill_tps];
        add(
            "",
            format!(
                "with a prompt that fills the context, it writes {writing:.1} and reads {reading:.0} tokens a second"
            ),
        );
    }
    if summary.prefill_chunk > summary.long_chunks_above {
        add(
            "",
            format!(
                "long prompts go in chunks of {} tokens, which fetch what the GPU lacks less often",
                summary.prefill_chunk
            ),
        );
    }
    let longer = summary.longer_contexts.iter().map(|(context, speed)| format!("{speed:.1} with --ctx {context}"));
    if !summary.longer_contexts.is_empty() {
        add("", format!("after a short prompt, it would write about {}", longer.collect::<Vec<_>>().join(", ")));
    }
    match &summary.drafter {
        Some(DrafterSummary { name, tokens: 0, .. }) => {
            add(
                "drafter",
                format!("{name} is not used, since it is not predicted to pay here; --draft always uses it"),
            );
        }
        Some(DrafterSummary { name, assumed_acceptance, predicted_gain, .. }) => {
            let share = 100.0 * assumed_acceptance;
            let advice =
                if *predicted_gain < 1.0 { ", so it will seldom guess; --draft none frees its memory" } else { "" };
            add(
                "drafter",
                format!(
                    "{name}; if {share:.0}% of its guesses are right, writing is {predicted_gain:.2} times as fast{advice}"
                ),
            );
        }
        None => {}
    }
    if let Some((optics, encoder)) = summary.images.as_ref().zip(summary.encoder.as_ref()) {
        let EncoderSummary { name, device, mapped_bytes, borrowed_bytes } = encoder;
        let loan = Some(ByteSize(*borrowed_bytes)).filter(|size| size.0 > 0);
        let loan = loan.map(|size| format!(", where it borrows up to {size}")).unwrap_or_default();
        add("images", format!("{name} ({}, left in the file) runs on {device}{loan}", ByteSize(*mapped_bytes)));
        add("", format!("an image takes up to {} tokens, and a larger one is scaled down", optics.tokens));
    }
    let advice = advice::of(summary);
    add("limited by", advice.limit);
    for (index, remedy) in advice.remedies.into_iter().enumerate() {
        add(if index == 0 { "would help" } else { "" }, remedy);
    }
    lines
}

/// For a model that embeds or ranks.
fn encoder_lines(summary: &Summary) -> Vec<(&'static str, String)> {
    let task = match summary.task {
        Task::Embed(_) => format!("embeds a text as {} numbers", summary.dimensions.unwrap_or(0)),
        _ => "ranks documents for a query".into(),
    };
    let mut lines = vec![("task", task), ("context", format!("{} tokens for each text", summary.context))];
    for gpu in summary.gpus.iter().filter(|gpu| gpu.planned_bytes > 0) {
        let [planned, budget] = [gpu.planned_bytes, gpu.budget_bytes].map(ByteSize);
        lines.push(("GPU", format!("{} ({}): {planned} of {budget}", gpu.name, gpu.architecture)));
    }
    lines.push(("RAM", ByteSize(summary.host_bytes).to_string()));
    lines
}

/// Where the neurons or the experts are.
fn shares(summary: &Summary, unit: &str) -> String {
    let sum = |count: fn(&LayerSummary) -> usize| summary.layers.iter().map(count).sum::<usize>() as f64;
    let total = sum(|layer| layer.total);
    let hot = (100.0 * sum(hot_count) / total).round();
    let not_on_cpu = (100.0 * sum(|layer| hot_count(layer) + layer.streamed) / total).round();
    let place = if summary.gpus.is_empty() { "never skipped" } else { "kept on the GPU" };
    let chosen = if summary.profiled { "chosen by the profile" } else { "no profile" };
    let rest = match unit {
        _ if hot == 100.0 => String::new(),
        "experts" if summary.disk_bytes_per_token > 0 => ", the rest in RAM or on disk".to_owned(),
        "experts" => ", the rest in RAM until they are needed".to_owned(),
        _ if hot == not_on_cpu => ", the rest computed by the CPU".to_owned(),
        _ => {
            format!(", {}% copied there for each token, {}% computed by the CPU", not_on_cpu - hot, 100.0 - not_on_cpu)
        }
    };
    format!("{hot}% {place} (\"hot\"; {chosen}){rest}")
}

/// Each layer's hot set.
pub fn layers(summary: &Summary) -> String {
    let row = |layer: &LayerSummary| {
        let runs: Vec<String> =
            layer.hot.iter().map(|run| format!("{}-{}", run.start, run.end.saturating_sub(1))).collect();
        let (hot, cpu) = (hot_count(layer), layer.total.saturating_sub(hot_count(layer) + layer.streamed));
        let LayerSummary { layer, device, streamed, .. } = layer;
        plain(format!("{layer:>5}  {device:<9} {hot:>6} {streamed:>9} {cpu:>6}  {}", runs.join(" ")).trim_end())
    };
    let rows: Vec<String> = summary.layers.iter().map(row).collect();
    format!("layer  device       hot  streamed   host  hot set\n{}", rows.join("\n"))
}
