"""A case whose parts happen one after another, such as rollout, pause, resume, rollout."""

from dataclasses import dataclass, field
from typing import Any, Literal, Self, get_args

from vllm_conformance.wire.control import PauseMode, Way
from vllm_conformance.wire.request import Request

Action = Literal["send", "begin", "land", "pause", "resume", "sleep", "wake_up", "reset_cache", "update"]


@dataclass(frozen=True)
class Step:
    """One step of a case. It is plain data, so the case can be stored and sent again. `play` carries it out."""

    action: Action
    requests: list[Request] = field(default_factory=list)
    arguments: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.action not in get_args(Action):
            raise ValueError(f"{self.action!r} is no step; the steps are {', '.join(get_args(Action))}")

    @property
    def disrupts(self) -> bool:
        return self.action not in ("send", "begin", "land")

    @classmethod
    def send(cls, *requests: Request) -> Self:
        """Sends these at once, and waits for their replies."""
        return cls("send", list(requests))

    @classmethod
    def begin(cls, *requests: Request) -> Self:
        """Streams these. The next step comes once each has its first token, or at once if the server is held."""
        return cls("begin", list(requests))

    @classmethod
    def land(cls) -> Self:
        """Waits for all that has been begun. The end of a case does that too."""
        return cls("land")

    @classmethod
    def pause(cls, mode: PauseMode = "keep", clear_cache: bool = False) -> Self:
        """Pauses the engine. The mode is `keep`, `wait` or `abort`."""
        return cls("pause", arguments={"mode": mode, "clear_cache": clear_cache})

    @classmethod
    def resume(cls) -> Self:
        """Ends a pause."""
        return cls("resume")

    @classmethod
    def sleep(cls, level: int = 1) -> Self:
        """Puts the engine to sleep. Level 2 drops the weights, so an `update` must follow."""
        return cls("sleep", arguments={} if level == 1 else {"level": level})

    @classmethod
    def wake_up(cls, part: Literal["weights", "kv_cache"] | None = None) -> Self:
        """Ends a sleep, or wakes one part."""
        return cls("wake_up", arguments={"part": part} if part else {})

    @classmethod
    def reset_cache(cls, running: bool = False) -> Self:
        """Empties the prefix cache. With `running`, paused requests lose their keys and values too."""
        return cls("reset_cache", arguments={"running": True} if running else {})

    @classmethod
    def update(cls, weights: str, way: Way | None = None, version: str | None = None) -> Self:
        """Loads a checkpoint of `Target.checkpoints`, or with `""` the original weights, and perhaps labels it.

        The way is `reload` or `transfer`; without one, either that the server has. It neither pauses nor clears
        the cache. The end of the case puts the original weights back. Its clause needs
        `"checkpoints"`.
        """
        return cls("update", arguments={"weights": weights, "way": way, "version": version})


Steps = list[Step]
"""A scenario's case, as steps that `play` carries out in order."""
