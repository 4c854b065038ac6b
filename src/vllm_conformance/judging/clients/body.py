"""The body of a contract's call: its placeholders, and which of its fields hold text."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from difflib import get_close_matches
from typing import Any, NamedTuple

from vllm_conformance.contract.target import Target
from vllm_conformance.judging.clients.references import JOIN, is_join, joined, reference_of
from vllm_conformance.judging.clients.scalars import Kind, settle_scalar
from vllm_conformance.yaml_document import Document, Location, dotted


class Placeholder(NamedTuple):
    meaning: str
    value: Callable[[Target], Any]


PLACEHOLDERS = {
    "$prompt": Placeholder("Four token ids of ordinary text.", lambda target: target.text_ids[:4]),
    "$stop_id": Placeholder("One token id.", lambda target: target.words[0].id),
    "$overlong_text": Placeholder(
        "A text that is longer than the context.", lambda target: target.words[0].text * (target.context_length + 1)
    ),
}
_VARIABLE = re.compile(r"\$[{(]?\s*([A-Za-z_][\w-]*)\s*[})]?")

# By the keys from the body down, joined by dots, with [] for the items of a list.
_FIELDS: dict[Kind, re.Pattern[str]] = {
    "string": re.compile(
        r"""(sampling_params\.)?(
            (stop|bad_words|guided_choice|structured_outputs\.choice)(\[\])?
            | (guided_|structured_outputs\.)(regex|grammar)
        )
        | prompt | input | instructions | suffix | model | user | cache_salt | (request|session)_id
        | chat_template | reasoning_effort
        | (messages|input)\[\]\.(role|name|content|content\[\]\.text|reasoning|reasoning_content|tool_call_id)
        | (messages\[\]\.tool_calls\[\]|tools\[\]|tool_choice)(\.function)?\.(id|name|description)""",
        re.VERBOSE,
    ),
    "boolean": re.compile(
        r"""(.*\.)?(
            (add|continue|continuous|disable|enable|ignore|include|is|prevent|return|skip|use)_\w+
            | echo | stream | store | strict | logprobs | detokenize | thinking | json_object | early_stopping
            | parallel_tool_calls | spaces_between_special_tokens | additionalProperties | uniqueItems
        )""",
        re.VERBOSE,
    ),
    "number": re.compile(
        r"""(.*\.)?(
            \w*(tokens|ids|logprobs|penalty) | prompt | n | seed | temperature | top_[kp] | min_p | priority
            | logit_bias\.\d+
        )(\[\])*""",
        re.VERBOSE,
    ),
}


def filled(value: Any, target: Target, earlier: Mapping[str, Any] = {}, in_list: bool = False) -> Any:
    """`earlier` has the replies by their calls' names. What is taken from one is never searched for placeholders."""
    if reference := reference_of(value):
        return reference.value(earlier, may_be_null=not in_list)
    if is_join(value):
        return joined(filled(value[JOIN], target, earlier))
    if isinstance(value, dict):
        return {key: filled(member, target, earlier) for key, member in value.items()}
    if isinstance(value, list):
        return [filled(member, target, earlier, in_list=True) for member in value]
    return PLACEHOLDERS[value].value(target) if isinstance(value, str) and value in PLACEHOLDERS else value


def settle_body(document: Document, body: Location, is_refused: bool) -> Iterator[str]:
    """A call that is meant to be refused may put a JSON number or boolean where text belongs."""
    for location, value in document.walk(body):
        if (bare := document.bare(location)) and not (is_refused and bare == json.dumps(value)):
            yield from settle_scalar(document, location, next(_kinds(location[len(body) :]), None))


def _kinds(keys: Location) -> Iterator[Kind]:
    path = "".join("[]" if isinstance(key, int) else f".{key}" for key in keys).removeprefix(".")
    # A part of a join is an item of the field, or else of the same kind as the field.
    paths = (path.replace(f".{JOIN}", ""), path.replace(f".{JOIN}[]", ""))
    return (kind for each in paths for kind, fields in _FIELDS.items() if fields.fullmatch(each))


def check_placeholders(document: Document, call: Location) -> Iterator[str]:
    """Refuses a whole value that looks like a placeholder and would be used as it stands. Text gets a note."""
    for location, value in document.walk(call):
        keys = location[len(call) :]
        if not keys or (keys[0] == "reads" and not {"const", "enum"} & set(keys)):
            continue
        in_body = keys[0] == "body"
        if isinstance(key := keys[-1], str) and _resembled(key):
            raise document.error(location, "a placeholder is not filled in as a key.")
        if not isinstance(value, str) or (in_body and value in PLACEHOLDERS):
            continue
        if meant := _resembled(value):
            raise document.error(
                location, f"{value!r:.60} is not filled in. Only {meant}, spelt so and as a whole value of `body`, is."
            )
        takes_ids = in_body and location[-1] != "prompt" and "number" in _kinds(keys[1:])
        if _VARIABLE.fullmatch(value) and (document.bare(location) or takes_ids):
            raise document.error(
                location, f"{value} is no placeholder; there are {', '.join(PLACEHOLDERS)}. Put text in quotes."
            )
        for word in _VARIABLE.finditer(value):
            if f"${word[1].lower()}" in PLACEHOLDERS:
                yield f"{dotted(location)}: {word[0].strip()} stays as it is, since only a whole value is filled in."


def _resembled(text: str) -> str | None:
    """The placeholder that the text, as a whole, is or misspells."""
    whole = _VARIABLE.fullmatch(text.strip())
    return next(iter(get_close_matches(f"${whole[1].lower()}", PLACEHOLDERS, n=1, cutoff=0.8)), None) if whole else None
