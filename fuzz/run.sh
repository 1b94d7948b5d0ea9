#!/usr/bin/env bash
# Fuzzes readers with libFuzzer, on stable Rust. Usage: fuzz/run.sh [SECONDS [READER...]]
# Corpora, logs and failing inputs stay under target/fuzz.
set -euo pipefail
cd "$(dirname "$0")/.."
seconds=${1:-60}
readers=("${@:2}")
[[ ${#readers[@]} != 0 ]] || readers=(gguf eyes artifact migration vocabulary imatrix profile target reply image)

export LIBFUZZER=${LIBFUZZER:-$(printf '%s\n' /usr/lib/llvm-*/lib/libFuzzer.a | tail -n 1)}
if [[ ! -f $LIBFUZZER ]]; then
    echo "libFuzzer is missing; install libfuzzer-N-dev, or set LIBFUZZER to a libFuzzer.a" >&2
    exit 1
fi
fuzzer=$(RUSTC_WORKSPACE_WRAPPER=$PWD/fuzz/instrument.sh cargo build --test libfuzzer --message-format json-render-diagnostics |
    sed -n 's/.*"executable":"\([^"]*\)".*/\1/p')

# Each input is written to a file, which is far quicker in memory.
TMPDIR=$(mktemp -d -p /dev/shm)
export TMPDIR RAYON_NUM_THREADS=1
trap 'rm -rf "$TMPDIR"' EXIT
status=0
for reader in "${readers[@]}"; do
    work=target/fuzz/$reader
    mkdir -p "$work/corpus"
    if FUZZ_READER=$reader FUZZ_CORPUS=$work/corpus nice "$fuzzer" "$work/corpus" -artifact_prefix="$work/" \
        -max_total_time="$seconds" -timeout=10 -rss_limit_mb=1024 2>"$work/log"; then
        echo "$reader: $(grep DONE "$work/log")"
    else
        echo "$reader failed; see $work/log, and repeat it with: FUZZ_READER=$reader $fuzzer INPUT" >&2
        status=1
    fi
done
exit "$status"
