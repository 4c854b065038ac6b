"""One piece of work that takes a while, and how far it has got."""

import time
from dataclasses import dataclass

_SECONDS_FOR_A_PACE = 2.0


@dataclass(frozen=True)
class Status:
    title: str
    seconds: float
    detail: str = ""
    share: float | None = None
    """It is None where no total is known, and then so is `left`."""
    left: float | None = None

    @property
    def times(self) -> str:
        so_far = f"{duration(self.seconds)} so far"
        return so_far if self.left is None else f"{so_far}, about {duration(self.left)} left"

    def __str__(self) -> str:
        return f"{self.title} ({self.times})" + f": {self.detail}" * bool(self.detail)


def duration(seconds: float) -> str:
    if seconds < 99.5:
        return f"{max(seconds, 1):.0f} s"
    hours, minutes = divmod(round(seconds / 60), 60)
    return f"{hours} h {minutes} min" if hours else f"{minutes} min"


class Task:
    def __init__(self, title: str) -> None:
        self.title = title
        self.detail = ""
        self.share: float | None = None
        self.waited = 0.0
        """The seconds that tasks inside this one took, such as a restart. They say nothing of its own pace."""
        self._started = time.monotonic()
        self._first: tuple[float, float] | None = None
        self._ends: float | None = None

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._started

    @property
    def own_seconds(self) -> float:
        return self.seconds - self.waited

    def reach(self, share: float) -> None:
        """The time left follows from the pace since the first call, so call it once any loading is over."""
        share, now = min(max(share, 0.0), 1.0), self.own_seconds
        since, first_share = self._first = self._first or (now, share)
        if share == self.share:
            return
        has_a_pace = share > first_share and now - since >= _SECONDS_FOR_A_PACE
        self.expect(share, (1 - share) * (now - since) / (share - first_share) if has_a_pace else None)

    def expect(self, share: float | None, left: float | None) -> None:
        """For work that has a better estimate than its pace. Without a share, the time stands in for it."""
        self.share, self._ends = share, None if left is None else self.own_seconds + left

    def status(self) -> Status:
        """An estimate that has run out is withdrawn."""
        now, ends, share = self.own_seconds, self._ends, self.share
        if ends is None or ends <= now:
            return Status(self.title, self.seconds, self.detail, share)
        return Status(self.title, self.seconds, self.detail, now / ends if share is None else share, ends - now)
