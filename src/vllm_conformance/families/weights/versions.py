"""Whether the labels that a trainer gives its weights come back, on the right tokens."""

from typing import Any

from vllm_conformance.checks.endings import expect_accepted
from vllm_conformance.checks.steps import staged
from vllm_conformance.contract.expect import expect, left_unjudged, not_applicable, note
from vllm_conformance.contract.target import Target
from vllm_conformance.families.weights.pauses import HELD_BACK
from vllm_conformance.wire import control
from vllm_conformance.wire.completion import Reply
from vllm_conformance.wire.server import Server
from vllm_conformance.wire.steps import Steps


def expect_labels_on_their_tokens(server: Server, target: Target, case: Steps) -> None:
    if target.updating.holds_tokens_back:
        return not_applicable(HELD_BACK)
    with staged(server, target, case) as stage:
        if stage is None:
            return None
        labels = [server.custody.version]
        for step, replies in stage.replies_by_step(case):
            if step.action == "update":
                labels.append(step.arguments["version"])
                shown = server.send_alone(control.WEIGHT_INFO)
                observed = shown.document.get("weight_version")
                if not expect(shown, replies[-1]).equal("weight_version", observed=observed, expected=labels[-1]):
                    break
            elif step.action in ("send", "land"):
                first = -2 if step.action == "land" else -1
                if not all(_expect_spans(reply, labels[first:], target) for reply in replies):
                    break
    return None


def _expect_spans(reply: Reply, labels: list[str | None], target: Target) -> bool:
    """`labels` are those that were set while it could have run."""
    if (reply.exchange.status != 200 and not expect_accepted(reply)) or reply.only is None:
        return False
    if (observed := _spans_in(reply)) is None and not (target.is_at_least("0.32") and target.frontend == "python"):
        note("Replies have no weight_versions, which takes 0.32, so only the label of /weight_info was checked.")
        return True
    starts = [span.start for span in reply.exchange.policies]
    if len(starts) < len(labels):  # It had ended before the pause.
        left_unjudged("generate")
        return False
    ends = [*starts[1:], len(reply.only.token_ids)]
    due = [
        {"version": label, "start": start, "end": end} for label, start, end in zip(labels, starts, ends, strict=True)
    ]
    return expect(reply).equal("weight_versions", observed=observed, expected=due)


def _spans_in(reply: Reply) -> Any:
    """A stream has them in its last chunk."""
    choices = reply.stream.pieces.get(0, []) if reply.stream else reply.document["choices"]
    return next((each["weight_versions"] for each in reversed(choices) if each.get("weight_versions")), None)
