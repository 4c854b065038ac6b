"""A stub that answers at once, with sound replies. It is no vLLM, and shows only how fast the suite itself is.

usage: python benchmarks/stub.py        prints its URL
"""

import asyncio
import json
import math
import random
import zlib
from functools import cache
from typing import Any

CHANCES = {11 + nth: 0.3 * 0.7**nth for nth in range(60)}


@cache
def entry(token: int, alternatives: int) -> str:
    scores = {
        each: {"token_id": each, "logprob": math.log(chance), "rank": each - 10} for each, chance in CHANCES.items()
    }
    listed = [scores[token], *(score for each, score in scores.items() if each != token)]
    return json.dumps(scores[token] | {"top_logprobs": listed[: max(alternatives, 1)]})


def generated(body: dict[str, Any]) -> str:
    params, prompt = body["sampling_params"], body["token_ids"]
    count, temperature = params.get("max_tokens", 1), params.get("temperature", 1)
    allowed = list(CHANCES)[: params.get("top_k") or None] if temperature else [11]
    weights = [CHANCES[each] ** (1 / (temperature or 1)) for each in allowed]
    choices = []
    for index in range(params.get("n", 1)):
        ids = random.choices(allowed, weights, k=count)
        content = ",".join(entry(each, params.get("logprobs", 0)) for each in ids)
        fields = json.dumps({"index": index, "token_ids": ids, "finish_reason": "length", "stop_reason": None})
        choices.append(f'{fields[:-1]}, "logprobs": {{"content": [{content}]}}}}')
    total = count * len(choices)
    usage = {"prompt_tokens": len(prompt), "completion_tokens": total, "total_tokens": len(prompt) + total}
    rest = json.dumps({"request_id": "r", "usage": usage, "prompt_token_ids": prompt})
    return f'{rest[:-1]}, "choices": [{",".join(choices)}]}}'


def answer(path: str, body: dict[str, Any]) -> tuple[int, str]:
    if path == "/inference/v1/generate":
        return (200, generated(body)) if body else (400, "{}")
    if path == "/v1/chat/completions":
        return 400, '{"error": {"message": "there is no chat template"}}'
    pages = {
        "/health": {},
        "/v1/models": {"data": [{"id": "stub", "max_model_len": 1024}]},
        "/tokenize": {"tokens": [zlib.crc32(word.encode()) % 50000 for word in body.get("prompt", "").split()]},
    }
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


if __name__ == "__main__":
    asyncio.run(main())
