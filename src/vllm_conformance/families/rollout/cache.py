"""Sends long prompts to a warm prefix cache, and tells how much of each it served."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from vllm_conformance.checks.conditions import cold, send_warm
from vllm_conformance.checks.template import shared_length
from vllm_conformance.contract.clause import Case
from vllm_conformance.contract.expect import expect
from vllm_conformance.contract.target import Target
from vllm_conformance.families.rollout.rescoring import whole_outputs
from vllm_conformance.wire import metrics
from vllm_conformance.wire.completion import Completion, Reply
from vllm_conformance.wire.request import Request
from vllm_conformance.wire.server import Server


@dataclass(frozen=True)
class Served:
    reply: Reply
    hit: bool
    cached: int | None
    """Of its prompt's tokens, if the server shows that apart from other requests'."""


def send_measured(server: Server, request: Request) -> Served:
    before, reply, after = server.metrics(), server.send_alone(request), server.metrics()
    if reply.cached_tokens is not None:
        return Served(reply, reply.cached_tokens > 0, reply.cached_tokens)
    hits, asked = (int(metrics.rise(before, after, name)) for name in (metrics.CACHE_HITS, metrics.CACHE_QUERIES))
    return Served(reply, hits > 0, hits if asked == len(request.prompt) else None)


def answers_after(server: Server, target: Target, cached: Request, others: Case) -> list[list[Reply]]:
    """For each of the others, its answer with `cached` in the cache, and then with its own blocks there too. One that
    the cache was not seen to serve is left out."""
    server.send_alone(cached)
    answers, earlier = [], [cached]
    for request in (replace(each, cache_salt=cached.cache_salt) for each in others):
        # Lookups end at the first miss, so a hash that forgets earlier blocks shows only once those are cached too.
        head = replace(request, prompt=request.prompt[: -target.block_size]).with_params(max_tokens=1)
        for each in (head, request):
            _expect_only_its_own_prefix(served := send_measured(server, each), earlier)
            earlier.append(each)
        if (again := send_warm(server, [request], cached)) or served.hit:
            answers.append([served.reply, *again])
    return answers


def _expect_only_its_own_prefix(served: Served, earlier: Sequence[Request]) -> None:
    """It counts as a check only when it fails, since a cache that serves nothing would pass it."""
    shared = max(shared_length(served.reply.prompt_ids, each.prompt) for each in earlier)
    if served.cached is not None and served.cached > shared:
        expect(served.reply, where=f"it differs from every earlier prompt by position {shared}").at_most(
            "prompt tokens taken from the cache", observed=served.cached, limit=shared
        )


def converse(server: Server, target: Target, turns: Case) -> list[Completion]:
    """Each turn's prompt is all that came before and its own. There are no outputs if no cache hit showed."""
    salt, hit = cold(turns[0]).cache_salt, False
    so_far: list[int] = []
    outputs: list[Completion] = []
    for turn in turns:
        request = replace(turn, prompt=so_far + turn.prompt, cache_salt=salt)
        if hit or len(so_far) < target.block_size:
            reply = server.send_alone(request)
        else:
            served = send_measured(server, request)
            reply, hit = served.reply, served.hit
        if not (whole := whole_outputs([reply], target)):
            break
        outputs += whole
        so_far = request.prompt + whole[0].token_ids
    return outputs if hit else []
