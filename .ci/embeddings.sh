#!/usr/bin/env bash
# Serves a real embedder and a real reranker beside a chat model, and uses them through the official clients.
#
#   embeddings.sh BIN_DIR FIRST_RUN_DIR
#
# Needs Hugging Face, and what tools.sh installs. It adds to the caches that first_run.sh filled, which have the chat model.
set -euo pipefail
bin=$(realpath "$1") work=$(realpath -m "$2")
mkdir -p "$work"
export PATH=$bin:$PATH POWERINFER_CACHE=$work/cache HF_HUB_CACHE=$work/hub LANGSMITH_TRACING=false

: >"$work/log"
powerinfer up --port 0 sentence-transformers/all-MiniLM-L6-v2 HuggingFaceTB/SmolLM2-135M-Instruct \
    cross-encoder/ms-marco-MiniLM-L6-v2 2>>"$work/log" &
server=$! deadline=$((SECONDS + 600))
trap 'kill -KILL "$server" 2>/dev/null || true; cat "$work/log" >&2' EXIT
until url=$(grep -om1 'http://127\.0\.0\.1:[0-9]*' "$work/log"); do
    kill -0 "$server"
    ((SECONDS < deadline))
    sleep 0.2
done
export NO_PROXY=127.0.0.1 no_proxy=127.0.0.1
python "$(dirname "$0")/embeddings/clients.py" "$url" \
    "$work"/hub/models--sentence-transformers--all-MiniLM-L6-v2/snapshots/*/tokenizer.json
python "$(dirname "$0")/../examples/langchain_rag.py" "$url/v1" | tee "$work/answer"
grep -q '^Answer:.*Miriam' "$work/answer"
kill "$server"
wait "$server"
if grep -E 'WARN|ERROR|panicked|unloading' "$work/log"; then
    exit 1
fi
trap - EXIT
