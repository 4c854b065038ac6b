"""Limits and optional parameters that show in a refusal. A parameter that is accepted and then ignored is a fault.

Other probes find a feature absent in other ways: from a missing route, the configuration, `/metrics` or the release.
"""

import re
from dataclasses import dataclass

from vllm_conformance.contract.irrelevant import irrelevant_if
from vllm_conformance.contract.target import CHAT_OPENING, ChatFrame
from vllm_conformance.errors import ConformanceError
from vllm_conformance.probe.vocabulary import Vocabulary
from vllm_conformance.wire.completion import Reply
from vllm_conformance.wire.connection import error_message
from vllm_conformance.wire.losses import with_a_stop
from vllm_conformance.wire.request import NEUTRAL, Request
from vllm_conformance.wire.server import Server

MOST_LOGPROBS = 20
MOST_CHOICES = 4
FEWEST_USEFUL_LOGPROBS = 4

_SAYS = "the server says: "
_NO_STOP_STRINGS = ("tokens-only", "not supported", "unsupported")
_CHECKED_FOR_THEIR_OWN_SAKE = ("chat", "min_p", "n")
"""Clauses use the others as a means too, so without those something else goes unchecked."""
_SHORT_SYSTEM = [{"role": "system", "content": "Hi"}]  # It replaces a template's default, which can be long.


@dataclass(frozen=True)
class Features:
    max_logprobs: int
    max_choices: int
    chat_frame: ChatFrame | None
    absent: dict[str, str]
    replies: list[Reply]


def probe_features(server: Server, vocabulary: Vocabulary, has_tokenizer: bool, may_be_on_a_cpu: bool) -> Features:
    word = vocabulary.words[0]
    base = Request("generate", [word.id], NEUTRAL | {"max_tokens": 1})
    bias = server.send_alone(base.with_params(temperature=0.0, logit_bias={str(word.id): 1.0}))
    if bias.exchange.status in (401, 403, 404):
        # A router answers the first contact itself, so only now does a worker without the route show.
        advice = " From vLLM 0.30 on, it needs --enable-scale-out." * (bias.exchange.status != 401)
        said = server.connection.key.hidden_in(error_message(bias.exchange.response))
        raise ConformanceError(
            with_a_stop(f"The server refuses to generate (HTTP {bias.exchange.status}): {said}") + advice
        )
    speculative = _refusal(bias, "speculative")
    server.greedy_only = bool(speculative) and may_be_on_a_cpu
    logprobs, choices, min_p, stop = server.send(
        [
            base.with_params(logprobs=MOST_LOGPROBS),
            base.with_params(n=MOST_CHOICES),
            base.with_params(min_p=0.1),
            base.with_params(stop=[word.text]),
        ]
    )
    chat_frame, no_chat = _probe_chat(server, vocabulary)
    max_logprobs = _stated_limit(logprobs, r"max allowed: (\d+)", MOST_LOGPROBS)
    one_choice = _refusal(choices, "only n=1", "n must be 1")
    max_choices = 1 if one_choice else _stated_limit(choices, r"max_num_seqs \((\d+)\)", MOST_CHOICES)
    reasons = {
        "chat": no_chat,
        "sampling": "sampling under speculative decoding kills an engine on a CPU" if server.greedy_only else None,
        # shape.parameter-forms reports a frontend that cannot parse it.
        "logit_bias": speculative or _refusal(bias, "expected u32"),
        "min_p": _refusal(min_p, "speculative") or (speculative if server.greedy_only else None),
        "stop_strings": _refusal(stop, *_NO_STOP_STRINGS) if has_tokenizer else "the server runs without a tokenizer",
        "n": one_choice or ("the server runs with --max-num-seqs 1" if max_choices < 2 else None),
        "alternatives": f"the server's --max-logprobs is only {max_logprobs}; raise it to {FEWEST_USEFUL_LOGPROBS}"
        if max_logprobs < FEWEST_USEFUL_LOGPROBS
        else None,
    }
    absent = {
        name: irrelevant_if(name in _CHECKED_FOR_THEIR_OWN_SAKE, _without_the_key(why, server))
        for name, why in reasons.items()
        if why
    }
    return Features(max_logprobs, max_choices, chat_frame, absent, [bias, logprobs, choices, stop])


def _refusal(reply: Reply, *causes: str) -> str | None:
    message = error_message(reply.exchange.response) if reply.exchange.status != 200 else ""
    return _SAYS + message if any(cause in message.lower() for cause in causes) else None


def _without_the_key(reason: str, server: Server) -> str:
    ours, says, theirs = reason.partition(_SAYS)
    return ours + says + server.connection.key.hidden_in(theirs)


def _stated_limit(reply: Reply, pattern: str, asked: int) -> int:
    match = re.search(pattern, reply.exchange.response) if reply.exchange.status == 400 else None
    return int(match[1]) if match else asked


def _probe_chat(server: Server, vocabulary: Vocabulary) -> tuple[ChatFrame | None, str | None]:
    """The frame, or the reason why the server has no chat."""
    words = vocabulary.words[:3]
    user = {"role": "user", "content": CHAT_OPENING + "".join(word.text for word in words)}
    for system in (_SHORT_SYSTEM, []):
        reply = server.send_alone(Request("chat", params={"max_tokens": 1}, messages=[*system, user]))
        prompt = reply.echoed_prompt or []
        for start in range(len(prompt)):
            if prompt[start : start + len(words)] == [word.id for word in words]:
                return ChatFrame(system, prompt[:start], prompt[start + len(words) :]), None
    return None, _refusal(reply, "chat template", "skip_tokenizer_init")
