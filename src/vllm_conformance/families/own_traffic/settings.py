"""The object of `--sampling`. vLLM ignores a key that it does not know, so each is checked here."""

from collections.abc import Mapping
from difflib import get_close_matches
from typing import Any

from vllm_conformance.errors import ConformanceError
from vllm_conformance.families.own_traffic.prompts import HIDDEN_GRAMMAR, has_a_strict_tool
from vllm_conformance.strategies.parameters import PARAMETERS
from vllm_conformance.wire.sampling import sampling_problem
from vllm_conformance.wire.schemas import first_problem, load

CHAT_ONLY = ("chat_template_kwargs", "tools", "tool_choice", "add_generation_prompt", "continue_final_message")

_JUDGED = PARAMETERS | {"stream", *CHAT_ONLY}
_SPELLINGS = {"max_completion_tokens": "max_tokens", "top_logprobs": "logprobs"}
"""Chat's names for generate's."""
_OF_TRANSFORMERS = {"max_new_tokens": "max_tokens", "num_return_sequences": "n", "eos_token_id": "stop_token_ids"}


def checked_settings(given: Mapping[str, Any]) -> dict[str, Any]:
    """Under generate's names. A null counts as omitted."""
    settings = {name: value for name, value in given.items() if value is not None}
    if isinstance(switch := settings.get("logprobs"), bool):  # Judging needs them in any case.
        del settings["logprobs"]
        settings |= {"top_logprobs": 0} if switch and "top_logprobs" not in settings else {}
    for theirs, ours in _SPELLINGS.items():
        if theirs in settings and settings.setdefault(ours, settings[theirs]) != settings.pop(theirs):
            raise ConformanceError(f"--sampling has both {ours} and {theirs}. Keep one.")
    if unknown := [_unknown(name) for name in settings if name not in _JUDGED]:
        raise ConformanceError("\n".join(unknown))
    _require_valid(settings)
    return settings


def _unknown(name: str) -> str:
    generate = load("generate-request")["properties"]
    if name in {*generate, *generate["sampling_params"]["properties"], *load("chat-request")["properties"]}:
        return f"--sampling cannot take {name!r}: it is no sampling setting under which replies can be judged."
    matches = [_OF_TRANSFORMERS[name]] if name in _OF_TRANSFORMERS else get_close_matches(name.lower(), _JUDGED, n=1)
    hint = "".join(f" Did you mean {match}?" for match in matches)
    return f"--sampling has {name!r}, which vLLM does not know and would ignore.{hint}"


def _require_valid(settings: dict[str, Any]) -> None:
    if cause := sampling_problem(settings):
        raise ConformanceError(f"--sampling: {cause}.")
    of_chat = {name: value for name, value in settings.items() if name in ("stream", *CHAT_ONLY)}
    if problem := first_problem("chat-request", {"messages": [{"role": "user"}], **of_chat}):
        raise ConformanceError(f"--sampling: {problem.path} must be {problem.expected}, not {problem.observed}.")
    for name in ("logprobs", "prompt_logprobs"):
        if settings.get(name, 0) < 0:
            raise ConformanceError(f"--sampling: {name} must be at least 0. A whole vocabulary cannot be judged.")
    if settings.get("tool_choice", "auto") not in ("auto", "none") or has_a_strict_tool(settings.get("tools", ())):
        raise ConformanceError(
            f"--sampling: a strict tool, or a tool_choice other than auto or none, {HIDDEN_GRAMMAR}."
        )
    if settings.get("stream") and "prompt_logprobs" in settings:
        raise ConformanceError("--sampling: a stream has no prompt_logprobs. Keep one of the two.")
