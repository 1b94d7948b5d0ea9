//! The GPU's choice of experts, at sizes and with ties that the generated models lack.

use kernels_ir::interpreter::{Binding, Buffer, run};
use kernels_ir::verify;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use templates::gpu::Gpu;
use templates::ops::{Route, Rows};

/// Each choice's expert and weight.
fn routed(subgroup: usize, op: &Route, scores: &[f32]) -> Vec<(usize, f32)> {
    let gpu = Gpu {
        processors: 6,
        subgroup,
        shared_bytes: 32 << 10,
        tensor_cores: false,
        float_mma: false,
        rounds_inputs: false,
    };
    let kernel = verify(gpu.route(op).remove(0)).unwrap();
    let mut buffers = [
        Buffer::holding(scores.iter().flat_map(|score| score.to_le_bytes()).collect()),
        Buffer::unwritten(8 * op.used),
    ];
    let buffer_of = |name: &str| usize::from(name == "choices");
    let bindings = kernel.params.iter().map(|param| buffer_of(&param.name));
    let bindings = bindings.map(|buffer| Binding { buffer, offset: 0, len_bytes: buffers[buffer].len_bytes() });
    let bindings: Vec<_> = bindings.collect();
    run(&kernel, &mut buffers, &bindings).unwrap();
    let words = buffers[1].read(0, 8 * op.used).expect("every choice is written").as_chunks().0.as_chunks().0;
    words.iter().map(|&[expert, weight]| (u32::from_le_bytes(expert) as usize, f32::from_le_bytes(weight))).collect()
}

#[test]
fn the_best_experts_are_chosen_and_the_lower_wins_a_tie() {
    let (mut random, rows) = (StdRng::seed_from_u64(1), Rows { capacity: 1, wanted: false });
    let shapes = [(256, 8), (128, 8), (100, 6), (33, 1), (34, 32), (5, 5), (1024, 10)];
    for (subgroup, (experts, used)) in [8, 32, 64].into_iter().flat_map(|size| shapes.map(|shape| (size, shape))) {
        for (levels, renormalise) in [(1, true), (3, false), (40, true), (1 << 20, false)] {
            let op = Route { renormalise, ..Route::plain(rows, experts, used) };
            let mut score = |_| 4.0 * random.random_range(0..levels) as f32 / levels as f32 - 3.0;
            let mut scores: Vec<f32> = (0..experts).map(&mut score).collect();
            let mut order: Vec<usize> = (0..experts).collect();
            order.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
            let total: f32 = order[..if renormalise { used } else { experts }].iter().map(|&e| scores[e].exp()).sum();
            scores.resize(op.scores_width, 1e9);
            for ((expert, weight), &expected) in routed(subgroup, &op, &scores).into_iter().zip(&order) {
                assert_eq!(expert, expected, "{op:?} in subgroups of {subgroup}, with {levels} levels");
                assert!((weight * total / scores[expert].exp() - 1.0).abs() < 1e-4, "{op:?}: {weight}");
            }
        }
    }
}
