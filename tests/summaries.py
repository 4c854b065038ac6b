"""summary.md as a reader sees it."""

import re

from markdown_it import MarkdownIt

_MARKDOWN = MarkdownIt("commonmark").enable(["table", "strikethrough"])
_OUR_HTML = r"<details><summary>[\w ,:]+</summary>\n|</details>\n"
_GITHUB_WOULD_LINK = r"[@#$]|://|www\.|:[\w+-]+:|(?i:\bgh-\d)|\b[\da-f]{7,40}\b"


def as_read(summary):
    """One line for each block. It fails if anything but our own layout would be more than text."""
    assert summary.encode().decode().replace("\n", "").isprintable()
    lines = []
    for token in _MARKDOWN.parse(summary):
        kind = token.type.removesuffix("_open").removesuffix("_close")
        assert kind in {"heading", "paragraph", "bullet_list", "list_item", "inline", "html_block"}
        assert token.level <= 3, "a list inside a list"
        if kind == "html_block":
            assert re.fullmatch(_OUR_HTML, token.content)
            lines.append(token.content.strip())
        elif parts := token.children:
            assert {each.type for each in parts} <= {"text", "code_inline", "strong_open", "strong_close"}
            assert not re.search(_GITHUB_WOULD_LINK, " ".join(each.content for each in parts if each.type == "text"))
            lines.append("".join(each.content for each in parts))
    return "\n".join(lines)
