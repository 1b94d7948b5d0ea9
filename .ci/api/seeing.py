"""Sends images through each official client, to a model that sees. usage: seeing.py URL IMAGE"""

import base64
import struct
import sys
import zlib
from pathlib import Path
from typing import Any

import anthropic
import ollama
import openai

QUESTION = "What is this?"
URL, IMAGE = sys.argv[1], Path(sys.argv[2]).read_bytes()
CLIENT = openai.OpenAI(base_url=f"{URL}/v1", api_key="none", max_retries=0)
# An Anthropic request thinks only when asked to, so the others are told not to.
PLAIN = {"temperature": 0, "chat_template_kwargs": {"enable_thinking": False}}
TOKENS = 8


def plain_png(level: int) -> bytes:
    """It is 256 pixels square, which makes 64 tokens."""

    def chunk(body: bytes) -> bytes:
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    header = b"IHDR" + struct.pack(">IIBBBBB", 256, 256, 8, 0, 0, 0, 0)
    pixels = b"IDAT" + zlib.compress((b"\0" + bytes([level]) * 256) * 256)
    return b"\x89PNG\r\n\x1a\n" + chunk(header) + chunk(pixels) + chunk(b"IEND")


def data_url(file: bytes) -> str:
    return f"data:image/png;base64,{base64.b64encode(file).decode()}"


def question(*urls: str) -> Any:
    images = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    return {"role": "user", "content": [*images, {"type": "text", "text": QUESTION}]}


def chat(messages: list[Any], **more: Any) -> Any:
    return CLIENT.chat.completions.create(
        model="any", messages=messages, max_tokens=TOKENS, logprobs=True, extra_body=PLAIN | more
    )


def logprobs(reply: Any) -> list[float]:
    return [token.logprob for token in reply.choices[0].logprobs.content]


def check_clients_agree() -> None:
    first = chat([question(data_url(IMAGE))])
    expected = (first.choices[0].message.content, first.usage.prompt_tokens)

    parts = [{"type": "input_image", "image_url": data_url(IMAGE)}, {"type": "input_text", "text": QUESTION}]
    items: Any = [{"role": "user", "content": parts}]
    response = CLIENT.responses.create(model="any", input=items, max_output_tokens=TOKENS, extra_body=PLAIN)
    assert response.usage and (response.output_text, response.usage.input_tokens) == expected, response

    source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(IMAGE).decode()}
    turns: Any = [
        {"role": "user", "content": [{"type": "image", "source": source}, {"type": "text", "text": QUESTION}]}
    ]
    messages = anthropic.Anthropic(base_url=URL, api_key="none", max_retries=0).messages
    message: Any = messages.create(model="any", messages=turns, max_tokens=TOKENS, extra_body=PLAIN)
    assert (message.content[0].text, messages.count_tokens(model="any", messages=turns).input_tokens) == expected, (
        message
    )

    client = ollama.Client(URL)
    options = {"temperature": 0, "num_predict": TOKENS}
    said = client.chat("any", [{"role": "user", "content": QUESTION, "images": [IMAGE]}], think=False, options=options)
    assert (said.message.content, said.prompt_eval_count) == expected, said
    written = client.generate("any", QUESTION, images=[IMAGE], think=False, options=options)
    assert (written.response, written.prompt_eval_count) == expected, written


def check_cache() -> None:
    """A reply depends on its images and their order, and not on what the cache holds."""
    dark, light = data_url(plain_png(20)), data_url(plain_png(230))
    history = [question(dark), {"role": "assistant", "content": "A square."}, question(light)]
    first = chat(history[:1])
    second = chat(history)
    assert second.usage.prompt_tokens_details.cached_tokens > 64, second.usage
    fresh = chat(history, cache_prompt=False)
    assert fresh.usage.prompt_tokens_details.cached_tokens == 0, fresh.usage
    assert abs(logprobs(fresh)[0] - logprobs(second)[0]) < 0.02, (fresh, second)
    other = chat([question(light)])
    assert other.usage.prompt_tokens_details.cached_tokens < 64 and logprobs(other) != logprobs(first), other


def check_refusals() -> None:
    for url, words in [(f"{URL}/image.png", "fetches no URL"), (data_url(IMAGE[: len(IMAGE) // 2]), "cut short")]:
        try:
            reply = chat([question(url)])
        except openai.BadRequestError as error:
            assert words in error.message, error
        else:
            raise AssertionError(reply)


for check in (check_clients_agree, check_cache, check_refusals):
    check()
    print(f"ok   {check.__name__}")
