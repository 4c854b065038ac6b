"""What the made-up trainer Acme needs of vLLM, beyond the built-in clauses."""

from hypothesis import strategies as st

from vllm_conformance import (
    GREEDY,
    Completion,
    Phase,
    Request,
    Server,
    Step,
    Steps,
    Target,
    clause,
    expect,
    play,
    words,
)


@clause("acme.never-empty", harm="loud", effect="outputs can be empty, which crashes our loss")
def test_never_empty(completions: list[Completion]) -> None:
    """Every output has at least one token, since our loss divides by its length."""
    for completion in completions:
        expect(completion).at_least("number of tokens", observed=len(completion.token_ids), limit=1)


@st.composite
def paused_rollouts(draw: st.DrawFn, target: Target) -> Steps:
    opener, word = draw(words(target, 2))
    forced = GREEDY | target.confining([word.id]) | {"max_tokens": target.context_length // 2}
    return [Step.begin(Request("generate", [opener.id], forced)), Step.pause("keep"), Step.resume()]


@clause(
    "acme.pause-keeps-rollouts",
    cases=paused_rollouts,
    phase=Phase.DISRUPTIVE,
    harm="silent",
    effect="a pause cuts running rollouts short",
)
def test_a_pause_keeps_rollouts(server: Server, target: Target, case: Steps) -> None:
    """A rollout that is running when we pause the server still gets all its tokens."""
    if replies := play(server, target, case):
        for reply in replies[0]:
            count = sum(len(completion.token_ids) for completion in reply.completions)
            expect(reply).equal("number of tokens", observed=count, expected=reply.request.params["max_tokens"])
