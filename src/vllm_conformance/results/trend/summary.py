"""A trend as a comment on a pull request, or on a job's page."""

from vllm_conformance.results.comment import Block, Bullets, code, comment, prose
from vllm_conformance.results.outline import harm_label
from vllm_conformance.results.trend import wording
from vllm_conformance.results.trend.history import History
from vllm_conformance.results.trend.series import Series
from vllm_conformance.results.trend.trend import Trend

_MOST_SERIES = 30


def trend_markdown(trend: Trend) -> str:
    blocks: list[Block] = [f"## Trend: {trend.state.upper()}", prose(trend.sentence, 2000)]
    blocks.append(Bullets("", [f"**Left out:** {prose(str(each))}" for each in trend.damaged]))
    for series in trend.series[:_MOST_SERIES]:
        blocks += _series(series, alone=len(trend.series) == 1)
    if rest := trend.series[_MOST_SERIES:]:
        blocks.append(f"The HTML report has {len(rest)} more series.")
    others = [f"{prose(str(each))}" for each in trend.left_out if not each.damaged]
    return comment([*blocks, Bullets(f"Left out: {len(others)}", others, folded=True)])


def _series(series: Series, alone: bool) -> list[Block]:
    heading = f"### {'' if alone else series.state.upper() + ': '}{code(series.name, 100)}"
    facts = prose(" ".join(filter(None, [f"{wording.span(series)}.", wording.gap(series)])), 400)
    lists = [
        Bullets(f"{title}: {len(found)}" * folded, [_fault(each, series) for each in found], folded)
        for title, found, folded in wording.fault_lists(series)
    ]
    changes = [prose(wording.change(each, series)) for each in reversed(series.changes)]
    lists.append(Bullets(f"Changes of the setup: {len(changes)}", changes, folded=True))
    shortfall = prose(wording.shortfall(series), 400)
    return [heading, f"{facts} {shortfall}".strip(), *lists]


def _fault(history: History, series: Series) -> str:
    tags = ", ".join([history.status, *wording.standing(history)])
    what = f"{prose(history.fault.headline, 300)}{prose(wording.breaks(history), 200)}"
    return f"**{tags}** ({harm_label(history.fault.harm)}): {what}. {prose(wording.record(history, series))}"
