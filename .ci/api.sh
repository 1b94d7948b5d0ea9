#!/usr/bin/env bash
# Checks a server of each Qwen fixture through the official clients, under abuse, and as it stops.
#
#   api.sh BIN_DIR SHARED_DIR WORK_DIR
#
# Needs a python with `openai`, `anthropic` and `ollama`. SOAK_SECONDS sets the length of both soaks (default 4 and 15).
set -euo pipefail
bin=$1 shared=$2 work=$3
checks=$(dirname "$0")/api
mkdir -p "$work"
export NO_PROXY=127.0.0.1 no_proxy=127.0.0.1

# Serves a fixture, and sets `server` and `url`. A second argument is the fixture's folder.
serve() {
    echo "-- $1"
    "$bin/powerinfer-compile" "$shared/fixtures/${2:-.}/$1.gguf" --target cpu -o "$work/$1.pinfer"
    log=$work/$1.log
    : >"$log"
    # The soak watches memory, so what waits for reuse must reach its bound early.
    "$bin/powerinfer-serve" "$work/$1.pinfer" --ctx 2048 --host-cache 16MiB --port 0 2>>"$log" &
    server=$!
    trap 'kill -KILL "$server" 2>/dev/null || true; tail -n 20 "$log" >&2' EXIT
    local deadline=$((SECONDS + 300))
    until url=$(grep -om1 'http://127\.0\.0\.1:[0-9]*' "$log"); do
        kill -0 "$server"
        ((SECONDS < deadline))
        sleep 0.1
    done
}

serve_and_check() {
    serve "$1"
    python "$shared/tools/api_check.py" "$url" --ctx 2048
}

await_exit() {
    wait "$server"
    trap - EXIT
    if grep -E 'Count to|weather|panicked' "$log"; then
        echo "the log quotes a prompt, or reports a panic" >&2
        exit 1
    fi
}

serve tiny-qwen35-vision families
python "$checks/seeing.py" "$url" "$shared/fixtures/families/tiny-qwen35-vision.png"
kill -TERM "$server"
await_exit

serve_and_check tiny-qwen3moe
kill -TERM "$server"
await_exit

# Recurrent state has its own ways of sharing and resuming, so it gets a short soak of its own.
serve_and_check tiny-qwen35moe
python "$checks/soak.py" "$url" "$server" "${SOAK_SECONDS:-4}"
kill -TERM "$server"
await_exit

python "$checks/batching.py" "$bin" "$work/tiny-qwen35moe.pinfer" --answers-only --prompt 32 --generate 32

serve_and_check tiny-qwen3
python "$checks/agents.py" "$url"
python "$checks/soak.py" "$url" "$server" "${SOAK_SECONDS:-15}"
python "$checks/drain.py" "$url" "$server"
await_exit
