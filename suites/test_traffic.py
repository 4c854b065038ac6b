"""Traffic for the reply rules. It has no outcome of its own, and runs whenever a reply rule is selected."""

from itertools import groupby

from hypothesis import strategies as st

from vllm_conformance import Case, Server, Steps, Target, traffic
from vllm_conformance.checks.distribution import ENOUGH_INFORMATION, pools
from vllm_conformance.families import traffic as batches
from vllm_conformance.families.sampling import paths
from vllm_conformance.strategies.forced_chats import counted
from vllm_conformance.strategies.streaming import half_streamed

MOST_TOP_UPS = 20


@traffic("long-sequences", cases=half_streamed(batches.long_sequences), tokens=100)
def test_long_sequences(server: Server, case: Case) -> None:
    """A long output, and one that ends the context."""
    server.send(case)


@traffic("plain-samples", cases=half_streamed(batches.plain_samples), tokens=100, only_for="sampling.distribution")
def test_plain_samples(server: Server, target: Target, case: Case) -> None:
    """Unfiltered samples, until they would show a temperature that is wrong by a fifth."""
    top_up = [request.with_params(n=None) for request in case if request.route == "generate"]
    samples = server.complete(case)
    for _ in range(MOST_TOP_UPS if target.has("sampling") else 0):
        pool = pools(samples, target).get("generate at temperature 1")
        if pool is None or pool.information >= ENOUGH_INFORMATION:
            break
        # One wide batch costs the server far less than several narrow ones.
        samples += server.complete(top_up * (3 if pool.information < ENOUGH_INFORMATION / 2 else 1))


@traffic("mixed", cases=half_streamed(batches.mixed), tokens=300)
def test_mixed(server: Server, case: Case) -> None:
    """Every kind of prompt, with valid combinations of every sampling parameter."""
    server.send(case)


@traffic("filtered", cases=half_streamed(batches.filtered), tokens=150)
def test_filtered(server: Server, case: Case) -> None:
    """Hot sampling under each filter, with many alternatives."""
    server.send(case)


@traffic("only-filtered", cases=half_streamed(batches.only_filtered), tokens=150, quiet=True)
def test_only_filtered(server: Server, case: Case) -> None:
    """A batch for each of top-k, top-p and both. With no seeded or greedy request beside them, a GPU has a sampler for
    each."""
    for _, batch in groupby(case, lambda request: (request.params["top_k"] > 0, request.params["top_p"] < 1)):
        server.send(list(batch))


@traffic("only-greedy", cases=batches.only_greedy, tokens=30, quiet=True)
def test_only_greedy(server: Server, case: Case) -> None:
    """A batch with no random draw in it, for which the engine skips its sampler."""
    server.send(case)


@traffic("choices", cases=half_streamed(batches.ragged_choices), tokens=50)
def test_choices(server: Server, case: Case) -> None:
    """Several choices that end at different steps."""
    server.send(case)


@traffic("block-edges", cases=batches.block_edges, tokens=200)
def test_block_edges(server: Server, case: Case) -> None:
    """Prompts that end around the edge of a KV block."""
    server.send(case)


@traffic("masked", cases=batches.masked, tokens=20, quiet=True)
def test_masked(server: Server, case: Case) -> None:
    """Requests with `allowed_token_ids`, each alone, since some releases let a mask leak."""
    for request in case:
        server.send_alone(request)


@traffic("chat-alone", cases=counted, tokens=100, uses_generate=False)
def test_chat_alone(server: Server, target: Target, case: Case) -> None:
    """Chats, for a server that can take none of the other traffic."""
    if not target.has("generate"):
        server.send(case)


@traffic("fixed-texts", cases=batches.fixed_texts)
def test_fixed_texts(server: Server, case: Case) -> None:
    """Prompts that every run scores."""
    server.send(case)


@traffic("shaped-samples", cases=half_streamed(batches.shaped_samples), tokens=100, only_for="sampling.distribution")
def test_shaped_samples(server: Server, case: Case) -> None:
    """Samples under a low temperature and wide filters."""
    server.send(case)


@traffic("seeded-samples", cases=batches.samples_with_seeds, tokens=40, quiet=True, only_for="sampling.distribution")
def test_seeded_samples(server: Server, case: Case) -> None:
    """Samples with seeds. They wait for a quiet server, where nothing preempts them."""
    server.send(case)


@traffic("hot-samples", cases=paths.hot_samples, tokens=50, quiet=True, only_for="sampling.tail")
def test_hot_samples(server: Server, target: Target, case: Steps) -> None:
    """Hot samples without logprobs, which the reference places in the tail."""
    for step in case if target.has("reference") and target.has("sampling") else ():
        server.send(step.requests)


@traffic("recalled", cases=lambda target: st.just([]), quiet=True, uses_generate=False)
def test_recalled(server: Server, case: Case) -> None:
    """The requests on which a reply rule failed in an earlier run. It has no cases of its own."""
    server.send(case)
