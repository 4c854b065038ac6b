"""Renews the generated pages of the manual.

usage: python docs/generate.py                           every page that is made from the code alone
       python docs/generate.py PAGE...                   some of them: {pages}
       python docs/generate.py compatibility RUN...      from one whole run for each release, on the same model
"""

import sys
from pathlib import Path

from generators import PAGES, compatibility

from vllm_conformance.results.folder import RunFolder


def write(name: str, text: str) -> None:
    Path(__file__).with_name(f"{name}.md").write_text(text, encoding="utf-8")


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["compatibility", *runs] if runs:
            write("compatibility", compatibility.page([RunFolder(Path(run)).load() for run in runs]))
        case names if set(names) <= PAGES.keys():
            for name in names or PAGES:
                write(name, PAGES[name]())
        case _:
            sys.exit(__doc__.format(pages=", ".join(PAGES)))
