"""Holds a real embedder and a real reranker, as `up` serves them, to `sentence-transformers`: agreement.py BIN_DIR [FLAG...]"""

import importlib
import sys
from pathlib import Path

import numpy as np

ROOT = Path(__file__).parents[2]
sys.path.append(str(ROOT / "benches"))
# The last is installed only for this stage, so the type checker does not see it.
servers, made, oracle = map(importlib.import_module, ["servers", "embeddings", "sentence_transformers"])

EMBEDDER, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
CLAUSES = [" ".join(text.split()[:150]) for text in (ROOT / "LICENSE-APACHE").read_text().split("\n\n")]
TEXTS = [*CLAUSES, *made.sentences(200), "a", "?", "Où est la gare ?", "fn main() { x += 1; }", "東京は大きい"]
QUERIES = ["Can I use their trademarks?", "What happens if I sue over a patent?", "Who repaired the bridge?"]

with servers.serving(
    [Path(sys.argv[1], "powerinfer"), "up", EMBEDDER, RERANKER, "--target", "cpu", *sys.argv[2:]]
) as url:
    ours = np.array([item["embedding"] for item in servers.post(f"{url}/v1/embeddings", {"input": TEXTS})["data"]])
    cosines = (ours * oracle.SentenceTransformer(EMBEDDER).encode(TEXTS, normalize_embeddings=True)).sum(axis=1)
    print(f"least cosine of {len(TEXTS)} texts: {cosines.min():.7f}")

    reranker, orders = oracle.CrossEncoder(RERANKER), []
    for query in QUERIES:
        results = servers.post(f"{url}/v1/rerank", {"query": query, "documents": TEXTS[:60]})["results"]
        logits = reranker.predict([(query, text) for text in TEXTS[:60]])[[result["index"] for result in results]]
        scores = np.array([result["relevance_score"] for result in results])
        # Documents that are within rounding of each other have no order.
        orders.append(np.diff(logits).max() < 2e-3)
        off, swaps = np.abs(np.log(scores / (1 - scores)) - logits).max(), (np.diff(logits) > 0).sum()
        print(f"{query} Logits are off by {off:.4f}, and {swaps} pairs of neighbours are swapped")
assert cosines.min() > 0.999 and all(orders)
