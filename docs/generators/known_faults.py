"""known-faults.md, from `fixtures/known_faults/`."""

from typing import Any

from packaging.specifiers import SpecifierSet

from generators.markdown import joined, sentence, table
from vllm_conformance.judging.known_faults import FILES, OLDEST_RELEASE, SCHEMA, known_fault
from vllm_conformance.results.harm import gravity
from vllm_conformance.yaml_file import load_yaml

INTRODUCTION = """\
# Known faults

These are faults of vLLM and its frontends that the suite recognises. A run reports one as `known` and still passes,
unless you give `--strict` or it breaks a client that you named with `--client`. Read the silent ones for the features
that you use, since they can spoil training data in a run that passes.

A failure counts as known only if the reply shows exactly that fault, on a release and frontend that is listed for it.
So a fixed fault that comes back fails the run. On a server that does not report its version, only the faults that no
release has fixed count as known.

- **Harm** is `silent` (wrong data with no error), `loud` (an error or a crash) or `cosmetic` (nothing that a trainer
  uses changes).
- **Releases** were read from vLLM's source. "Seen on" names those on which a real server showed the fault.
- An **intermittent** fault depends on timing or chance. A comparison of two runs ignores its coming and going.
- "Generate" is the route `/inference/v1/generate`, and "render" and "derender" turn a chat into token ids and back.
- Most workarounds follow from the fault's cause and have not been run on a GPU.

`python docs/generate.py` makes this page from [`fixtures/known_faults/`](../fixtures/known_faults), which also has the
smallest request that shows each fault."""

HEADINGS = {
    "generate": "Generate",
    "sampling": "Sampling",
    "masks": "Sampling masks",
    "streams": "Streams and aborts",
    "chat": "Chat",
    "render": "Render and tokenize",
    "tools": "Tool calls and grammars",
    "weights": "New weights",
    "adapters": "LoRA adapters",
    "refusals": "Refusals",
    "frontends": "The Rust frontend",
    "lethal": "Inputs that kill",
}
"""Of each file, in the page's order."""

OPENINGS = {
    "generate": """\
Model runner V1 is the one that CPU builds use up to vLLM 0.33. From 0.34 on there is only V2.""",
    "frontends": """\
vLLM uses this frontend with `VLLM_USE_RUST_FRONTEND=1`. Its wheel has no source, so the releases are inferred from
0.32.0 and 0.35.0. Behind a router, only the faults whose error message gives the Rust frontend away are recognised.""",
    "lethal": """\
The suite sends these only to a server that it started, or with `--disruptive`. A death counts as known only with the
request, release, device, model runner and flags that its row names. Any other death fails the run. Before vLLM 0.22,
`logprob_token_ids` also kills an engine that has no Triton, so it is never sent there.

The model runner is read from `VLLM_USE_V2_MODEL_RUNNER` where `/server_info` shows it. Otherwise V2 is assumed from
0.34 on a CPU, and from 0.22 on a GPU. The rule for GPUs is unverified.""",
}


def releases(fault: dict[str, Any]) -> str:
    began = next((each.version for each in SpecifierSet(fault["releases"]) if each.operator == ">="), OLDEST_RELEASE)
    fixed_in = known_fault(fault["id"]).fixed_in
    start = f"From {began}. " * (began != OLDEST_RELEASE)
    span = fault.get("outlook") or start + (f"Fixed in {fixed_in}." if fixed_in else "Not fixed." if start else "All.")
    seen = [each.removesuffix(".0") for each in fault.get("seen_on", ()) if "outlook" not in fault]
    return span + f" Seen on {', '.join(seen)}." * bool(seen)


def row(fault: dict[str, Any]) -> list[str]:
    upstream = fault.get("upstream", "")
    said = [
        f"`{fault['id']}`<br>{sentence(fault['title'])}",
        "Intermittent." * fault.get("intermittent", False),
        fault.get("note", ""),
        f"[Upstream issue]({upstream})." if upstream.startswith("https://") else upstream and sentence(upstream),
    ]
    return [" ".join(filter(None, said)), fault["harm"], fault["workaround"], releases(fault)]


def page() -> str:
    parts = [INTRODUCTION]
    for file in sorted(FILES, key=lambda each: list(HEADINGS).index(each.stem)):
        faults = sorted(load_yaml(file, SCHEMA), key=lambda each: gravity(each["harm"]))
        parts += [f"## {HEADINGS[file.stem]}", *filter(None, [OPENINGS.get(file.stem)])]
        parts.append(table(["Fault", "Harm", "Workaround", "Releases"], [*map(row, faults)]))
    return joined(parts)
