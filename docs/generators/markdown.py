"""What the generated pages share."""


def table(header: list[str], rows: list[list[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |" for line in lines)


def joined(parts: list[str]) -> str:
    """A page of these headings, paragraphs and tables."""
    return "\n\n".join(parts) + "\n"


def sentence(words: str) -> str:
    """A name such as vLLM or vllm-router keeps its small letter."""
    return f"{words if words.lower().startswith('vllm') else words[0].upper() + words[1:]}."
