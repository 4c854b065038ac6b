"""What a scalar with no quotes means in the parts of a contract that no schema types."""

import json
from collections.abc import Iterator
from typing import Literal

from vllm_conformance.yaml_document import Document, Location, dotted
from vllm_conformance.yaml_document.dialect import BOOLEANS, PADDED_NUMBER

Kind = Literal["string", "boolean", "number"]


def settle_scalar(document: Document, location: Location, expected: Kind | None) -> Iterator[str]:
    """Yields a note if `yes` or `no` could be either a word or a boolean there."""
    value, bare = document[location], document.bare(location)
    in_list = isinstance(location[-1], int)
    if not bare or isinstance(value, str):
        return
    if expected == "string":
        document[location] = bare if value is not None or in_list else None
    elif PADDED_NUMBER.fullmatch(bare) and expected != "number":
        document[location] = bare
    elif bare.lower() in BOOLEANS.keys() - {"true", "false"} and expected != "boolean":
        document[location] = bare if in_list else value
        yield (
            f"{dotted(location)}: {bare} is read as {json.dumps(document[location])}. "
            f'Write {json.dumps(value)} for the boolean, or "{bare}" for the word.'
        )
