//! Chooses a context and an arrangement, and plans and lowers in turn until the program fits the cards.

use std::cell::OnceCell;
use std::cmp::Reverse;

use artifact::{ByteSize, Program};
use models::graph::{Graph, Store};

use crate::lower::{Lowered, lower};
use crate::plan::{Candidate, Keeping, Placer, Plan, ranked};
use crate::stages::Staged;
use crate::{Card, CompileError, Options, PREFILL_ROWS, Profile, Target};

/// The default context is the last of these that keeps [`SPEED_KEPT`] of the first one's speed.
const CONTEXTS: [usize; 4] = [4_096, 8_192, 16_384, LONGEST_DEFAULT_CONTEXT];
pub(crate) const LONGEST_DEFAULT_CONTEXT: usize = 32_768;
/// So is the default number of sequences, where each has windows of its own. Otherwise it is the last.
const PARALLEL: [usize; 3] = [1, 2, 4];
const SPEED_KEPT: f64 = 0.9;
/// What decoding must keep of its speed, where long chunks of prefill take memory that they cannot borrow.
const SPEED_KEPT_BY_CHUNKS: f64 = 0.975;
/// The same where each chunk waits for the disk, so that one twice as long nearly doubles the speed.
const SPEED_KEPT_BY_CHUNKS_FROM_DISK: f64 = 0.95;
/// The least that a Vulkan device may allow along each side of a grid.
const VULKAN_WORKGROUPS: u32 = 65_535;

pub(crate) fn choose(
    staged: &Staged<'_>,
    profile: Option<&Profile>,
    target: &Target,
    options: &Options,
) -> Result<(Plan, Lowered), CompileError> {
    let contexts = contexts(staged.graph, options)?;
    let has_windows = staged.graph.stores.iter().any(|store| store.window().is_some());
    let usual = if has_windows { &PARALLEL[..] } else { &PARALLEL[PARALLEL.len() - 1..] };
    let parallels = options.parallel.map_or(usual.to_vec(), |stated| vec![stated]);
    let rank = |keeping| (keeping, ranked(staged, profile, target, options, keeping));

    // From the least room to the most that is tolerable: first for tokens, and then for sequences.
    let mut steps = vec![rank(Keeping { kv: options.kv, context: contexts[0], parallel: parallels[0] })];
    let slowest = steps[0].1[0].decode_seconds / SPEED_KEPT;
    let mut grow = |sizes: &[usize], with: fn(Keeping, usize) -> Keeping| {
        let last = steps[steps.len() - 1].0;
        let larger = sizes[1..].iter().map(|&size| rank(with(last, size)));
        steps.extend(larger.take_while(|(_, ranked)| ranked[0].decode_seconds < slowest && !ranked[0].is_cramped()));
    };
    grow(&contexts, |keeping, context| Keeping { context, ..keeping });
    grow(&parallels, |keeping, parallel| Keeping { parallel, ..keeping });
    // Recurrent state is small, so sequences are given up only where the usual number is rejected below.
    if options.parallel.is_none() && !has_windows && staged.graph.stores.contains(&Store::Slot) {
        let each = |(keeping, _): &(Keeping, _)| PARALLEL.map(|parallel| rank(Keeping { parallel, ..*keeping }));
        steps = steps.iter().flat_map(each).collect();
    }
    let fit_any = |ranked: &[Candidate<'_>]| ranked.iter().find_map(|own| fit_with_chunks(staged, &own.placer));
    let (least, fit_least) = (OnceCell::new(), || fit_any(&steps[0].1));
    let is_bearable = |(plan, _): &(Plan, Lowered)| {
        !plan.spills() || least.get_or_init(fit_least).as_ref().is_none_or(|(least, _)| reads_like(plan, least))
    };
    let roomier = steps[1..].iter().rev().filter_map(|(_, ranked)| fit_any(ranked)).find(is_bearable);
    let (plan, lowered) = roomier.or_else(|| least.into_inner().unwrap_or_else(fit_least)).ok_or_else(|| {
        // One roomy card needs least, and is the quickest to plan for.
        let placers = steps[0].1.iter().map(|candidate| &candidate.placer);
        let simplest = placers
            .min_by_key(|placer| (placer.cards.len(), Reverse(placer.cards.first().map(|card| card.budget_bytes))));
        does_not_fit(staged, simplest.expect("there is always an arrangement"))
    })?;
    let (plan, needed) = plan.with_tiers_of(&lowered.program);
    if let Some(needed) = needed.map(ByteSize::at_least) {
        let lack = format!("even with its weights on disk, this model needs {needed} of RAM");
        if options.ram.is_some() {
            return Err(CompileError::Option(format!("{lack}; raise --ram, or lower --ctx")));
        }
        tracing::warn!("{lack}, which the target cannot spare; use a smaller quant or --ctx");
    }
    options.predictor.check(profile, &plan)?;
    Ok((plan, lowered))
}

fn contexts(graph: &Graph, options: &Options) -> Result<Vec<usize>, CompileError> {
    let refuse = |message: String| Err(CompileError::Option(message));
    if options.hot_fraction.is_some_and(|fraction| !(0.0..=1.0).contains(&fraction)) {
        return refuse("--hot-fraction must be from 0 to 1".into());
    }
    if options.parallel.is_some_and(|parallel| !(1..=256).contains(&parallel)) {
        return refuse("--parallel must be from 1 to 256".into());
    }
    let most = graph.max_context;
    match options.context {
        Some(context) if (1..=most).contains(&context) => Ok(vec![context]),
        Some(context) => {
            let more = graph.stretched_context().map_or(String::new(), |longest| match context <= longest {
                true => format!(", or add --yarn, which stretches it up to {longest} at some cost in quality"),
                false => format!("; even --yarn stretches it only to {longest}"),
            });
            refuse(format!("this model's context is 1 to {most} tokens, not {context}; change --ctx{more}"))
        }
        None => {
            let mut contexts: Vec<usize> = CONTEXTS.iter().map(|&context| context.min(most)).collect();
            contexts.dedup();
            Ok(contexts)
        }
    }
}

/// Whether a plan keeps enough of the speed of prefill of one that takes less memory.
fn reads_like(plan: &Plan, smaller: &Plan) -> bool {
    let tokens = smaller.capacity.tokens();
    plan.prefill_tps(tokens) >= SPEED_KEPT * smaller.prefill_tps(tokens)
}

fn wants_drafter(staged: &Staged<'_>) -> bool {
    staged.graph.entries.draft.as_ref().is_some_and(|draft| draft.is_wanted)
}

/// Fits a plan, with the drafter if that is asked for or worth its memory.
fn fit_with_drafter(staged: &Staged<'_>, placer: &Placer<'_>) -> Option<(Plan, Lowered)> {
    let usual = fit(staged, placer, wants_drafter(staged))?;
    let pays =
        |(plan, _): &(Plan, Lowered)| plan.best_round().is_some_and(|(_, seconds)| seconds < usual.0.decode_seconds());
    let is_open = staged.draft.is_some() && usual.0.draft.is_none();
    Some(is_open.then(|| fit(staged, placer, true)).flatten().filter(pays).unwrap_or(usual))
}

/// Fits a plan, and then the same with the longest chunks that are worth their memory.
fn fit_with_chunks(staged: &Staged<'_>, placer: &Placer<'_>) -> Option<(Plan, Lowered)> {
    let (plan, lowered) = fit_with_drafter(staged, placer)?;
    let can_run = |(long, lowered): &(Plan, Lowered)| long.allows_long_chunks() && has_portable_grids(&lowered.program);
    let with = |chunk: usize| fit(staged, &Placer { chunk, ..placer.clone() }, plan.draft.is_some()).filter(can_run);
    let kept = if plan.disk_bytes() > 0.0 { SPEED_KEPT_BY_CHUNKS_FROM_DISK } else { SPEED_KEPT_BY_CHUNKS };
    let pays = |(long, _): &(Plan, Lowered)| {
        kept * long.decode_seconds() <= plan.decode_seconds()
            && long.prefill_tps(long.chunk) > Plan::LONG_CHUNKS_TIE * plan.prefill_tps(long.chunk)
    };
    let long = match placer.options.prefill_chunk {
        Some(stated) => with(stated.next_multiple_of(PREFILL_ROWS)),
        None => plan.long_chunks().into_iter().filter_map(with).find(pays),
    };
    Some(long.unwrap_or((plan, lowered)))
}

/// Whether every Vulkan device can start all the workgroups of each kernel.
fn has_portable_grids(program: &Program) -> bool {
    let mut kernels = program.gpus.iter().filter(|code| code.dialect.is_some()).flat_map(|code| &code.kernels);
    kernels.all(|kernel| kernel.ir.shape.grid.iter().all(|&count| count <= VULKAN_WORKGROUPS))
}

/// Places and lowers in turn, until the room left for scratch, staging and any drafter is what they take.
fn fit(staged: &Staged<'_>, placer: &Placer<'_>, drafts: bool) -> Option<(Plan, Lowered)> {
    let mut overheads = vec![0; placer.cards.len()];
    loop {
        let mut plan = placer.place(&overheads)?.with_lookahead(placer.profile, placer.options.predictor);
        if let Some(draft) = staged.draft.as_deref().filter(|_| drafts) {
            plan = plan.with_drafter(staged, draft)?;
        }
        let (lowered, mut fits) = (lower(staged, placer.profile, &plan), true);
        for (gpu, overhead) in overheads.iter_mut().enumerate() {
            let needed = lowered.program.gpu_bytes(gpu, plan.capacity);
            let Card { shares_memory, budget_bytes, .. } = plan.cards[gpu];
            // Where the host shares the card's memory, moving weights there makes no room.
            if shares_memory && needed.max(plan.host_weights_and_cache() as u64) > budget_bytes {
                return None;
            }
            plan.overheads[gpu] = needed.saturating_sub(plan.placed_bytes[gpu]).max(*overhead);
            if needed > budget_bytes {
                // It grows each time, so the loop ends.
                *overhead = plan.overheads[gpu].max(*overhead + (1 << 20));
                fits = false;
            }
        }
        if fits {
            return Some((plan, lowered));
        }
    }
}

/// Finds, to a mebibyte, the least memory on each card with which the model fits.
fn does_not_fit(staged: &Staged<'_>, placer: &Placer<'_>) -> CompileError {
    let fits_in = |mib: u64| {
        let mut roomier = placer.clone();
        roomier.cards.iter_mut().for_each(|card| card.budget_bytes = card.budget_bytes.max(mib << 20));
        fit(staged, &roomier, wants_drafter(staged)).is_some()
    };
    let smallest = placer.cards.iter().min_by_key(|card| card.budget_bytes).expect("any model fits on the CPU alone");
    let (mut short, mut enough) = (smallest.budget_bytes >> 20, (smallest.budget_bytes >> 19).max(64));
    while enough < 1 << 24 && !fits_in(enough) {
        (short, enough) = (enough, 2 * enough);
    }
    while enough - short > 1 {
        let middle = short.midpoint(enough);
        *(if fits_in(middle) { &mut enough } else { &mut short }) = middle;
    }
    let remedy = match placer.options.split {
        _ if wants_drafter(staged) => "give it that much, lower --ctx, or use --draft none",
        Some(_) if placer.cards.len() > 1 => "give it that much, lower --ctx, or use --split auto",
        _ => "give it that much, lower --ctx, or use --target cpu",
    };
    CompileError::DoesNotFit {
        card: smallest.name.clone(),
        budget: ByteSize(smallest.budget_bytes),
        needed: ByteSize(enough << 20),
        tokens: placer.capacity.tokens(),
        remedy: remedy.into(),
    }
}
