"""Whether the weights that `score` is given may stand in for those that the run was made with."""

from dataclasses import dataclass, replace
from typing import Any, Self

import msgspec

from vllm_conformance.errors import ConformanceError
from vllm_conformance.results.report import Report
from vllm_conformance.servers.catalog import ModelEntry, load_catalog
from vllm_conformance.servers.weights import Fingerprint, fingerprint


@dataclass(frozen=True)
class StandIn:
    source: str
    own: str | None
    """The source of the run's own model, if it had one."""
    same: bool | None
    """`None` where there is no telling."""
    failed_with: list[str]
    """The sources against which an earlier pass has failed."""

    @classmethod
    def of(cls, entry: ModelEntry, report: Report, failed: bool) -> Self:
        """`failed` says whether the report's present reference pass has."""
        model = report.settings.get("model") or {}
        own, failed_with = model.get("source"), list(report.reference.get("failed_with", ()))
        # Passes by 0.1.0, and the run's own, list nothing.
        if failed and not failed_with and (last := report.reference.get("model", own)):
            failed_with.append(last)
        return cls(entry.source, own, _is_the_same(entry, report) if own else None, failed_with)

    def account(self, fails: bool) -> dict[str, Any]:
        """What the report says of these weights. It raises if their passing would be taken for the run's."""
        if not (fails or self.same or self.own is None):
            self._require_no_other()
        source = self.own if self.same else self.source
        failed_with = [each for each in self.failed_with if each != source] + [source] * fails
        return {"same_weights": self.same, "failed_with": failed_with}

    def _require_no_other(self) -> None:
        if self.same is False:
            cause = f"that holds other weights than {self.own} did when the run was made"
        elif self.own in self.failed_with:
            cause = f"they failed against the run's model, {self.own}, and nothing shows that the two are the same"
        else:
            return
        raise ConformanceError(
            f"The logprobs fit {self.source}, but {cause}. The report stays as it was. "
            "If those are the weights that the server should have, make a new run with them as --model."
        )


def _is_the_same(entry: ModelEntry, report: Report) -> bool | None:
    model, recorded = report.settings["model"], report.settings.get("weights")
    named_alike = (entry.source, entry.revision) == (model["source"], model["revision"])
    if named_alike and (entry.on_hub or (not recorded and (entry.name == model["name"] or not entry.miniature))):
        return True
    given = fingerprint(entry)
    own = msgspec.convert(recorded, Fingerprint) if recorded else _as_it_is_now(model)
    if given and own and given.tensors != own.tensors:
        return False
    # Another release of transformers writes the same configuration in other words.
    return True if given and given == own else None


def _as_it_is_now(model: dict[str, Any]) -> Fingerprint | None:
    listed = load_catalog().get(model["name"].lower())
    entry = listed if listed and listed.source == model["source"] else ModelEntry(model["name"], model["source"])
    return fingerprint(replace(entry, revision=model["revision"]))
