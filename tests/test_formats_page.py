"""formats.md leaves out nothing that the code reads or writes."""

import json
import re

import pytest

from vllm_conformance.resources import DATA_ROOT
from vllm_conformance.results.folder import CONTENTS, REPORTS, RunFolder

PAGE = (DATA_ROOT / "docs" / "formats.md").read_text()


def test_every_key_has_a_meaning():
    assert re.findall(r"^\| (\S+) \| (?:Required\. )?(?: One of .*)? \|$", PAGE, re.MULTILINE) == []


def test_every_file_of_a_run_folder_is_described(tmp_path):
    folder = RunFolder(tmp_path)
    folder.halt("why")
    folder.keep_traceback("how")
    named = [folder.exchanges, folder.server_log, folder.target, folder.cases, folder.recalled, folder.surface]
    names = {path.name for path in (*named, folder.contracts, *tmp_path.iterdir())}
    assert {*names, *REPORTS, "requests"} == CONTENTS.keys()


def test_the_example_validates_a_reply_without_this_tool(monkeypatch):
    example = re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1]
    reply = '{"request_id": "r", "choices": [{"index": 0, "finish_reason": "length", "token_ids": [7]}]}'
    monkeypatch.chdir(DATA_ROOT)
    exec(example, {"reply": json.loads(reply)})
    with pytest.raises(ValueError, match="seven"):
        exec(example, {"reply": json.loads(reply.replace("7", '"seven"'))})


def test_messages_point_to_pages_that_exist():
    texts = (path.read_text() for path in (DATA_ROOT / "src").rglob("*.py"))
    pages = {page for text in texts for page in re.findall(r"docs/[\w-]+\.md", text)}
    assert "docs/formats.md" in pages
    assert [page for page in pages if not (DATA_ROOT / page).exists()] == []
