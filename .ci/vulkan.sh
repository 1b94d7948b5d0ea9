#!/usr/bin/env bash
# Runs models on lavapipe under the validation layers, validates SPIR-V, and checks the plan for a Jetson.
#
#   vulkan.sh BIN_DIR SHARED_DIR WORK_DIR [slow]
#
# With `slow`, it runs only the tests that it otherwise leaves out, whose many kernels take lavapipe minutes to compile.
# Needs what tools.sh installs.
set -euo pipefail
bin=$(realpath "$1") shared=$(realpath "$2") work=$(realpath -m "$3")
cd "$(dirname "$0")/.."
rm -rf "$work"
mkdir -p "$work"
export POWERINFER_CACHE=$work XDG_RUNTIME_DIR=$work POWERINFER_FIXTURES=$shared/fixtures
VK_ICD_FILENAMES=$(echo /usr/share/vulkan/icd.d/lvp_icd.*json)
# Nearly all the time goes to lavapipe's own compiler, and the kernels run too briefly to repay its optimiser.
export VK_ICD_FILENAMES GALLIVM_PERF=nopt
fail() { echo "$1" >&2 && exit 1; }

# The layers pass every module that they meet through SPIRV-Tools too, and print whatever they find.
export VK_INSTANCE_LAYERS=VK_LAYER_KHRONOS_validation
export VK_LAYER_ENABLES=VK_VALIDATION_FEATURE_ENABLE_SYNCHRONIZATION_VALIDATION_EXT
VK_LOADER_DEBUG=layer "$bin/powerinfer-compile" "$shared/fixtures/tiny-llama.gguf" --backend vulkan --dry-run \
    >"$work/auto.log" 2>&1 && fail "--target auto took a software device"
grep -q -e '--target lavapipe' "$work/auto.log" || fail "lavapipe was not found; see $work/auto.log"
grep -q 'Insert instance layer.*VK_LAYER_KHRONOS_validation' "$work/auto.log" || fail "the layers were not loaded"
slow=(families::on_lavapipe windows::on_lavapipe every_type_on_lavapipe folded_weights_on_lavapipe
    trained_models_on_lavapipe other_dot_products_and_the_eight_bit_cache_on_lavapipe scattered_neurons_on_lavapipe
    buffers_larger_than_a_binding_on_lavapipe long_chunks::on_lavapipe drafting::on_lavapipe streams::on_lavapipe
    weights_come_from_disk_on_lavapipe)
filters=(on_lavapipe --skip=quants --skip=made_ "${slow[@]/#/--skip=}") expected=every_schedule_on_lavapipe
[[ -z ${4:-} ]] || filters=("${slow[@]}") expected=${slow[0]}
cargo test --test accuracy -- --ignored "${filters[@]}" 2>&1 | tee "$work/tests.log"
grep -q "$expected" "$work/tests.log" || fail "the tests were not run"
! grep -E 'VUID-|SYNC-|UNASSIGNED-|Validation (Error|Warning)' "$work/tests.log" || fail "the layers are not silent"
[[ -z ${4:-} ]] || exit 0

emit() {
    "$bin/powerinfer-compile" "$1" --target "$2" --backend vulkan --hot-fraction 0.4 -o "$work/model.pinfer" >/dev/null
    "$bin/powerinfer" inspect "$work/model.pinfer" --emit "$work/modules/$(basename "$1")-$2" >/dev/null
}
for name in llama qwen3 qwen3moe qwen35moe; do
    emit "$shared/fixtures/tiny-$name.gguf" lavapipe
done
# Kernels depend on shapes and not on weights, so a few hollow layers have them all.
for shape in qwen3-8b qwen3.5-35b-a3b; do
    python benches/write_model.py "$shape" "$work/$shape.gguf" --layers 4 --hollow
    emit "$work/$shape.gguf" h100
done
find "$work/modules" -name '*.spv' -print0 >"$work/list"
xargs -0 -a "$work/list" -P "$(nproc)" -n 1 spirv-val --target-env vulkan1.2
echo "$(tr -cd '\0' <"$work/list" | wc -c) modules are valid"

python benches/write_model.py qwen3-8b "$work/whole.gguf" --hollow
for backend in vulkan cuda; do
    "$bin/powerinfer-compile" "$work/whole.gguf" --target orin-nano --backend "$backend" --ctx 4096 --dry-run --json |
        python -c '
import json, sys
plan = json.load(sys.stdin)
taken, speed = plan["gpus"][0]["planned_bytes"], plan["predicted_decode_tps"]
print(f"orin-nano, {sys.argv[1]}: {taken / 1e9:.2f} GB, and {speed:.1f} tokens a second predicted")
assert taken <= 6e9 and round(speed, 1) >= 10 and plan["hot_fraction"] == 1' "$backend"
done
rm "$work"/*.gguf "$work/model.pinfer"
