//! Chooses where an encoder runs, and how many rows it takes: one that is the whole model, or one that reads its images.

use artifact::{ByteSize, Duty, Program};
use kernels_ir::task::{Optics, Sizing, Task};
use models::graph::Graph;

use crate::lower::{Lowered, LoweredEncoder, lower_encoder};
use crate::plan::Plan;
use crate::stages::Staged;
use crate::{CacheType, Card, CompileError, Options, PREFILL_ROWS, Target};

/// The longest text, unless `--ctx` says so, and the longest then.
const USUAL_CONTEXT: usize = 8_192;
const LONGEST_CONTEXT: usize = 32_768;
/// Kernels take rows in blocks of so many.
const BLOCK_ROWS: usize = 64;

/// A wave should fill the device, and keep each kernel far from a desktop's watchdog.
fn wave_rows(card: Option<&Card>) -> usize {
    match card {
        Some(card) if card.has_tensor_cores() => 2_048,
        Some(card) if card.dialect.is_none() => 1_024,
        _ => PREFILL_ROWS,
    }
}

fn lowered(staged: &Staged<'_>, plan: &Plan, task: Task, rows: usize, resident: usize) -> LoweredEncoder {
    let group = task.optics().map_or(1, Optics::group);
    let unit = (1..).map(|times| times * BLOCK_ROWS).find(|unit| unit % group == 0).expect("a multiple of both exists");
    // Many texts share a step, and an image has one to itself.
    let most = if task.optics().is_some() { rows } else { usize::MAX };
    let wave_rows = wave_rows(plan.cards.first()).min(most).next_multiple_of(unit);
    let vocabulary = if task.optics().is_some() { 0 } else { staged.graph.vocabulary_size() };
    let width = staged.widths[staged.widths.len() - 1];
    lower_encoder(
        staged,
        plan,
        Duty { task, rows: rows.next_multiple_of(wave_rows), wave_rows, width, vocabulary },
        resident,
    )
}

/// The program as it will be loaded.
pub(crate) fn housed(program: &Program, encoder: Option<&LoweredEncoder>) -> Result<Program, CompileError> {
    let mut program = program.clone();
    let housing = encoder.map(|lowered| program.house(lowered.encoder.clone()));
    housing.transpose().map_err(|error| CompileError::Unsupported(error.to_string())).map(|_| program)
}

/// For a model that embeds or ranks. It takes the roomiest card, where the weights that do not fit cross the link.
pub(crate) fn choose(
    staged: &Staged<'_>,
    target: &Target,
    options: &Options,
) -> Result<(Plan, Lowered, LoweredEncoder), CompileError> {
    if options.max_kl.is_some() || options.kv != CacheType::F16 {
        return Err(CompileError::Option("--max-kl and --kv are for models that write text; leave them out".into()));
    }
    let most = staged.graph.max_context.min(LONGEST_CONTEXT);
    let context = options.context.unwrap_or(most.min(USUAL_CONTEXT));
    if !(1..=most).contains(&context) {
        return Err(CompileError::Option(format!("this model reads 1 to {most} tokens, not {context}; change --ctx")));
    }
    let card = target.cards.iter().enumerate().min_by_key(|(_, card)| std::cmp::Reverse(card.budget_bytes));
    let plan = Plan::for_encoder(staged, card, target.host, context);
    let gpus = plan.cards.iter().map(Card::code).collect();
    let program = Program { max_context: context, capacity: plan.capacity, gpus, ..Program::default() };
    let needed = |encoder: &LoweredEncoder| housed(&program, Some(encoder)).map(|all| all.gpu_bytes(0, plan.capacity));
    let mut encoder = lowered(staged, &plan, staged.graph.task.clone(), context, usize::MAX);
    let mut resident = encoder.segment_bytes.len();
    while let Some((_, card)) = card
        && let lacking @ 1.. = needed(&encoder)?.saturating_sub(card.budget_bytes)
    {
        if resident == 0 {
            let [budget, needed] = [card.budget_bytes, card.budget_bytes + lacking].map(ByteSize);
            let remedy = "give it that much, lower --ctx, or use --target cpu".into();
            return Err(CompileError::DoesNotFit { card: card.name.clone(), budget, needed, tokens: context, remedy });
        }
        let frees = |&first: &usize| encoder.segment_bytes[first..resident].iter().sum::<u64>() >= lacking;
        resident = (0..resident).rev().find(frees).unwrap_or(0);
        encoder = lowered(staged, &plan, staged.graph.task.clone(), context, resident);
    }
    Ok((plan, Lowered { program, catalog: Default::default() }, encoder))
}

/// For the encoder of a planned model's images. It runs on the first card that can lend it memory or has some to spare.
pub(crate) fn beside(
    eyes: &Graph,
    (model, program): (&Plan, &Program),
    options: &Options,
) -> Result<LoweredEncoder, CompileError> {
    let Task::See(optics) = &eyes.task else { unreachable!("a model's eyes see") };
    let optics = with_tokens(optics, options.image_tokens, model.capacity.tokens())?;
    let (staged, rows) = (Staged::new(eyes)?, optics.tokens * optics.group());
    let on = |card| {
        lowered(&staged, &Plan::for_encoder(&staged, card, model.host, rows), Task::See(optics.clone()), rows, 0)
    };
    let mut found = None;
    for (gpu, card) in model.cards.iter().enumerate() {
        let mut lowered = on(Some((gpu, card)));
        lowered.encoder.gpu = gpu;
        let all = housed(program, Some(&lowered))?;
        let borrows = all.encoding.as_ref().is_some_and(|encoding| encoding.loan.is_some());
        if borrows || all.gpu_bytes(gpu, model.capacity) <= card.budget_bytes {
            found = Some(lowered);
            break;
        }
    }
    let lowered = found.unwrap_or_else(|| on(None));
    let all = housed(program, Some(&lowered))?;
    let needed = all.ram_for_weights(model.capacity, all.least_room());
    if options.ram.is_some_and(|ram| ram < needed) {
        let needed = ByteSize::at_least(needed);
        let remedy = "raise --ram, lower --image-tokens, or use --mmproj none";
        return Err(CompileError::Option(format!("to read images too, this model needs {needed} of RAM; {remedy}")));
    }
    Ok(lowered)
}

/// Unless more is asked for, an image whose size may vary leaves half of the context to the rest.
fn with_tokens(own: &Optics, stated: Option<usize>, context: usize) -> Result<Optics, CompileError> {
    let most = if own.is_mutual { PREFILL_ROWS } else { Optics::MOST_PATCHES / own.group() };
    let tokens = match (stated, own.sizing) {
        (Some(tokens), Sizing::Square) if tokens != own.tokens => {
            let own = own.tokens;
            return Err(CompileError::Option(format!(
                "every image is {own} tokens to this model; leave out --image-tokens"
            )));
        }
        (None, Sizing::Nearest { least_tokens }) => own.tokens.min(least_tokens.max(context / 2)),
        _ => stated.unwrap_or(own.tokens),
    };
    if !(1..=most).contains(&tokens) {
        return Err(CompileError::Option(format!(
            "an image can be 1 to {most} tokens here, not {tokens}; set --image-tokens"
        )));
    }
    let sizing = match own.sizing {
        Sizing::Nearest { least_tokens } => Sizing::Nearest { least_tokens: least_tokens.min(tokens) },
        other => other,
    };
    Ok(Optics { tokens, sizing, ..own.clone() })
}
