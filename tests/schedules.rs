//! Properties of the planner and of the schedule checker, over seeded random models and targets. Nothing is run.

use artifact::{Action, BufferId, Contents, Home, Lane, Program, Queue, Slice, Step, check};
use compiler::{Card, Compilation, CompileError, Host, Options, Source, Split, Target};
use models::synthetic::Spec;
use rand::rngs::StdRng;
use rand::seq::{IndexedRandom, IteratorRandom};
use rand::{Rng, SeedableRng};

/// Each with whether it has experts.
const ARCHITECTURES: [(&str, bool); 7] = [
    ("llama", false),
    ("llama", true),
    ("qwen2", false),
    ("qwen3", false),
    ("qwen3moe", true),
    ("qwen35", false),
    ("qwen35moe", true),
];

/// How many random cases each architecture gets. `POWERINFER_TEST_CASES` asks for a longer search.
fn cases() -> u64 {
    std::env::var("POWERINFER_TEST_CASES").map_or(6, |count| count.parse().expect("a number of cases"))
}

fn random_spec((architecture, has_experts): (&'static str, bool), random: &mut StdRng) -> Spec {
    let (kv_heads, key_heads, experts) =
        (random.random_range(1..=5), random.random_range(1..=3), random.random_range(3..=13));
    Spec {
        architecture,
        layers: random.random_range(2..=5),
        width: 32 * random.random_range(2..=9),
        ffn: 32 * random.random_range(1..=if has_experts { 4 } else { 24 }),
        heads: kv_heads * random.random_range(1..=3),
        kv_heads,
        head_width: *[32, 64, 128].choose(random).unwrap(),
        vocabulary: random.random_range(260..700),
        tied: random.random(),
        experts: if has_experts { experts } else { 0 },
        experts_used: random.random_range(1..=3),
        key_heads,
        value_heads: key_heads * random.random_range(1..=2),
        state_width: *[32, 64].choose(random).unwrap(),
        types: ["Q8_0", "Q4_0", "Q5_1", "IQ4_NL", "F16"].choose_multiple(random, 2).copied().collect(),
        ..Spec::default()
    }
}

/// Budgets run from less than the driver takes to more than any of these models does.
fn random_target(random: &mut StdRng) -> Target {
    let (mut profiles, count) = (Target::built_in(), random.random_range(0..=4));
    // A target's cards share one back end.
    profiles.retain(|card| card.dialect.is_none());
    let card = |_| Card {
        budget_bytes: *[32, 52, 60, 72, 88, 144, 4096].choose(random).unwrap() << 20,
        link_gbps: random.random_range(0.5..40.0),
        ..profiles.choose(random).unwrap().clone()
    };
    let cards = (0..count).map(card).collect();
    let host = Host {
        read_gbps: random.random_range(1.0..60.0),
        bus_gbps: random.random_range(20.0..100.0),
        multiply_gops: None,
        memory_bytes: None,
        pinned_bytes: None,
        disk_gbps: None,
    };
    Target { name: "random".into(), cards, host }
}

fn random_options(random: &mut StdRng) -> Options {
    Options {
        context: *[None, Some(1), Some(300), Some(4096)].choose(random).unwrap(),
        hot_fraction: *[None, Some(0.0), Some(0.3), Some(0.8)].choose(random).unwrap(),
        stream: random.random_bool(0.7),
        split: *[None, Some(Split::Layers), Some(Split::Neurons)].choose(random).unwrap(),
        parallel: Some(random.random_range(1..=4)),
        ..Options::default()
    }
}

fn open(spec: &Spec) -> Source {
    let file = tempfile::NamedTempFile::new().unwrap();
    spec.write(file.path()).unwrap();
    Source::open(file.path(), Default::default()).unwrap()
}

#[test]
fn every_plan_is_sound_and_fits_or_is_refused_with_a_remedy() {
    let (mut on_several, mut refused) = (0, 0);
    for (architecture, seed) in (0..cases()).flat_map(|_| ARCHITECTURES).zip(0..) {
        let random = &mut StdRng::seed_from_u64(seed);
        let (spec, target, options) =
            (random_spec(architecture, random), random_target(random), random_options(random));
        let (source, case) = (open(&spec), format!("seed {seed}: {spec:?} {target:?} {options:?}"));
        match Compilation::plan(&source, &target, &options) {
            Ok(plan) => {
                let (program, summary) = (plan.program(), plan.summary());
                check(program).unwrap_or_else(|fault| panic!("{fault}; {case}"));
                let used = summary.gpus.iter().zip(&target.cards).filter(|(gpu, _)| gpu.planned_bytes > 0);
                assert_eq!(used.clone().count(), program.gpus.len(), "{case}");
                for (index, (gpu, card)) in used.enumerate() {
                    assert_eq!(gpu.planned_bytes, program.gpu_bytes(index, program.capacity), "{case}");
                    assert!(gpu.planned_bytes <= card.budget_bytes, "{case}");
                    assert!(program.gpus[index].capability <= card.capability, "{case}");
                }
                assert!(summary.context >= options.context.unwrap_or(1), "{case}");
                assert!(summary.predicted_decode_tps.is_normal(), "{case}");
                on_several += usize::from(program.gpus.len() > 1);
            }
            Err(error @ CompileError::DoesNotFit { needed, .. }) => {
                let mut roomier = target.clone();
                roomier.cards.iter_mut().for_each(|card| card.budget_bytes = card.budget_bytes.max(needed.0));
                assert!(Compilation::plan(&source, &roomier, &options).is_ok(), "{error} is untrue; {case}");
                refused += 1;
            }
            Err(error) => panic!("{error}; {case}"),
        }
    }
    assert!(on_several >= 4 && refused >= 2, "too few kinds of case: {on_several} on several GPUs, {refused} refused");
}

#[test]
fn a_link_does_not_wait_for_the_cpus_cold_neurons() {
    let source = open(&Spec { layers: 2, width: 256, ffn: 8192, types: vec!["Q4_0"], ..Spec::default() });
    let options = Options { hot_fraction: Some(0.0), ..Options::default() };
    // So slow that a step's time is all the cold weights'.
    let card = Card { link_gbps: 0.1, ..Target::built_in().remove(0) };
    for read_gbps in [0.1, 0.2, 0.4] {
        let host = Host { read_gbps, ..random_target(&mut StdRng::seed_from_u64(0)).host };
        let target = Target { name: "slow".into(), cards: vec![card.clone()], host };
        let plan = Compilation::plan(&source, &target, &options).unwrap();
        let busy = plan.summary().link_bytes_per_token as f64 * plan.summary().predicted_decode_tps / 0.1e9;
        assert!((0.93..1.02).contains(&busy), "the link is busy for {busy} of a step beside {read_gbps} GB/s");
    }
}

/// Programs that use the CPU, two GPUs and their links: one for each architecture and partition.
fn programs() -> &'static [Program] {
    static PROGRAMS: std::sync::OnceLock<Vec<Program>> = std::sync::OnceLock::new();
    let programs = |(architecture, seed)| {
        let source = open(&random_spec(architecture, &mut StdRng::seed_from_u64(seed)));
        [Split::Layers, Split::Neurons].map(|split| {
            let options = Options { hot_fraction: Some(0.4), split: Some(split), ..Options::default() };
            Compilation::plan(&source, &Target::parse("2x1050ti").unwrap(), &options).unwrap().program().clone()
        })
    };
    PROGRAMS.get_or_init(|| ARCHITECTURES.into_iter().zip(0..).flat_map(programs).collect())
}

/// Damages one schedule of each program, several times over, and expects one of these complaints each time.
///
/// `damage` gets the schedule as one list, and gives nothing if it finds no place for its fault.
fn assert_rejected(complaints: &[&str], damage: impl Fn(&Program, &mut Vec<Step>, &mut StdRng) -> Option<()>) {
    let mut damaged = 0;
    for (mut program, seed) in programs().iter().cloned().zip(0..) {
        let random = &mut StdRng::seed_from_u64(seed);
        for _ in 0..cases() {
            let index = random.random_range(0..program.schedules.len());
            let sound = program.schedules[index].clone();
            let mut steps = [&sound.body[..], &sound.head].concat();
            if damage(&program, &mut steps, random).is_some() {
                (program.schedules[index].body, program.schedules[index].head) = (steps, vec![]);
                let message = check(&program).map_or_else(|fault| fault.to_string(), |()| "accepted".into());
                assert!(complaints.iter().any(|words| message.contains(words)), "program {seed}: {message}");
                program.schedules[index] = sound;
                damaged += 1;
            }
        }
    }
    assert!(damaged >= programs().len(), "only {damaged} schedules could be damaged");
}

fn pick(steps: &[Step], random: &mut StdRng, suits: impl Fn(&Step) -> bool) -> Option<usize> {
    (0..steps.len()).filter(|&index| suits(&steps[index])).choose(random)
}

/// An argument of a kernel or routine, with the queue that runs it.
fn pick_argument<'a>(steps: &'a mut [Step], random: &mut StdRng) -> Option<(Queue, &'a mut Slice)> {
    let arguments = steps.iter_mut().flat_map(|Step { queue, action }| {
        let (queue, args) = (*queue, if let Action::Run { args, .. } = action { &mut args[..] } else { &mut [] });
        args.iter_mut().map(move |arg| (queue, arg))
    });
    arguments.filter(|(_, arg)| arg.len_bytes > 0).choose(random)
}

/// The slices that a step uses, and whether it writes each.
fn accesses(program: &Program, step: &Step) -> Vec<(Slice, bool)> {
    match step.action {
        Action::Run { kernel, ref args } => {
            let kernel =
                step.queue.gpu().map_or_else(|| &program.routines[kernel], |gpu| &program.gpus[gpu].kernels[kernel].ir);
            args.iter().zip(&kernel.params).map(|(&arg, param)| (arg, param.written)).collect()
        }
        Action::Copy { from, to, .. } => vec![(from, false), (to, true)],
        Action::Gather { list, from, to, evicts, .. } => vec![(list, evicts), (from, false), (to, !evicts)],
        Action::Want(want) => vec![(want.list, false)],
        Action::LookUp(ref op) => op.accesses().collect(),
        Action::Give(run) => vec![(run.slice, true)],
        Action::Take(run) => vec![(run.slice, false)],
        Action::Signal(_) | Action::Wait(_) | Action::Wave(_) | Action::ForLogits(_) => vec![],
    }
}

#[test]
fn a_removed_wait_is_a_race() {
    assert_rejected(&["another queue"], |_, steps, random| {
        let wait = pick(steps, random, |step| matches!(step.action, Action::Wait(_)))?;
        // Where a step has several waits, a later one may cover for this one.
        let is_last = !matches!(steps[wait + 1].action, Action::Wait(_));
        is_last.then(|| drop(steps.remove(wait)))
    });
}

#[test]
fn a_removed_signal_is_a_deadlock() {
    assert_rejected(&["deadlock"], |_, steps, random| {
        let signal = pick(steps, random, |step| matches!(step.action, Action::Signal(_)))?;
        steps.remove(signal);
        Some(())
    });
}

#[test]
fn a_wait_swapped_with_its_signal_is_a_deadlock() {
    assert_rejected(&["deadlock"], |_, steps, random| {
        let wait = pick(steps, random, |step| matches!(step.action, Action::Wait(_)))?;
        let Action::Wait(flag) = steps[wait].action else { return None };
        let signal = steps.iter().position(|step| step.action == Action::Signal(flag))?;
        steps.swap(signal, wait);
        Some(())
    });
}

#[test]
fn a_signal_swapped_with_its_work_is_a_race() {
    assert_rejected(&["another queue"], |_, steps, random| {
        let signal = pick(steps, random, |step| matches!(step.action, Action::Signal(_)))?;
        let Action::Signal(flag) = steps[signal].action else { return None };
        let wait = steps.iter().position(|step| step.action == Action::Wait(flag))?;
        (!matches!(steps[wait + 1].action, Action::Wait(_))).then(|| steps.swap(signal - 1, signal))
    });
}

#[test]
fn a_slice_must_lie_in_its_buffer() {
    assert_rejected(&["reaches outside"], |program, steps, random| {
        let (_, arg) = pick_argument(steps, random)?;
        let just_past = (program.buffer(arg.buffer).len_bytes - arg.len_bytes + 1).next_multiple_of(16);
        arg.offset = if random.random() { just_past } else { u64::MAX - 15 };
        Some(())
    });
}

#[test]
fn a_slice_must_be_on_its_queues_device() {
    assert_rejected(&["from its queue"], |program, steps, random| {
        let (queue, arg) = pick_argument(steps, random)?;
        let elsewhere = program.buffers_at(Home::Gpu(queue.gpu().map_or(0, |gpu| 1 - gpu)));
        let buffer = elsewhere.filter(|&id| program.buffer(id).len_bytes >= arg.len_bytes).choose(random)?;
        *arg = Slice { buffer, offset: 0, ..*arg };
        Some(())
    });
}

#[test]
fn scratch_must_be_written_before_it_is_read() {
    assert_rejected(&["before anything writes"], |program, steps, random| {
        let is_scratch = |buffer: BufferId| program.buffer(buffer).contents == Contents::Scratch;
        let reads = |step: &Step| accesses(program, step).iter().any(|&(s, writes)| !writes && is_scratch(s.buffer));
        let reader = steps.remove(pick(steps, random, reads)?);
        steps.insert(0, reader);
        Some(())
    });
}

#[test]
fn a_kernel_must_not_write_over_another_of_its_arguments() {
    assert_rejected(&["over another"], |program, steps, random| {
        let pair = |step: &Step| {
            let all = accesses(program, step);
            let (written, _) = *all.iter().find(|(_, writes)| *writes)?;
            let fits = |slice: Slice| slice.buffer == written.buffer && slice.len_bytes <= written.len_bytes;
            Some((written, all.iter().position(|&(slice, writes)| !writes && fits(slice))?))
        };
        let index = pick(steps, random, |step| matches!(step.action, Action::Run { .. }) && pair(step).is_some())?;
        let (written, read) = pair(&steps[index])?;
        let Action::Run { args, .. } = &mut steps[index].action else { return None };
        args[read].offset = written.offset;
        Some(())
    });
}

#[test]
fn live_buffers_must_not_overlap() {
    // Weights that cross the link land on memory that a kernel is still using.
    assert_rejected(&["another queue"], |program, steps, random| {
        let kernel =
            pick(steps, random, |step| step.queue != Queue::Host && matches!(step.action, Action::Run { .. }))?;
        let mut used = accesses(program, &steps[kernel]).into_iter().map(|(slice, _)| slice);
        let live = used.find(|slice| program.buffer(slice.buffer).contents == Contents::Scratch)?;
        let weights = program.buffers_at(Home::Pinned).find(|&id| program.buffer(id).contents == Contents::Section)?;
        let action = Action::Copy { from: program.whole(weights).part(0, 4), to: live.part(0, 4), per_row: false };
        steps.insert(kernel + 1, Step { queue: Queue::Gpu(steps[kernel].queue.gpu()?, Lane::Link), action });
        Some(())
    });
}

#[test]
fn an_artifact_over_its_budget_is_refused_at_load() {
    let folder = tempfile::tempdir().unwrap();
    let source = open(&Spec::default());
    let plan = Compilation::plan(&source, &Target::parse("1050ti").unwrap(), &Options::default()).unwrap();
    let (mut summary, program, path) = (plan.summary().clone(), plan.program().to_bytes(), folder.path().join("a"));
    summary.gpus[0].budget_bytes = summary.gpus[0].planned_bytes - 1;
    let mut writer = artifact::Writer::create(&path, summary, &[(artifact::PROGRAM, program.len() as u64)]).unwrap();
    writer.write(&program).and_then(|()| writer.finish()).unwrap();
    let artifact = std::sync::Arc::new(artifact::Artifact::open(&path).unwrap());
    let message = engine::Engine::load(&artifact, &Default::default()).err().unwrap().to_string();
    assert!(message.contains("over its budget"), "{message}");
}
