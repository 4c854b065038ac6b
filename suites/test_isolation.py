"""`isolation.`: a request's answer does not depend on its neighbours or its history."""

from vllm_conformance.harness.clause import Case, clause
from vllm_conformance.harness.expect import expect
from vllm_conformance.strategies import batches
from vllm_conformance.wire.completion import MASKED, completions_of
from vllm_conformance.wire.server import Server


@clause(
    "isolation.chosen-ids",
    cases=batches.beside_chosen_ids,
    needs=["alternatives", "chosen_ids"],
    quiet=True,
    private=True,
)
def test_chosen_ids_stay_in_their_request(server: Server, case: Case) -> None:
    """One request's `logprob_token_ids` does not take away the alternatives of another that runs beside it."""
    chooser, neighbour = server.send(case)
    for completion in neighbour.completions:
        for index, position in enumerate(completion.positions):
            unmasked = sum(value > MASKED for value in position.best_first)
            expect(completion, chooser, where=f"position {index}; send both requests at once").at_least(
                "alternatives beside chosen ids", observed=unmasked, limit=completion.params["logprobs"]
            )


@clause("isolation.allowed-ids", cases=batches.beside_masks, needs=["batched_masks"], quiet=True, private=True)
def test_allowed_ids_stay_in_their_request(server: Server, case: Case) -> None:
    """One request's `allowed_token_ids` does not confine another that runs beside it, or after it in the same slot."""
    free, confined = case
    server.send([free, free, confined, confined])
    masker, *neighbours = server.send([confined, free, free, free, free])
    for completion in completions_of(neighbours):
        first = completion.token_ids[:3]
        expect(completion, masker, where="send both at once, right after a like batch").that(
            "first tokens beside allowed ids", first != confined.favoured_ids * 3, expected="free ones", observed=first
        )
