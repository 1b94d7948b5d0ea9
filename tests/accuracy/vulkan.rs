//! The same kernels through Vulkan: on lavapipe, as `.ci/vulkan.sh` runs it, and on a real GPU.
//!
//! lavapipe takes long to compile a kernel, so each of its cases is there for one thing that the others lack.

use compiler::{Backend, Machine, Measurement, Split, Target};
use engine::{Devices, Engine, Settings};
use models::synthetic::Spec;

use crate::experts::{EVICTING, hybrid};
use crate::fixtures::{DENSE, MIXTURES};
use crate::generated::{divisible, every_type, mixed, odd_shapes};
use crate::rig::{EIGHT_BIT_BOUND, LONG, SHORT, Subject, Way, described, generate, on, simulated};
use crate::{experts, fixtures, folded, generated, profiles, sequences, shared_prefill, sparsity};

/// lavapipe, with these lines in its table.
fn lavapipe(lines: &str) -> Way {
    described(&format!("[[gpu]]\nname = 'lavapipe'\n{lines}"))
}

/// Every planned GPU on one card.
fn on_card(card: &engine::Card) -> Settings {
    Settings {
        devices: Devices::Cards(vec![card.number; 2]),
        threads: Some(1),
        cpu_pace: Some(0.0),
        ..Settings::default()
    }
}

fn software_card() -> engine::Card {
    engine::vulkan_cards().unwrap().into_iter().find(engine::Card::is_software).expect("lavapipe is not installed")
}

pub fn software() -> Vec<Settings> {
    vec![on_card(&software_card())]
}

/// So many planned GPUs like this machine's first, and the settings that run them on it.
fn real(count: usize) -> (Way, Vec<Settings>) {
    let mut target = Target::parse_for("auto", &Machine::default(), Some(Backend::Vulkan)).unwrap();
    target.cards = vec![target.cards[0].clone(); count];
    (described(&Measurement { cores: 2, target }.to_toml()), vec![on_card(&Backend::vulkan_gpus().unwrap()[0])])
}

fn small() -> Spec {
    Spec { layers: 1, width: 64, ffn: 96, head_width: 16, types: vec!["Q8_0"], ..Spec::default() }
}

#[test]
fn narrow_subgroups_on_a_simulated_gpu() {
    experts::check(&[hybrid()], &[lavapipe("subgroup = 16").hot(0.5)], &simulated(), &[9, 1, 2]);
}

#[test]
#[ignore = "needs lavapipe and the fixtures"]
fn trained_models_on_lavapipe() {
    fixtures::check(&[DENSE, MIXTURES].concat(), &[on("lavapipe").hot(0.4)], &software(), usize::MAX);
}

#[test]
#[ignore = "needs lavapipe"]
fn every_type_on_lavapipe() {
    // Four layers have a matrix for each type.
    generated::check(vec![Spec { layers: 4, ffn: 256, ..mixed() }], &[on("lavapipe")], &software(), &[9, 1]);
}

#[test]
#[ignore = "needs lavapipe"]
fn folded_weights_on_lavapipe() {
    experts::check(
        &[Spec { experts: 3, hadamard: Some(512), width: 512, ffn: 512, heads: 8, ..folded::dense() }],
        &[on("lavapipe")],
        &software(),
        &[9, 1],
    );
}

#[test]
#[ignore = "needs lavapipe"]
fn other_dot_products_and_the_eight_bit_cache_on_lavapipe() {
    let ways = [lavapipe("dot_product = 'signed'"), lavapipe("dot_product = 'none'").eight_bit()];
    Subject::generated(&small(), &ways).assert_matches_reference(&software(), &[9, 1], EIGHT_BIT_BOUND);
}

/// The head, the cache, the slots of experts and their source are each larger than a binding, and all the weights are
/// larger than an allocation.
#[test]
#[ignore = "needs lavapipe"]
fn buffers_larger_than_a_binding_on_lavapipe() {
    let spec = Spec {
        architecture: "qwen3moe",
        head_width: 32,
        vocabulary: 9000,
        experts: 40,
        experts_used: 2,
        types: vec!["F16"],
        ..small()
    };
    let way = lavapipe("largest_binding = '256KiB'").hot(0.3);
    experts::check(std::slice::from_ref(&spec), std::slice::from_ref(&way), &software(), &[9, 1, 1, 1, 1, 1]);
    let longer = Settings { context: Some(4096), ..software().remove(0) };
    let refusal = Engine::load(&way.compile(&generate(&spec)), &longer).err().expect("the cache is out of reach");
    assert!(refusal.to_string().contains("lower --ctx"), "{refusal}");
}

#[test]
#[ignore = "needs lavapipe"]
fn two_planned_gpus_and_every_schedule_on_lavapipe() {
    let ways = [Split::Layers, Split::Neurons].map(|split| on("2xlavapipe").split(split).hot(0.4));
    generated::check(vec![Spec { layers: 2, types: vec!["F16"], ..small() }], &ways, &software(), &[130, 1, 2, 3, 8]);
}

#[test]
#[ignore = "needs lavapipe"]
fn weights_that_cannot_be_used_in_place_on_lavapipe() {
    let settings = [Settings { pin_limit: Some(0), ..software().remove(0) }];
    let mixture = Spec { experts: 6, experts_used: 2, ..small() };
    experts::check(&[small(), mixture], &[on("lavapipe").hot(0.4)], &settings, &[9, 1, 1, 1]);
}

#[test]
#[ignore = "needs lavapipe"]
fn the_cpu_shares_a_prefill_on_lavapipe() {
    let settings = [software().remove(0), Settings { pin_limit: Some(0), ..software().remove(0) }];
    shared_prefill::check(&[shared_prefill::slow_links("lavapipe", 1)], &settings, &[300, 1, 14]);
}

#[test]
#[ignore = "needs lavapipe"]
fn state_is_resumed_on_lavapipe() {
    experts::check_resuming(on("lavapipe"), &software());
}

#[test]
#[ignore = "needs lavapipe"]
fn peaks_are_found_on_lavapipe() {
    sequences::check_peaks(on("lavapipe"), &software());
}

#[test]
#[ignore = "needs lavapipe"]
fn scattered_neurons_on_lavapipe() {
    sparsity::check(&[Spec { ffn: 1056, ..small() }], &[on("lavapipe").hot(0.3)], &software(), &[9, 1]);
}

#[test]
#[ignore = "needs lavapipe"]
fn counts_are_right_on_lavapipe() {
    profiles::check_neuron_counts("F16", &[on("lavapipe").hot(0.4)], &software());
    profiles::check_expert_counts(&[on("lavapipe").hot(0.4)], &software());
}

#[test]
#[ignore = "needs lavapipe"]
fn speeds_are_measured_on_lavapipe() {
    let speeds = engine::measure(1, &[software_card()]).unwrap();
    assert!(speeds.cards[0].memory_gbps.is_normal() && speeds.cards[0].link_gbps.is_normal(), "{speeds:?}");
}

#[test]
#[ignore = "needs the fixtures and a Vulkan GPU"]
fn trained_models_on_a_real_gpu_through_vulkan() {
    let (way, settings) = real(1);
    let ways = [way.clone(), way.clone().hot(0.4), way.clone().hot(0.0), way.hot(0.4).no_stream()];
    fixtures::check(&[DENSE, MIXTURES].concat(), &ways, &settings, usize::MAX);
}

#[test]
#[ignore = "needs a Vulkan GPU"]
fn generated_models_on_a_real_gpu_through_vulkan() {
    let (way, settings) = real(1);
    generated::check(every_type(), std::slice::from_ref(&way), &settings, SHORT);
    let ways = [way.clone(), way.clone().hot(0.4)];
    generated::check([odd_shapes(), vec![mixed()]].concat(), &ways, &settings, LONG);
    experts::check(&experts::specs(), &ways, &settings, EVICTING);
    Subject::generated(&mixed(), &[way.clone().eight_bit()]).assert_matches_reference(&settings, LONG, EIGHT_BIT_BOUND);
    sparsity::check(&[Spec { ffn: 1056, ..small() }], &ways[1..], &settings, LONG);
    profiles::check_expert_counts(&ways, &settings);
    experts::check_resuming(way, &settings);
}

#[test]
#[ignore = "needs a Vulkan GPU"]
fn two_planned_gpus_on_a_real_gpu_through_vulkan() {
    let (way, settings) = real(2);
    let ways = [Split::Layers, Split::Neurons].map(|split| way.clone().split(split).hot(0.4));
    generated::check(divisible(), &ways, &settings, LONG);
}
