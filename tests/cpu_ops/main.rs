//! Holds the CPU back end to naive references, on each instruction set. Those that this CPU lacks show as ignored.

mod attention;
mod columns;
mod delta_net;
mod experts;
mod pool;
mod products;
mod rig;
mod rows;
mod scalars;
mod weights;

use engine::cpu::Isa;
use libtest_mimic::{Arguments, Trial};

macro_rules! named {
    ($($check:path,)*) => { &[$((stringify!($check), $check)),*] };
}

type Named<Check> = &'static [(&'static str, Check)];

const ON_EVERY_PATH: Named<fn(Isa)> = named![
    attention::decoding_attends_within_each_sequence,
    attention::long_contexts_are_split_and_merged,
    attention::prefill_attends_causally,
    columns::chosen_columns_of_every_coding_multiply,
    columns::a_relative_threshold_follows_the_bulk_of_its_row,
    columns::extreme_columns_do_not_saturate,
    columns::long_columns_multiply_however_many_a_group_has,
    columns::skipped_bytes_are_counted_and_play_no_part,
    delta_net::decoding_keeps_each_sequence_in_its_slot,
    delta_net::prefill_carries_the_state_between_chunks,
    delta_net::results_depend_on_neither_chunks_nor_threads,
    experts::a_rows_experts_depend_on_neither_batch_nor_threads,
    experts::experts_are_summed_by_weight,
    experts::no_expert_adds_nothing,
    experts::routing_gives_distinct_experts_whatever_the_scores,
    experts::routing_takes_the_largest_and_the_earlier_of_equals,
    experts::the_shared_expert_is_added_through_its_gate,
    products::a_rows_product_does_not_depend_on_its_batch,
    products::every_layout_multiplies_at_every_capacity,
    products::extreme_codes_do_not_saturate,
    products::gated_products_give_both_forms,
    products::mixed_matrices_accumulate_side_by_side,
    rows::angles_follow_the_position,
    rows::embedding_is_exact_for_every_layout,
    rows::norms_give_both_forms_and_gather,
    scalars::bytes_multiply_and_floats_round,
    scalars::halves_convert_exactly,
];

const ONCE: Named<fn()> = named![
    columns::packing_columns_can_be_undone,
    pool::a_gpu_kernel_is_refused,
    pool::a_parameter_past_the_reach_of_offsets_is_refused,
    pool::a_pool_needs_a_sensible_number_of_threads,
    pool::every_item_runs_once_however_the_threads_are_scheduled,
];

fn main() -> std::process::ExitCode {
    let mut trials: Vec<Trial> = ONCE.iter().map(|&(name, check)| trial(name, check)).collect();
    for isa in Isa::ALL {
        let missing = !Isa::available().contains(&isa);
        for &(name, check) in ON_EVERY_PATH {
            trials.push(trial(&format!("{isa}::{name}"), move || check(isa)).with_ignored_flag(missing));
        }
    }
    libtest_mimic::run(&Arguments::from_args(), trials).exit_code()
}

fn trial(name: &str, check: impl FnOnce() + Send + 'static) -> Trial {
    Trial::test(name, || {
        check();
        Ok(())
    })
}
