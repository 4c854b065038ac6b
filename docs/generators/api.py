"""api.md, from the docstrings of the public names."""

from pathlib import Path
from typing import get_args

import griffe

import vllm_conformance
from generators.markdown import joined, table

SOURCES = Path(__file__).parents[2] / "src"
API = {
    "Declaring a clause": "clause traffic Phase Feature",
    "Checking": "expect Expectation expect_accepted expect_same_answers note not_applicable left_unjudged",
    "Replies": "Reply Completion Position Score Usage Exchange MASKED Reference",
    "Sending": "Server Request Case NEUTRAL GREEDY cold words real_text Step Steps play",
    "The server and its model": "Target Word ModelFacts Tolerance",
    "Auditing saved rollouts": "audit Report Finding ConformanceError",
}
MEMBERS = {
    "Report": "verdict findings problems notes audit",
    "Finding": "clause subject harm effect cause likely_cause rollouts expected observed",
    "Phase": "PARALLEL QUIET DISRUPTIVE INVALID LETHAL",
    "Expectation": "equal at_most at_least that",
    "Reply": "request exchange readable answer completions only prompt_ids prompt_positions usage cached_tokens"
    " document",
    "Completion": "request params index prompt_ids token_ids finish_reason stop_reason logprobs positions text"
    " routed_experts",
    "Position": "own alternatives best_first by_token",
    "Exchange": "id sender path request status response seconds",
    "Reference": "outputs prompts tolerance",
    "Server": "send send_alone complete counter",
    "Request": "route prompt params messages cache_salt extra headers to with_params with_extra streamed",
    "Step": "send begin land pause resume sleep wake_up reset_cache update",
    "Target": "version is_at_least has context_length block_size max_logprobs max_choices mode model eos_ids tolerance"
    " routes words text_ids chat saying confining",
    "ModelFacts": "vocab_size tokenizer_size eos_id eos_ids special_ids dtype moe sampling_defaults experts",
    "Tolerance": "noise token sequence mean bias slack single_tokens_count",
}
"""What a clause's author may use of each class. One that is not here shows all its fields."""


def signature(thing: griffe.Object | griffe.Alias) -> str:
    if not thing.is_function:
        annotation = getattr(thing, "annotation", None)
        return f"{thing.name}: {annotation}" if annotation else thing.name
    assert isinstance(thing, griffe.Function)
    parts: list[str] = []
    for each in (each for each in thing.parameters if each.name not in ("self", "cls", "draw")):
        stars = {"variadic positional": "*", "variadic keyword": "**"}.get(each.kind.value if each.kind else "", "")
        if each.kind == griffe.ParameterKind.keyword_only and not any(part.startswith("*") for part in parts):
            parts.append("*")
        parts.append(stars + each.name + (f"={each.default}" if each.default and not stars else ""))
    drawn = "draw" in thing.parameters  # Hypothesis supplies it, and makes a strategy of the function.
    return f"{thing.name}({', '.join(parts)}) -> {f'st.SearchStrategy[{thing.returns}]' if drawn else thing.returns}"


def described(thing: griffe.Object | griffe.Alias) -> str:
    return thing.docstring.value if thing.docstring else ""


def api_entry(thing: griffe.Object) -> list[str]:
    parts = [f"### {thing.name}", *[f"`{signature(thing)}`"] * thing.is_function, described(thing)]
    if thing.name == "Feature":
        parts.append(", ".join(f"`{each}`" for each in get_args(vllm_conformance.Feature)) + ".")
    if thing.is_class and thing.attributes:
        names = MEMBERS.get(thing.name, "").split() or list(thing.attributes)
        rows = [[f"`{signature(thing[name])}`", " ".join(described(thing[name]).split())] for name in names]
        parts.append(table(["Member", "Meaning"], rows))
    return parts


def page() -> str:
    package = griffe.load("vllm_conformance", search_paths=[SOURCES])
    parts = [
        "# Python API",
        "These names let you write clauses of your own, and audit saved rollouts from Python. Start with the example\n"
        "in [Your own clauses](own-clauses.md), and look details up here. Import each name from `vllm_conformance`\n"
        "itself, since the modules below it may move.",
        "A *clause* is one rule that a server must keep, and a *finding* reports one way in which it was broken. A\n"
        "*scenario* is a clause that sends its own requests, one *case* at a time. A *reply rule* sends nothing, and\n"
        "checks the replies to the run's other requests. The *target* holds what is known about the server, and the\n"
        "*reference* is the same model, run in transformers.",
        "`python docs/generate.py` makes this page from the docstrings.",
    ]
    for heading, names in API.items():
        parts += [f"## {heading}", *(part for name in names.split() for part in api_entry(package[name].final_target))]
    return joined(parts)
