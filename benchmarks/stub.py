"""A stub that answers at once, in the shapes of vLLM 0.32.0. It is no vLLM, and shows only how fast the suite is.

usage: python benchmarks/stub.py        prints its URL
"""

import asyncio
import json
import math
import random
import struct
import subprocess
import sys
import zlib
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from itertools import accumulate
from typing import Any

CONTEXT_LENGTH = 40_960
RANKS = {20_011 + 97 * nth: nth + 1 for nth in range(60)}
CHANCES = {token: 0.3 * 0.7 ** (rank - 1) for token, rank in RANKS.items()}
LOGPROBS = {token: struct.unpack("f", struct.pack("f", math.log(chance)))[0] for token, chance in CHANCES.items()}
ROUTES = {"/inference/v1/generate": "generate", "/v1/completions": "completions", "/v1/chat/completions": "chat"}
WORD = " word"
CHAT_PROMPT = list(range(100, 130))

Json = dict[str, Any]


def dumps(document: Json) -> str:
    return json.dumps(document, separators=(",", ":"))


@cache
def entry(route: str, token: int, asked: int) -> Json:
    listed = list(dict.fromkeys([token, *list(RANKS)[:asked]]))
    if route == "completions":
        return {f"token_id:{each}": LOGPROBS[each] for each in listed}
    if route == "generate":
        own, *_ = scores = [{"token_id": each, "logprob": LOGPROBS[each], "rank": RANKS[each]} for each in listed]
        return own | {"top_logprobs": scores[: max(asked, 1)]}
    labels = {f"token_id:{each}": LOGPROBS[each] for each in listed}
    own, *_ = scores = [{"token": name, "logprob": value, "bytes": [*name.encode()]} for name, value in labels.items()]
    return own | {"bytes": [*WORD.encode()], "top_logprobs": scores[:asked]}


def choice(route: str, index: int, ids: list[int], asked: int, ends: bool = True, streams: bool = False) -> Json:
    entries, text = [entry(route, token, asked) for token in ids], WORD * len(ids)
    fields: Json = {"index": index, "finish_reason": "length" if ends else None, "token_ids": ids}
    if route == "completions":
        logprobs = {
            "text_offset": [*range(0, 14 * len(ids), 14)],
            "token_logprobs": [LOGPROBS[token] for token in ids],
            "tokens": [f"token_id:{token}" for token in ids],
            "top_logprobs": entries,
        }
        return fields | {"text": text, "logprobs": logprobs, "stop_reason": None}
    fields["logprobs"] = {"content": entries}
    if route == "generate":
        return fields | dict.fromkeys(["stop_reason", "routed_experts", "sampling_mask", "weight_versions"])
    return fields | ({"delta": {"content": text}} if streams else {"message": {"role": "assistant", "content": text}})


def generated(route: str, body: Json) -> str:
    params, prompt = body.get("sampling_params", body), body.get("token_ids") or body.get("prompt") or CHAT_PROMPT
    if isinstance(prompt[0], list):  # TRL sends its prompt as a batch of one.
        (prompt,) = prompt
    count, temperature = params.get("max_tokens", 1), params.get("temperature", 1)
    asked = params.get("top_logprobs" if route == "chat" else "logprobs", 0)
    allowed = list(CHANCES)[: (params.get("top_k") or None) if temperature else 1]
    weights = [CHANCES[each] ** (1 / (temperature or 1)) for each in allowed]
    crossing = bisect_left([*accumulate(weights)], params.get("top_p", 1) * sum(weights))
    allowed, weights = allowed[: crossing + 1], weights[: crossing + 1]
    outputs = [random.choices(allowed, weights, k=count) for _ in range(params.get("n", 1))]
    total = count * len(outputs)
    usage = {"prompt_tokens": len(prompt), "completion_tokens": total, "total_tokens": len(prompt) + total}
    head: Json = {"request_id": "generate-tokens-8493dffc12d95252", "output_mode": "tokens"}
    if route != "generate":
        kind = "text_completion" if route == "completions" else "chat.completion" + ".chunk" * body.get("stream", 0)
        head = {"id": "cmpl-a8f853cee33cda33", "object": kind, "created": 1798188261, "model": "stub"}

    def document(choices: list[Json], echoes: bool = True, **fields: Any) -> str:
        for part in (choices if route == "completions" else [fields]) if echoes else ():
            part["prompt_token_ids"] = prompt
        return dumps(head | {"choices": choices} | fields)

    if not body.get("stream"):
        return document([choice(route, index, ids, asked) for index, ids in enumerate(outputs)], usage=usage)
    events = [
        document([choice(route, index, [token], asked, nth == count - 1, streams=True)], echoes=nth == 0)
        for index, ids in enumerate(outputs)
        for nth, token in enumerate(ids)
    ]
    return "".join(f"data: {event}\n\n" for event in [*events, document([], False, usage=usage), "[DONE]"])


def answer(path: str, body: Json) -> tuple[int, str]:
    if ROUTES.get(path) == "chat" and "top_logprobs" not in body:  # Its tokenizer could not pass the probes of chat.
        return 400, '{"error": {"message": "there is no chat template"}}'
    if path in ROUTES:
        return (200, generated(ROUTES[path], body)) if body else (400, "{}")
    if path == "/tokenize":
        words = body.get("prompt", "").split()
        return 200, json.dumps({"tokens": [zlib.crc32(word.encode()) % 50000 for word in words]})
    pages = {"/health": {}, "/v1/models": {"data": [{"id": "stub", "max_model_len": CONTEXT_LENGTH}]}}
    return (200, json.dumps(pages[path])) if path in pages else (404, "{}")


async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    try:
        while True:
            head = (await reader.readuntil(b"\r\n\r\n")).decode()
            length = int(head.lower().partition("content-length:")[2].partition("\r")[0] or 0)
            status, text = answer(head.split()[1], json.loads(await reader.readexactly(length) or b"{}"))
            writer.write(f"HTTP/1.1 {status} -\r\nContent-Length: {len(text)}\r\n\r\n{text}".encode())
    except (asyncio.IncompleteReadError, ConnectionError):
        writer.close()


async def main() -> None:
    server = await asyncio.start_server(serve, "127.0.0.1", 0, backlog=1024)
    print(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}", flush=True)
    await server.serve_forever()


@contextmanager
def running() -> Iterator[str]:
    """In a process of its own, so that its time and memory are not the suite's. Yields its URL."""
    with subprocess.Popen([sys.executable, __file__], stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout
        try:
            yield process.stdout.readline().strip()
        finally:
            process.terminate()


if __name__ == "__main__":
    asyncio.run(main())
