"""The modules of release 0.1.0 that have since moved. Each still imports, with every public name that it had."""

import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

MOVED: dict[str, list[str]] = {
    "clients": [],
    "clients.assess": ["judging.clients.assess"],
    "clients.contract": ["judging.clients.contract"],
    "clients.reading": ["judging.clients.reading"],
    "fault_catalogue": ["judging.known_faults"],
    "harness": [],
    "harness.clause": ["runner.suites", "judging.clients.contract", "contract.clause"],
    "harness.controller": ["runner.controller"],
    "harness.coverage": ["judging.coverage"],
    "harness.expect": ["contract.expect"],
    "harness.inputs": ["runner.inputs"],
    "harness.items": ["runner.items"],
    "harness.judge": ["released", "judging.judge"],
    "harness.kept_failures": ["runner.kept_failures"],
    "harness.known_faults": ["released", "judging.known_faults"],
    "harness.options": ["options", "runner.arguments"],
    "harness.recall": ["runner.recall"],
    "harness.run": ["released"],
    "harness.scenario": ["released", "runner.scenario"],
    "harness.schedule": ["runner.budget"],
    "harness.score": ["commands.score"],
    "harness.session": ["runner.session"],
    "harness.tally": ["judging.tally"],
    "harness.watch": ["judging.watch"],
    "jobs": [],
    "jobs.bisect": ["commands.bisect"],
    "jobs.child": ["commands.child"],
    "jobs.replay": ["commands.replay"],
    "jobs.upgrade": ["commands.upgrade"],
    "matrix": [],
    "matrix.folder": ["commands.matrix.folder"],
    "matrix.local": ["commands.matrix.local"],
    "matrix.on_ray": ["commands.matrix.on_ray"],
    "matrix.plan": ["commands.matrix.plan"],
    "matrix.run": ["commands.matrix.run"],
    "rules": [],
    "rules.agreement": ["checks.agreement", "checks.closeness"],
    "rules.conditions": ["checks.conditions"],
    "rules.contest": ["families.sampling.contests"],
    "rules.distribution": ["checks.distribution"],
    "rules.endings": ["families.finish", "checks.endings"],
    "rules.filters": ["checks.filters"],
    "rules.fresh_start": ["families.lifecycle.fresh_start"],
    "rules.images": ["families.render.images"],
    "rules.interruptions": ["families.lifecycle.interruptions"],
    "rules.mode": ["checks.mode"],
    "rules.refusals": ["families.errors.refusals"],
    "rules.rendering": ["families.render.prompts"],
    "rules.rescoring": ["checks.rescoring"],
    "rules.routers": ["families.frontends.routers"],
    "rules.routing": ["families.routing", "checks.routing"],
    "rules.streams": ["checks.streams", "families.stream"],
    "rules.template": ["checks.template"],
    "rules.turns": ["checks.template", "families.chat"],
    "signoff": [],
    "signoff.compare": ["judging.compare"],
    "signoff.conclude": ["judging.conclude"],
    "signoff.shapes": ["judging.shapes"],
    "signoff.stored_run": ["judging.stored_run"],
    "signoff.surface": ["judging.surface"],
    "signoff.waivers": ["judging.waivers"],
    "strategies.batches": ["strategies.parameters", "strategies.texts", "families.traffic"],
    "strategies.chats": ["strategies.forced_chats", "families.chat"],
    "strategies.contests": ["families.sampling.contests"],
    "strategies.conversations": ["families.render.conversations"],
    "strategies.draws": ["strategies.parameters", "families.traffic", "families.sampling.draws"],
    "strategies.endings": ["families.finish"],
    "strategies.images": ["strategies.pictures", "families.render.images"],
    "strategies.invalid": ["families.errors.invalid"],
    "strategies.isolation": ["strategies.prefixes", "families.routing", "families.isolation"],
    "strategies.lifecycle": ["families.lifecycle.cases"],
    "strategies.routers": ["families.frontends.routers"],
    "strategies.sampling": ["families.frontends.forms", "strategies.parameters"],
    "strategies.scores": ["strategies.texts", "families.shape", "families.traffic", "families.logprobs"],
    "strategies.streams": ["families.stream"],
    "symptoms": ["contract.symptom"],
    "symptoms.chat": [],
    "symptoms.frontends": [],
    "symptoms.generate": [],
    "symptoms.lethal": [],
    "symptoms.refusals": [],
    "symptoms.render": [],
    "symptoms.streams": [],
    "target": ["contract.target"],
    "tolerance": ["contract.tolerance"],
    "wire.sse": ["released"],
}
"""Where each one's names are now. Of two modules that have a name, the first counts."""

_PREFIX = f"{__package__}."


class OldNames(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if not (name.startswith(_PREFIX) and (old := name.removeprefix(_PREFIX)) in MOVED):
            return None
        return ModuleSpec(name, self, is_package=any(other.startswith(f"{old}.") for other in MOVED))

    def exec_module(self, module: ModuleType) -> None:
        import_module(f"{_PREFIX}families")  # Known faults were recognised with no further import.
        homes = [import_module(_PREFIX + home) for home in MOVED[module.__name__.removeprefix(_PREFIX)]]
        if len(homes) == 1 and not hasattr(module, "__path__"):
            sys.modules[module.__name__] = homes[0]  # The very module, so that patching it still has effect.
        for home in reversed(homes):
            vars(module).update({name: value for name, value in vars(home).items() if not name.startswith("_")})
