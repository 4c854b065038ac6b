"""Loads the suites: ours, and the files that `--suite` names."""

import itertools
import os
import sys
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache
from importlib import invalidate_caches
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import FunctionType, ModuleType
from unittest.mock import patch

from vllm_conformance.contract.clause import DECLARATIONS, Clause, Declaration, declared_by, in_listing_order
from vllm_conformance.errors import ConformanceError
from vllm_conformance.judging.watch import Body
from vllm_conformance.resources import SUITES
from vllm_conformance.runner.declarations import require_distinct, require_none_lost, require_sound

MOST_FILES = 1000

_packages = (f"vllm_conformance_suite_{nth}" for nth in itertools.count())
_latest_imports = ExitStack()


@dataclass(frozen=True)
class Suite:
    """A file or a folder of clauses, loaded."""

    path: Path
    modules: dict[Path, ModuleType]
    files: list[Path]
    """All that it needs on another machine: a folder's files, or a file and the neighbours that it imports."""

    @property
    def root(self) -> Path:
        return _root(self.path)

    @property
    def declarations(self) -> list[Declaration]:
        members = (member for module in self.modules.values() for member in vars(module).values())
        found = (
            (declared_by(getattr(each, "pytestmark", ())), each) for each in members if isinstance(each, FunctionType)
        )
        return [Declaration(clause, body) for clause, body in found if clause]


@cache
def our_suite() -> Suite:
    files = sorted(SUITES.glob("test_*.py"))
    package = _package(SUITES)
    return Suite(SUITES, {file: _module(package, SUITES, file) for file in files}, files)


def load_suites(paths: Sequence[Path]) -> list[Suite]:
    """The user's own. Whatever is wrong with one is said now, before a server is started."""
    suites = [_load(path) for path in dict.fromkeys(path.expanduser().resolve() for path in paths)]
    if suites:
        require_distinct(each for suite in (our_suite(), *suites) for each in suite.declarations)
    return suites


def _load(path: Path) -> Suite:
    if not path.exists():
        raise ConformanceError(f"--suite {path} does not exist.")
    if not (path.is_dir() or (path.is_file() and is_python(path))):
        raise ConformanceError(f"--suite {path} is neither a .py file nor a folder.")
    root, files = _root(path), _files_in(path) if path.is_dir() else [path]
    sources = [file for file in files if file == path or (is_python(file) and file.name != "conftest.py")]

    # Its neighbours can be imported by name. Those of an earlier suite are forgotten, since they may share a name.
    _latest_imports.close()
    package, declared_before, imported_before = _package(root), len(DECLARATIONS), set(sys.modules)
    sys.path.append(str(root))
    _latest_imports.callback(sys.path.remove, str(root))
    invalidate_caches()
    try:
        with patch.object(sys, "dont_write_bytecode", True):
            modules = {file: _own_module(package, root, file) for file in sources}
    finally:
        neighbours = dict(_neighbours(set(sys.modules) - imported_before, package, root))
        for name in neighbours:
            _latest_imports.callback(sys.modules.pop, name, None)

    suite = Suite(path, modules, sorted({*files, *neighbours.values()}))
    _require_whole(suite, DECLARATIONS[declared_before:])
    return suite


def _root(path: Path) -> Path:
    return path if path.is_dir() else path.parent


def _files_in(folder: Path) -> list[Path]:
    def refuse(error: OSError) -> None:
        raise ConformanceError(f"Cannot read {error.filename}: {error.strerror}.")

    files = []
    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        folders[:] = [name for name in folders if not name.startswith((".", "__pycache__"))]
        files += [Path(parent, name) for name in names if not name.startswith(".")]
        if len(files) > MOST_FILES:
            raise ConformanceError(
                f"--suite {folder} holds more than {MOST_FILES:,} files. Give your clauses a folder of their own."
            )
    return sorted(files)


def is_python(file: Path) -> bool:
    return file.suffix.lower() == ".py"


def _package(root: Path) -> str:
    """A parent for a suite's modules, so that their names clash with nothing and relative imports work."""
    spec = ModuleSpec(next(_packages), None, is_package=True)
    spec.submodule_search_locations = [str(root)]
    sys.modules[spec.name] = module_from_spec(spec)
    return spec.name


def _module(package: str, root: Path, file: Path) -> ModuleType:
    parts = [part.replace(".", "_") for part in file.relative_to(root).with_suffix("").parts]
    name = ".".join([package, *parts]).removesuffix(".__init__")
    spec = spec_from_file_location(name, file, loader=SourceFileLoader(name, str(file)))
    assert spec and spec.loader
    module = sys.modules[spec.name] = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _own_module(package: str, root: Path, file: Path) -> ModuleType:
    try:
        return _module(package, root, file)
    except KeyboardInterrupt:
        raise
    except BaseException as error:  # sys.exit() and pytest.skip() too
        frames = [(each.filename, each.lineno) for each in traceback.extract_tb(error.__traceback__)]
        frames += [(error.filename or "", error.lineno)] if isinstance(error, SyntaxError) else []
        lines = [line for name, line in frames if name == str(file) and line]
        place = f"{file}, line {lines[-1]}" if lines else file
        said = error.msg if isinstance(error, SyntaxError) and error.filename == str(file) else error
        raise ConformanceError(f"{place}: this suite cannot be loaded ({type(error).__name__}: {said}).") from error


def _neighbours(names: set[str], package: str, root: Path) -> Iterator[tuple[str, Path]]:
    """Those modules that lie in `root` under their own name, and not in some environment below it."""
    for name in names:
        file, top = getattr(sys.modules[name], "__file__", None), name.removeprefix(f"{package}.").partition(".")[0]
        if file and (Path(file) == root / f"{top}.py" or Path(file).is_relative_to(root / top)):
            yield name, Path(file)


def _require_whole(suite: Suite, declared: Sequence[Declaration]) -> None:
    found = suite.declarations
    require_none_lost(declared, suite.modules, found)
    for each in found:
        require_sound(each)
    if not any(each.clause.judges for each in found):
        raise ConformanceError(f'--suite {suite.path} declares no clause. Mark a function with @clause("family.name").')


def _bodies(own: Sequence[Suite]) -> Mapping[Clause, Body]:
    distinct = {each.clause.id: each for suite in (our_suite(), *own) for each in suite.declarations}
    return {each.clause: each.body for each in distinct.values()}


def clause_bodies(own: Sequence[Suite] = ()) -> dict[Clause, Body]:
    return {clause: body for clause, body in _bodies(own).items() if clause.judges}


def all_traffic(own: Sequence[Suite] = ()) -> list[Clause]:
    return [clause for clause in _bodies(own) if not clause.judges]


def all_clauses(own: Sequence[Suite] = ()) -> list[Clause]:
    return in_listing_order(clause_bodies(own))
