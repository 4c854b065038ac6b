"""`adapters.`: a request that names a LoRA adapter gets that adapter, whole, and no other request gets it."""

from vllm_conformance import Case, Feature, Phase, Reference, Server, Target, clause
from vllm_conformance.families.adapters import cases, replacing, routes, scoring, sharing
from vllm_conformance.families.adapters.answers import Baselines
from vllm_conformance.families.adapters.loading import serving

LOADING: list[Feature] = ["adapters", "adapter_loading"]


@clause(
    "adapters.applied",
    cases=cases.with_rollouts,
    tokens=300,
    needs=["adapters"],
    quiet=True,
    private=True,
    harm="silent",
    effect="requests for an adapter get the base model's answer, or another adapter's",
)
def test_an_adapter_changes_the_answers(server: Server, target: Target, case: Case) -> None:
    """A request that names an adapter gets an answer that differs from the base model's and from every other
    adapter's."""
    with serving(server, target, case) as served:
        baselines = Baselines(served, cases.probes_in(served.requests))
        baselines.expect_all_different()
        scoring.send_rollouts(served, baselines)  # for `adapters.logprobs`


@clause(
    "adapters.logprobs",
    needs=["adapters", "reference"],
    fed_by=[scoring.SENDER],
    harm="silent",
    effect="with LoRA, logprobs differ from those that transformers and PEFT compute",
)
def test_an_adapter_gives_the_logprobs_of_peft(reference: Reference, target: Target) -> None:
    """On generate, chat and completions, the logprobs under an adapter are those that transformers and PEFT compute
    with that adapter. Requests for the base model still get the base model's logprobs."""
    scoring.expect_as_in_peft(reference, target)


@clause(
    "adapters.routes",
    cases=cases.conversation,
    tokens=300,
    needs=["adapters"],
    quiet=True,
    private=True,
    harm="silent",
    effect="some routes do not apply the adapter that a request names",
)
def test_every_route_applies_an_adapter(server: Server, target: Target, case: Case) -> None:
    """Generate, completions and chat all apply the adapter that a request names: streamed or not, for each of `n`
    choices, and after render. Tokenize, derender and responses accept its name."""
    with serving(server, target, case) as served:
        baselines = Baselines(served, requests := routes.on_generate(served))
        for request in requests[1:]:
            routes.expect_applied_on_each_route(served, baselines, request)
            routes.expect_applied_after_render(served, baselines, request)
            routes.expect_known_to_the_other_routes(served, request)


@clause(
    "adapters.batch",
    cases=cases.short,
    tokens=300,
    needs=["adapters", "streams"],
    quiet=True,
    private=True,
    harm="silent",
    effect="adapters and the base model get mixed up within a batch",
)
def test_policies_in_one_batch_never_mix(server: Server, target: Target, case: Case) -> None:
    """Requests for the base model and for different adapters get the same answers in one batch as alone."""
    with serving(server, target, case) as served:
        if served.requests:
            sharing.expect_kept_apart_in_a_batch(served, Baselines(served, served.requests))


@clause(
    "adapters.cache",
    cases=cases.cacheable,
    tokens=600,
    needs=["adapters", "prefix_cache"],
    quiet=True,
    private=True,
    harm="silent",
    effect="a prefix cached for one adapter or the base model is reused for another",
)
def test_policies_never_share_a_cached_prefix(server: Server, target: Target, case: Case) -> None:
    """A prefix that was cached for the base model or for one adapter never serves a request for another."""
    with serving(server, target, case) as served:
        requests = sharing.never_sent(served)
        sharing.expect_kept_apart_in_the_cache(served, Baselines(served, requests), requests)


@clause(
    "adapters.eviction",
    cases=cases.short,
    tokens=100,
    needs=LOADING,
    phase=Phase.DISRUPTIVE,
    private=True,
    harm="silent",
    effect="adapters give wrong answers once more are loaded than `--max-loras`",
)
def test_more_adapters_than_slots(server: Server, target: Target, case: Case) -> None:
    """With more adapters loaded than `--max-loras`, each still gives its own answer."""
    with serving(server, target, case) as served:
        if served.loaded:
            sharing.expect_kept_apart_in_the_slots(served, Baselines(served, served.requests))


@clause(
    "adapters.busy-load",
    cases=cases.short,
    needs=[*LOADING, "streams"],
    phase=Phase.DISRUPTIVE,
    private=True,
    harm="silent",
    effect="loading an adapter changes the answers of requests that are running",
)
def test_a_load_leaves_running_requests_alone(server: Server, target: Target, case: Case) -> None:
    """Requests that are running under adapters keep their own adapters while another one is loaded."""
    with serving(server, target, case) as served:
        if served.loaded:
            sharing.expect_undisturbed_by_a_load(served)


@clause(
    "adapters.reload",
    cases=cases.cacheable,
    tokens=600,
    needs=LOADING,
    phase=Phase.DISRUPTIVE,
    private=True,
    harm="silent",
    effect="a reloaded adapter does not answer with its new weights alone",
)
def test_a_reloaded_name_is_the_new_adapter(server: Server, target: Target, case: Case) -> None:
    """When an adapter's name is loaded again, requests get the new adapter's answer, even for a prompt that the old one
    has cached. This holds in place or after an unload, and from a new folder or the same one."""
    with serving(server, target, case) as served:
        baselines = Baselines(served, served.requests)
        if pair := replacing.unlike_pair(served, baselines):
            for way in replacing.WAYS:
                replacing.expect_replaced(served, baselines, *pair, way)


@clause(
    "adapters.refused-load",
    cases=cases.short,
    needs=LOADING,
    phase=Phase.DISRUPTIVE,
    private=True,
    harm="silent",
    effect="a load that must fail is accepted, or changes an adapter's answers",
)
def test_a_refused_load_changes_nothing(server: Server, target: Target, case: Case) -> None:
    """A load from a missing folder is refused. After a refused load, the name still gives the answers that it gave
    before."""
    with serving(server, target, case) as served:
        if served.loaded:
            replacing.expect_unharmed_by_refusals(served, Baselines(served, served.requests))


@clause(
    "adapters.unload",
    cases=cases.conversation,
    needs=LOADING,
    phase=Phase.DISRUPTIVE,
    private=True,
    harm="silent",
    effect="an unloaded adapter is still served, or unloading it changes other answers",
    harm_by_subject={
        "whether the adapter is listed": ("cosmetic", "`/v1/models` does not list exactly the adapters that are loaded")
    },
)
def test_an_unloaded_name_is_refused(server: Server, target: Target, case: Case) -> None:
    """An unloaded adapter is no longer listed, and every route that generates refuses its name. The base model and
    the other adapters answer as before."""
    with serving(server, target, case) as served:
        if served.loaded and (requests := routes.on_generate(served)):
            replacing.expect_unloaded(served, Baselines(served, requests), requests)


@clause(
    "adapters.base-reload",
    cases=cases.short,
    needs=["adapters", "dev_routes", "base_reload"],
    phase=Phase.LETHAL,
    private=True,
    harm="silent",
    effect="on a server with LoRA, reloading the same base weights changes the answers",
)
def test_adapters_survive_a_reload_of_the_base(server: Server, target: Target, case: Case) -> None:
    """A server with adapters survives a reload of the same base weights. The base model and every adapter then answer
    as before."""
    with serving(server, target, case) as served:
        if served.requests:
            replacing.expect_intact_after_a_base_reload(served, Baselines(served, served.requests))
