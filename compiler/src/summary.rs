//! Describes a plan for the manifest.

use artifact::{
    DrafterSummary, EncoderSummary, Encoding, GpuSummary, Home, LayerSummary, Program, Speeds, Stated, Summary,
};
use kernels_ir::task::Task;

use crate::driver::LONGEST_DEFAULT_CONTEXT;
use crate::pack::{count, joined};
use crate::plan::{ACCEPTANCE, Keeping, Kind, Placement, Plan, Site, sketch};
use crate::stages::Staged;
use crate::{CacheType, Options, PREFILL_ROWS, Predictor, Source, Split, Target};

/// The program is as it will be loaded.
pub(crate) fn summarise(
    source: &Source,
    staged: &Staged<'_>,
    target: &Target,
    options: &Options,
    plan: &Plan,
    program: &Program,
) -> Summary {
    let (graph, duty) = (&source.model.graph, program.encoding.as_ref().map(|encoding| &encoding.duty));
    let gpus = target.cards.iter().enumerate().map(|(index, card)| GpuSummary {
        name: card.name.clone(),
        architecture: card.emitted_architecture(),
        budget_bytes: card.budget_bytes,
        planned_bytes: plan
            .chosen
            .iter()
            .position(|&i| i == index)
            .map_or(0, |gpu| program.gpu_bytes(gpu, plan.capacity)),
    });
    let common = Summary {
        model: source.model.name.clone(),
        architecture: graph.architecture.clone(),
        parameters: graph.own_tensors().iter().map(|tensor| (tensor.rows * tensor.cols) as u64).sum(),
        task: graph.task.clone(),
        dimensions: duty.filter(|duty| matches!(duty.task, Task::Embed(_))).map(|duty| duty.width),
        images: duty.and_then(|duty| duty.task.optics().cloned()),
        encoder: program.encoding.as_ref().map(|encoding| encoder(source, plan, program, encoding)),
        quant: source.quant.clone(),
        target: target.name.clone(),
        kv: plan.keeping.kv.to_string(),
        gpus: gpus.collect(),
        stated: stated(options),
        ..Summary::default()
    };
    if graph.task.is_generating() {
        return of_generating(common, source, (staged, target, options), plan, program);
    }
    let host_bytes = program.host_bytes(plan.capacity) + program.mapped_bytes();
    Summary { context: program.max_context, host_bytes, split: "none".into(), ..common }
}

fn encoder(source: &Source, plan: &Plan, program: &Program, Encoding { steps, loan, .. }: &Encoding) -> EncoderSummary {
    let gpu = steps.iter().find_map(|step| step.queue.gpu());
    EncoderSummary {
        name: source.model.eyes.as_deref().unwrap_or(&source.model).name.clone(),
        device: gpu.map_or("cpu".into(), |gpu| format!("gpu{}", plan.chosen[gpu])),
        mapped_bytes: program.mapped_bytes(),
        borrowed_bytes: loan.map_or(0, |loan| loan.len_bytes),
    }
}

fn of_generating(
    common: Summary,
    source: &Source,
    (staged, target, options): (&Staged<'_>, &Target, &Options),
    plan: &Plan,
    program: &Program,
) -> Summary {
    let graph = &source.model.graph;
    let (mut layers, mut hot_bytes, mut all_bytes) = (vec![], 0.0, 0.0);
    for placement @ Placement { units, .. } in &plan.stages {
        if units.may_be_cold() {
            let layer = layer(placement, plan);
            hot_bytes += units.weights(count(&layer.hot));
            all_bytes += units.weights(units.total);
            layers.push(layer);
        }
    }
    let split = match plan.split {
        _ if plan.cards.len() < 2 => "none",
        Split::Layers => "layers",
        Split::Neurons => "neurons",
    };
    let (context, predicted_decode_tps) = (plan.capacity.tokens().min(graph.max_context), 1.0 / plan.decode_seconds());
    let longer = [2, 4]
        .into_iter()
        .map(|times| times * context)
        .filter(|&longer| longer <= graph.max_context && !plan.cards.is_empty());
    // Sketches are compared with one another, so that what they leave out cancels.
    let with = |keeping| sketch((staged, target, options), plan, keeping);
    let same = with(plan.keeping);
    let longer = longer.filter_map(|context| {
        let other = with(Keeping { context, ..plan.keeping }).filter(|other| !other.spills())?;
        Some((context, predicted_decode_tps * (same.as_ref()?.decode_seconds() / other.decode_seconds()).min(1.0)))
    });
    let q8 =
        (plan.keeping.kv == CacheType::F16).then_some(Keeping { kv: CacheType::Q8, ..plan.keeping }).and_then(with);
    let with_q8 = |speed: fn(&Plan, usize) -> f64| {
        Some(speed(plan, context) * speed(q8.as_ref()?, context) / speed(same.as_ref()?, context))
    };
    let fit = plan.sparsity.as_ref().and_then(|sparsity| sparsity.fit.as_ref());
    let [host_bytes, disk_bytes] = in_ram_and_on_disk(plan, program);
    Summary {
        context,
        context_is_cut: options.context.is_none() && context < graph.max_context.min(LONGEST_DEFAULT_CONTEXT),
        yarn: graph.is_stretched(),
        state_slots: plan.capacity.slots,
        host_bytes,
        pinned_bytes: pinned_bytes(plan, program),
        disk_bytes,
        disk_bytes_per_token: plan.disk_bytes_per_token() as u64,
        pin_limit: plan.host.pin_limit(),
        split: split.into(),
        hot_fraction: hot_bytes / f64::max(all_bytes, 1.0),
        profiled: source.profile.is_some(),
        predictor: plan.lookahead.map(|lookahead| lookahead.guesser),
        drafter: graph.entries.draft.as_ref().map(|draft| drafter(&draft.name, plan)),
        predicted_decode_tps,
        predicted_prefill_tps: plan.prefill_tps(PREFILL_ROWS.min(context)),
        predicted_by_prompt: by_prompt(plan, context),
        predicted_decode_tps_with_q8: with_q8(|plan, tokens| 1.0 / plan.decode_seconds_at(tokens)),
        predicted_prefill_tps_with_q8: with_q8(Plan::prefill_tps),
        prefill_chunk: plan.chunk,
        long_chunks_above: plan.long_chunks_above(),
        bottleneck: plan.bottleneck(),
        longer_contexts: longer.collect(),
        decode_bytes_per_token: plan.decode_bytes(),
        cpu_bytes_per_token: plan.fixed_traffic(|site| matches!(site, Site::Cpu | Site::Kept)),
        link_bytes_per_token: plan.fixed_traffic(|site| matches!(site, Site::Streamed(_))),
        max_kl: options.max_kl,
        measured_kl: fit.map(|fit| fit.kl),
        measured_read_fraction: fit.map(|fit| fit.read_fraction),
        layers,
        ..common
    }
}

pub(crate) fn in_ram_and_on_disk(plan: &Plan, program: &Program) -> [u64; 2] {
    let in_ram = program.host_bytes(plan.capacity).saturating_sub(plan.absent_bytes() as u64);
    [in_ram, plan.disk_bytes() as u64 + program.table_bytes()]
}

fn pinned_bytes(plan: &Plan, program: &Program) -> u64 {
    let bytes = |weights: bool| -> u64 {
        let ids = program.buffers_at(Home::Pinned).filter(|&id| program.is_host_weights(id) == weights);
        ids.map(|id| program.buffer_bytes(id, plan.capacity) as u64).sum()
    };
    let held = if plan.absent_bytes() > 0.0 { plan.fetched_from_ram() } else { bytes(true) as f64 };
    (bytes(false) + (held * (1.0 - plan.tiers.unpinned)) as u64)
        .min(plan.host.pinned_bytes.unwrap_or(u64::MAX).max(bytes(false)))
}

fn drafter(name: &str, plan: &Plan) -> DrafterSummary {
    let (tokens, seconds) = plan.best_round().unwrap_or((0, plan.decode_seconds()));
    DrafterSummary {
        name: name.into(),
        tokens,
        vocabulary: plan.draft.as_ref().map_or(0, |draft| draft.vocabulary()),
        assumed_acceptance: ACCEPTANCE,
        predicted_gain: plan.decode_seconds() / seconds,
    }
}

/// After a short chunk, after twice as much and so on, and with the context full.
fn by_prompt(plan: &Plan, context: usize) -> Vec<Speeds> {
    let doubling = std::iter::successors(Some(PREFILL_ROWS), |tokens| Some(2 * tokens));
    let speeds = |tokens: usize| Speeds {
        tokens,
        prefill_tps: plan.prefill_tps(tokens),
        decode_tps: 1.0 / plan.decode_seconds_at(tokens),
    };
    doubling.take_while(|&tokens| tokens < context).chain([context]).map(speeds).collect()
}

fn stated(options: &Options) -> Stated {
    let split = options.split.map(|split| match split {
        Split::Layers => "layers",
        Split::Neurons => "neurons",
    });
    let predictor = match options.predictor {
        Predictor::Auto => None,
        Predictor::On => Some("on"),
        Predictor::Router => Some("router"),
        Predictor::Off => Some("off"),
    };
    Stated {
        context: options.context,
        parallel: options.parallel,
        hot_fraction: options.hot_fraction,
        no_stream: !options.stream,
        ram: options.ram,
        split: split.map(String::from),
        predictor: predictor.map(String::from),
        image_tokens: options.image_tokens,
    }
}

fn layer(placement @ Placement { units, .. }: &Placement, plan: &Plan) -> LayerSummary {
    let runs = |at: fn(Site) -> bool| {
        joined(placement.parts.iter().filter(|part| at(part.site)).flat_map(|part| part.units.clone()))
    };
    let mixer = plan.stages.iter().find(|stage| stage.units.layer == units.layer).unwrap_or(placement);
    let gpus: Vec<String> = mixer.gpus.iter().map(|&gpu| format!("gpu{}", plan.chosen[gpu])).collect();
    LayerSummary {
        layer: units.layer,
        device: if gpus.is_empty() { "cpu".into() } else { gpus.join("+") },
        unit: if units.kind == Kind::Neurons { "neurons" } else { "experts" }.into(),
        total: units.total,
        hot: runs(|site| matches!(site, Site::Gpu(_) | Site::Kept)),
        streamed: count(&runs(|site| matches!(site, Site::Streamed(_)))),
    }
}
