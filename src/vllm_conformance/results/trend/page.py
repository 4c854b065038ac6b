"""A trend as one HTML file that runs nothing and fetches nothing."""

from vllm_conformance.results.html import page
from vllm_conformance.results.trend import grid, plot, wording
from vllm_conformance.results.trend.trend import Trend


def trend_html(trend: Trend) -> str:
    return page("trend.html", ["trend.css"], trend=trend, grid=grid, plot=plot, wording=wording)
