"""The logprob gap and the trainers' thresholds, as every view words them."""

from vllm_conformance.results import figures

HEALTHY = {"tokens": 4000, "mean_abs_diff": 0.0246, "mean_exp_abs_diff": 1.025, "kl_k3": 0.0004, "signed_bias": -0.3}


def reference(**changed):
    """As runs have always stored it, with the thresholds as text alone."""
    return {"dtype": "float32", "thresholds": {"kl_k3": "prime-rl 0.0005"}, "rollouts": HEALTHY | changed}


def marks(found):
    table = figures.mismatch_table(found)
    return {row.key: table.mark(row) for row in table.rows if row.past}


def test_a_figure_is_marked_with_each_threshold_that_it_is_past():
    assert marks(reference()) == marks(reference(mean_abs_diff=0.05)) == {}
    assert figures.past_thresholds(reference()) == ""
    assert marks(reference(mean_abs_diff=0.07)) == {"mean_abs_diff": "past SkyRL's 0.05"}
    assert "mean gap 0.2000 is past SkyRL's 0.05, vime's 0.1." in figures.past_thresholds(reference(mean_abs_diff=0.2))


def test_a_figure_just_past_a_threshold_does_not_read_like_it():
    assert "0.000503 is past prime-rl nightly's 0.0005" in figures.past_thresholds(reference(kl_k3=0.000503))


def test_on_an_moe_the_mark_names_the_routing():
    found = reference(mean_abs_diff=0.07) | {"rollouts_replayed": HEALTHY}
    assert marks(found) == {"mean_abs_diff": "past SkyRL's 0.05 with own routing"}
    assert "by 0.07 on average over 4,000 tokens (0.025 with the server's routing" in figures.logprob_gap(found)


def test_the_gap_says_what_rounding_explains_if_the_run_knows():
    rounding = {"precision": "bfloat16", "estimated": True, "mean_abs_diff": 0.0234}
    assert figures.logprob_gap(reference()).endswith("by 0.025 on average over 4,000 tokens.")
    assert figures.logprob_gap(reference() | {"rounding": rounding}).endswith("explain an estimated 0.023.")


def test_a_run_that_compared_nothing_has_no_figures():
    for found in ({}, {"rollouts": None}):
        assert not (figures.logprob_gap(found) or figures.mismatch_table(found) or figures.past_thresholds(found))
    assert figures.logprobs_mode({}) == ""


def test_an_audit_marks_a_metric_by_its_own_trainers_limit():
    values = [
        {"trainer": "vime, slime", "name": "abs_diff", "limit": 0.1, "value": 0.25},
        {"trainer": "verl", "name": "probs_diff", "limit": 0.01, "value": 0.002},
        {"trainer": "TRL", "name": "max", "limit": None, "value": 9.0},
    ]
    assert [row.past for row in figures.audit_rows({"values": values})] == [True, False, False]
    past = figures.audit_past_thresholds({"metrics": [{"values": values}]})
    assert past.endswith(": abs_diff 0.2500 is past vime and slime's 0.1.")
