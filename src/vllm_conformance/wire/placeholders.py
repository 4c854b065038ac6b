"""Where a rendered body holds its images."""

import statistics
from typing import Any

Body = dict[str, Any]
"""Render's reply, or what a generate request that was made of one has beside its ids."""


def per_image(body: Body, member: str) -> list[Any]:
    return list(((body.get("features") or {}).get(member) or {}).get("image") or ())


def spans_in(body: Body) -> list[range]:
    return [range(each["offset"], each["offset"] + each["length"]) for each in per_image(body, "mm_placeholders")]


def pixel_positions(ids: list[int], span: range) -> list[int]:
    """A span may also hold a model's row and border marks, but the token that stands for pixels is the commonest."""
    inside = ids[span.start : span.stop]
    pixels = statistics.mode(inside) if inside else None
    return [position for position, each in enumerate(inside, span.start) if each == pixels]


def unmasked(body: Body) -> list[range]:
    """The spans that hold marks as well as pixels, and have no `is_embed` to tell them apart."""
    pairs = zip(per_image(body, "mm_placeholders"), spans_in(body), strict=True)
    lacking = (span for placeholder, span in pairs if "is_embed" not in placeholder)
    return [span for span in lacking if len(pixel_positions(body["token_ids"], span)) != len(span)]


def safe_features(body: Body) -> dict[str, Any] | None:
    """An unmasked span kills the engine, so it is narrowed to its pixels. `None` if those are not one run."""
    placeholders, lethal = [], unmasked(body)
    for placeholder, span in zip(per_image(body, "mm_placeholders"), spans_in(body), strict=True):
        pixels = pixel_positions(body["token_ids"], span) if span in lethal else list(span)
        if not pixels or pixels[-1] - pixels[0] >= len(pixels):
            return None
        placeholders.append(placeholder | {"offset": pixels[0], "length": len(pixels)})
    features: dict[str, Any] = body.get("features") or {}
    return features | {"mm_placeholders": features["mm_placeholders"] | {"image": placeholders}} if lethal else features
