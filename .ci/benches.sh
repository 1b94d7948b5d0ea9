#!/usr/bin/env bash
# Checks that the side-by-side benchmark runs both engines and draws its chart, and that each shape is planned. It judges
# no speed.
#
#   benches.sh BIN_DIR SHARED_DIR WORK_DIR
#
# Needs llama-batched-bench on the PATH, and a python3 with `gguf`.
set -euo pipefail
bin=$1 model=$2/fixtures/tiny-qwen3.gguf work=$3
benches=$(dirname "$0")/../benches
command=$benches/side_by_side.py
peer=$(dirname "$(command -v llama-batched-bench)")
mkdir -p "$work"

"$command" --bin "$bin" --peer "$peer" --model "qwen3-8b=$model" --model "trained=$model" --cores 1 \
    --rows cpu-dense speculation-edit-cpu --peer-flags 'cpu-*=-npp 16' --json "$work/results.json" --svg "$work/chart.svg"
# A run of nothing fails, and leaves those results.
if "$command" --bin "$bin" --model "qwen3-8b=$model" --rows cpu-dense --json "$work/results.json" --svg "$work/chart.svg"; then
    exit 1
fi
python3 - "$work" <<'PYTHON'
import json, sys
from xml.etree import ElementTree

dense, speculation = json.load(open(f"{sys.argv[1]}/results.json"))["rows"]
assert dense["decode"]["other"] > 0 and dense["prefill"]["other"] > 0 and dense["bandwidth"]["CPU"] > 0, dense
_, other_work = dense["peer"]
assert "pp is 16, not 512" in other_work["failed"] and other_work["flags"].endswith("-dev none"), other_work
assert speculation["ours"]["same_reply"], speculation
assert dense["work"] in "".join(ElementTree.parse(f"{sys.argv[1]}/chart.svg").getroot().itertext())
PYTHON

# Twelve layers have every kind in each shape, and are quick to plan. Half of their FFNs go to the CPU, as in a model
# that does not fit. One process writes them all, since starting Python takes longer than a hollow file does.
PYTHONPATH=$benches python3 - "$bin" "$work" <<'PYTHON'
import json, subprocess, sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from shapes import SHAPES
from write_model import Options, write

def plan(file):
    flags = ["--target", "3060", "--ctx", "4096", "--hot-fraction", "0.5", "--dry-run", "--json"]
    done = subprocess.run([f"{sys.argv[1]}/powerinfer-compile", file, *flags], stdout=subprocess.PIPE)
    file.unlink()
    return done.returncode == 0 and json.loads(done.stdout)["predicted_decode_tps"] > 0

plans = {}
with ThreadPoolExecutor(2) as pool:
    for shape in SHAPES:
        file = Path(sys.argv[2], f"{shape}.gguf")
        write(shape, file, Options(layers=12, is_hollow=True))
        plans[shape] = pool.submit(plan, file)
refused = [shape for shape, planned in plans.items() if not planned.result()]
assert not refused, f"no plan for {refused}"
print(f"{len(SHAPES)} shapes are planned")
PYTHON

# Where a card computes as long as its link carries, a long prompt must still cross the link a quarter as often.
python3 "$benches/write_model.py" qwen3.8-27b "$work/split.gguf" --hollow
"$bin/powerinfer-compile" "$work/split.gguf" --target 3060:7624MiB --ctx 8448 --parallel 1 --dry-run --json |
    python3 -c 'import json, sys; plan = json.load(sys.stdin); assert plan["prefill_chunk"] >= 2048, plan'
rm "$work/split.gguf"

"$benches/suitability.py" --bin "$bin" --shapes lfm2-1.2b | grep -F '(GPU)'

# The published chart is the one that its figures give.
"$command" --show "$(dirname "$0")/../docs/benchmarks.json" --svg "$work/published.svg" >/dev/null
cmp "$work/published.svg" "$(dirname "$0")/../docs/benchmarks.svg"
