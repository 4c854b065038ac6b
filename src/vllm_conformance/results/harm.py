"""What a fault does to a user."""

from typing import Literal

Harm = Literal["silent", "loud", "cosmetic"]

HARMS: dict[Harm, str] = {
    "silent": "silently wrong data",
    "loud": "a loud failure",
    "cosmetic": "cosmetic",
}
"""The gravest first, each with the words that the views use."""


def gravity(harm: Harm | None) -> int:
    """For sorting, the gravest first. Where no harm is stated it may be the worst, so it is not put last."""
    return ["silent", None, "loud", "cosmetic"].index(harm)
