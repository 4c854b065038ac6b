"""The mistakes that can be seen in a clause before it runs."""

import inspect
import re
from collections.abc import Container, Iterable, Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import get_args

from vllm_conformance.contract.clause import Clause, Declaration
from vllm_conformance.contract.target import Feature
from vllm_conformance.errors import ConformanceError
from vllm_conformance.judging.watch import VIEWS, Body, arguments_of
from vllm_conformance.results.harm import Harm

_ID = re.compile(r"[a-z0-9][a-z0-9_-]*(\.[a-z0-9_-]+)+")
_LONGEST_ID = 100  # It names files.
_SENDING = {"server", "case"}
GIVEN = {*VIEWS, *_SENDING, "target", "reference"}


def require_distinct(declarations: Iterable[Declaration]) -> None:
    """One that several files import is still one clause."""
    seen: dict[str, Declaration] = {}
    for each in declarations:
        if (first := seen.setdefault(each.clause.id, each)).identity != each.identity:
            raise ConformanceError(f"{each.place}: the id {each.clause.id} is taken already, by {first.place}.")


def require_none_lost(declared: Iterable[Declaration], files: Container[Path], found: Iterable[Declaration]) -> None:
    """A clause that one of `files` declared and that was then not found would make a pass that checked nothing."""
    identities = {each.identity for each in found}
    for each in declared:
        if each.site.file in files and each.identity not in identities:
            raise ConformanceError(
                f"{each.place}: {each.clause.id} would never run. "
                "Each clause needs a function of its own, at the top level of its file, with a name of its own."
            )


def require_sound(declaration: Declaration) -> None:
    clause, body = declaration.clause, declaration.body
    if problem := _wrong_with_the_mark(clause) or _wrong_with_the_harm(clause) or _wrong_with_the_body(clause, body):
        raise ConformanceError(f"{declaration.place}: {clause.id}: {problem}")


def _wrong_with_the_mark(clause: Clause) -> str | None:
    if not _ID.fullmatch(clause.id) or len(clause.id) > _LONGEST_ID:
        return (
            f"an id is a family and a name in lower case, such as acme.no-padding, of up to {_LONGEST_ID} characters."
        )
    if clause.family == "client" or (clause.family == "traffic" and clause.judges):
        return f"the family `{clause.family}` is reserved. Choose another."
    if not clause.rule:
        return "it has no docstring. The docstring is the rule that reports show."
    for unknown in (need for need in clause.needs if need not in get_args(Feature)):
        hint = "".join(f" Did you mean {match}?" for match in get_close_matches(str(unknown), get_args(Feature), n=1))
        return f'`needs` takes a list of features, such as ["chat"], and {unknown!r} is none.{hint}'
    if not (clause.cases is None or callable(clause.cases)):
        return "`cases` takes a function from the target to a strategy, such as `lambda target: st.just([request])`."
    return None


def _wrong_with_the_harm(clause: Clause) -> str | None:
    others = clause.harm_by_subject
    if not (
        isinstance(others, Mapping) and all(isinstance(each, tuple) and len(each) == 2 for each in others.values())
    ):
        return '`harm_by_subject` takes a harm and an effect for each subject: {"usage": ("cosmetic", "usage is off")}.'
    for harm, effect in [(clause.harm, clause.effect), *others.values()]:
        if harm not in (None, *get_args(Harm)):
            return f'`harm` is "silent", "loud" or "cosmetic", not {harm!r}.'
        if effect is not None and not (isinstance(effect, str) and effect.strip() and effect.isprintable()):
            return f'`effect` takes a few words on one line, such as "outputs run past their stop id", not {effect!r}.'
    return None


def _wrong_with_the_body(clause: Clause, body: Body) -> str | None:
    names = arguments_of(body)
    for name in sorted(GIVEN & inspect.signature(body).parameters.keys() - names):
        return f"the argument `{name}` would keep its default. Remove the default, and the run gives it a value."
    if inspect.iscoroutinefunction(body) or inspect.isgeneratorfunction(body) or inspect.isasyncgenfunction(body):
        return "its body would never run. A clause is a plain function, with no `async` and no `yield`."
    if clause.cases and (not names >= _SENDING or names & {*VIEWS, "reference"}):
        return "a clause with `cases` takes `server` and `case`, may take `target`, and judges its own replies."
    if not clause.cases and (names & _SENDING or not names & {*VIEWS, "reference"}):
        return f"a clause without `cases` sends nothing. It takes {', '.join(VIEWS)} or reference, and may take target."
    if "reference" in names and "reference" not in clause.needs:
        return 'it takes `reference`, so it must say needs=["reference"].'
    return None
