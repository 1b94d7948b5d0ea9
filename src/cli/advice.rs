//! Says in plain words what limits a plan's speed, and what would help.

use artifact::Summary;

pub struct Advice {
    pub limit: String,
    pub remedies: Vec<String>,
}

const SMALLER_QUANT: &str = "a smaller quant of the model, so that there is less to read";
const FASTER_RAM: &str = "faster RAM, or a second stick for the other channel";

/// An 8-bit cache costs a little quality, so it is suggested with its figure only where it gains this much.
const WORTHWHILE_GAIN: f64 = 1.15;
/// So short a context takes too little room to be worth giving up.
const SHORT_CONTEXT: usize = 2048;

pub fn of(summary: &Summary) -> Advice {
    let mut advice = for_bottleneck(summary);
    if summary.disk_bytes_per_token > 0 {
        let more = if summary.stated.ram.is_some() { "a larger --ram" } else { "more RAM" };
        advice.remedies.insert(0, format!("{more}, so that less is read from the disk"));
    }
    advice.remedies.splice(..0, eight_bit_cache(summary));
    advice
}

fn eight_bit_cache(summary: &Summary) -> Option<String> {
    let full = summary.predicted_by_prompt.last()?;
    let gain = |verb: &str, with: Option<f64>, without: f64, digits: usize| {
        let with = with.filter(|&with| with >= WORTHWHILE_GAIN * without)?;
        Some(format!("{verb} {with:.digits$} tokens a second, and not {without:.digits$}"))
    };
    let gains = [
        gain("write", summary.predicted_decode_tps_with_q8, full.decode_tps, 1),
        gain("read", summary.predicted_prefill_tps_with_q8, full.prefill_tps, 0),
    ];
    let gains = gains.into_iter().flatten().reduce(|writing, reading| format!("{writing}, and {reading}"))?;
    Some(format!("--kv q8, which loses a little quality; with a prompt of {} tokens it would {gains}", full.tokens))
}

fn for_bottleneck(summary: &Summary) -> Advice {
    let bottleneck = summary.bottleneck.as_str();
    let advice = |limit: String, remedies: &[&str]| Advice {
        limit,
        remedies: remedies.iter().map(|&text| text.into()).collect(),
    };
    if let Some(gpu) = bottleneck.strip_prefix("the memory of ") {
        let limit = format!("how fast {gpu} reads its own memory, which it does for every token");
        return advice(limit, &[SMALLER_QUANT, "a card with faster memory"]);
    } else if bottleneck == "launches and exchanges" {
        let limit = "the time that it takes to start each small step, and not the speed of any memory";
        return advice(limit.into(), &["little, for one reply; several at once will hardly slow each other"]);
    } else if bottleneck == "the disk" {
        let limit = "part of the model does not fit in RAM, and is read from the disk for every token";
        return advice(limit.into(), &["a smaller quant of the model, so that more of it fits", "a faster disk"]);
    } else if summary.gpus.iter().all(|gpu| gpu.planned_bytes == 0) {
        let limit = "how fast the CPU reads RAM, which it does for every token";
        return advice(limit.into(), &["a GPU, which --target names", SMALLER_QUANT, FASTER_RAM]);
    }
    let (cause, hardware) = match bottleneck.strip_prefix("the link of ") {
        Some(gpu) => (format!("crosses {gpu}'s PCIe slot"), "a faster PCIe slot, or a card with more memory"),
        None => ("is read from RAM".into(), "a card with more memory, or faster RAM"),
    };
    let limit = format!("part of the model is not on the GPU, and {cause} for every token");
    let mut remedies = Vec::new();
    if summary.stated.hot_fraction.is_some() {
        remedies.push("leaving out --hot-fraction, which keeps weights off the GPU");
    }
    remedies.push("a smaller quant of the model, so that more of it fits the GPU");
    if summary.stated.hot_fraction.is_none() && summary.context > SHORT_CONTEXT {
        remedies.push("a shorter --ctx, which leaves the GPU more room for the model");
    }
    if !summary.profiled && summary.layers.iter().any(|layer| layer.unit == "experts") {
        remedies.push("a profile from `powerinfer profile`, so that the busiest experts start on the GPU");
    }
    remedies.push(hardware);
    advice(limit, &remedies)
}
