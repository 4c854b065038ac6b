"""One module for each generated page of the manual."""

from collections.abc import Callable

from generators import api, clauses, formats, known_faults, options

PAGES: dict[str, Callable[[], str]] = {
    "api": api.page,
    "clauses": clauses.page,
    "formats": formats.page,
    "known-faults": known_faults.page,
    "options": options.page,
}
"""The pages that are made from the code alone. The tests check that each is current."""
