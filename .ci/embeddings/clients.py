"""Uses all-MiniLM-L6-v2 and ms-marco-MiniLM-L6-v2 through the official clients. usage: clients.py URL TOKENIZER_JSON"""

import importlib
import random
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import ollama
import openai

EMBEDDER = "all-MiniLM-L6-v2"
SENTENCES = ["The weather is lovely today.", "It's so sunny outside!", "He drove to the stadium."]
QUERY = "How many people live in Berlin?"
DOCUMENTS = [
    "Berlin is well known for its museums.",
    "Berlin had a population of 3,520,031 registered inhabitants in an area of 891.82 square kilometers.",
    "Seals rest on the rocks.",
]
# From `sentence-transformers`: the cosines of the first sentence with the others, and the documents' logits.
COSINES = [0.6660, 0.1046]
LOGITS = [-4.3201, 8.6071, -11.2217]
HARD = "Ünï ÇAFÉ İstanbul ΟΔΟΣ straße 中文字 한국어 ｆｕｌｌ ﬁ 🙂 a\u200bb\u00adc\x00d\x85e\ufffd ¿qué?—“x” $1,000.5 ##ing ▁a"

url, tokenizer_file = sys.argv[1:]
client = openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)
other = ollama.Client(host=url)


def post(path: str, **body: object) -> dict[str, Any]:
    return client.post(path, body=body, cast_to=dict[str, Any])


def embed(inputs: list[str] | list[list[int]], **options: Any) -> np.ndarray:
    return np.array([item.embedding for item in client.embeddings.create(model="any", input=inputs, **options).data])


def check_tokens() -> None:
    # By a plain import, mypy would take our own check of that name for the package.
    reference = importlib.import_module("tokenizers").Tokenizer.from_file(tokenizer_file)
    reference.no_padding()
    reference.no_truncation()
    draw = random.Random(1)
    letters = [*HARD, *"abc def \t\n", *map(chr, range(0xA0, 0x500)), *map(chr, range(0x2000, 0x2050))]
    for text in [HARD, "a" * 100, "a" * 101, "".join(draw.choices(letters, k=20_000))]:
        ours = post(f"{url}/tokenize", model=EMBEDDER, content=text, add_special=True)["tokens"]
        assert ours == reference.encode(text).ids, text[:200]


def check_vectors() -> None:
    vectors = embed(SENTENCES)
    assert vectors.shape == (3, 384) and np.allclose(np.linalg.norm(vectors, axis=1), 1)
    assert np.allclose(vectors[1:] @ vectors[0], COSINES, atol=1e-3), vectors[1:] @ vectors[0]
    assert np.allclose(embed(SENTENCES, encoding_format="float"), vectors)
    ids = [post(f"{url}/tokenize", model=EMBEDDER, content=text, add_special=True)["tokens"] for text in SENTENCES]
    assert np.allclose(embed(ids), vectors)
    short = vectors[:, :64] / np.linalg.norm(vectors[:, :64], axis=1, keepdims=True)
    assert np.allclose(embed(SENTENCES, dimensions=64), short, atol=1e-6)
    assert np.allclose(other.embed(EMBEDDER, SENTENCES).embeddings, vectors)
    older = np.array(other.embeddings(EMBEDDER, SENTENCES[0]).embedding)
    assert older @ vectors[0] / np.linalg.norm(older) > 0.999
    # Whatever shares its step, a text gets its own vector, but for rounding.
    with ThreadPoolExecutor(6) as pool:
        for count, many in enumerate(pool.map(lambda count: embed(SENTENCES * 10 * count), range(1, 7)), 1):
            assert (many * np.tile(vectors, (10 * count, 1))).sum(axis=1).min() > 0.999


def check_refusals() -> None:
    long = "word " * 600
    try:
        other.embed(EMBEDDER, long)
        raise AssertionError("a long text was taken")
    except ollama.ResponseError as error:
        assert error.status_code == 400 and "602 tokens" in error.error, error
    assert len(other.embed(EMBEDDER, long, truncate=True).embeddings[0]) == 384
    try:
        client.chat.completions.create(model=EMBEDDER, messages=[{"role": "user", "content": "Hi"}])
        raise AssertionError("an embedder chatted")
    except openai.BadRequestError as error:
        assert "is an embedding model" in error.message, error


def check_ranks() -> None:
    results = post("/rerank", query=QUERY, documents=DOCUMENTS)["results"]
    assert [result["index"] for result in results] == [1, 0, 2], results
    for result in results:
        score = result["relevance_score"]
        assert abs(np.log(score / (1 - score)) - LOGITS[result["index"]]) < 0.01, results


def check_all_stay() -> None:
    client.chat.completions.create(model="any", messages=[{"role": "user", "content": "Hi"}], max_tokens=1)
    assert len(other.ps().models) == 3
    assert other.show(EMBEDDER).capabilities == ["embedding"]


for check in [check_tokens, check_vectors, check_refusals, check_ranks, check_all_stay]:
    check()
    print(f"ok   {check.__name__.removeprefix('check_')}")
