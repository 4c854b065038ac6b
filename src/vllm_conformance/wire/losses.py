"""What is said when a server is gone or gives no answer. Other code tells these messages by their first words."""

from vllm_conformance.wire.exchange import BROKE_OFF

LOSSES = DIED, STOPPED_ANSWERING, HANGS = "The server died", "The server stopped answering", "The server hangs"
"""How the message begins when a server is gone. Stored runs have these words too, so they stay."""

_STATES = {DIED: "dead", STOPPED_ANSWERING: "no longer answering", HANGS: "hung"}


def with_a_stop(text: str) -> str:
    """For a sentence that ends in a server's own words, which may bring their punctuation."""
    text = text.rstrip(" :;,")
    return text if text.endswith((".", "!", "?")) else f"{text}."


def got(asker: object, answer: object) -> str:
    """One sentence."""
    return with_a_stop(f"{asker} got {str(answer).replace(BROKE_OFF, 'an answer that broke off', 1)}")


def state_after(loss: str) -> str | None:
    """A word for a finding, if the message is one of `LOSSES`."""
    return next((state for opening, state in _STATES.items() if loss.startswith(opening)), None)


def signs_of(loss: str) -> str:
    """The sentences after the opening."""
    opening = next(filter(loss.startswith, LOSSES), "")
    return loss.removeprefix(opening).lstrip(".: ")
