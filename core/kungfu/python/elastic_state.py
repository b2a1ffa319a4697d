"""KungFu's count of progress through resizes."""

from kungfu.python import all_reduce_int_max, resize
from shoal import ConfigError


class ElasticState:
    def __init__(self, max_progress: int | None = None, full_reload: bool = False) -> None:
        if full_reload:
            raise ConfigError("Shoal resizes without restarting workers: leave out full_reload.")
        self._progress, self._limit = 0, max_progress
        self._is_new = True  # these workers have not yet made a step together
        self._stop_reason: str | None = None

    def begin(self) -> bool:
        """Whether the workers are new to each other, so that the program should synchronise."""
        was_new, self._is_new = self._is_new, False
        if was_new:
            self._progress = all_reduce_int_max(self._progress)
        return was_new

    def end(self, delta_progress: int = 1) -> None:
        """Count a step, and take any size that has been proposed."""
        self._progress += delta_progress
        if self._limit and self._progress >= self._limit:
            self._stop_reason = "finished"
        else:
            self._is_new, detached = resize()
            self._stop_reason = "detached" if detached else None

    def stopped(self) -> bool:
        return self._stop_reason is not None

    def stop_reason(self) -> str | None:
        return self._stop_reason


class ElasticContext:
    """One step, between `begin` and `end`."""

    def __init__(self, elastic_state: ElasticState, delta_progress: int = 1) -> None:
        self._state, self._delta = elastic_state, delta_progress

    def __enter__(self) -> bool:
        return self._state.begin()

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self._state.end(self._delta)
