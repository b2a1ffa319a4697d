import bisect
import itertools
import re

import shoal


class SizeSchedule(shoal.Policy):
    """Changes the number of workers by a schedule of WORKERS:UPDATES, such as [2:100,4:50,1:10].

    The stages follow each other, and the last one holds to the end. It looks only where they meet.
    """

    def __init__(self, schedule: str | list[str]) -> None:
        parts = schedule.split(",") if isinstance(schedule, str) else schedule
        stages = [re.fullmatch(r"\s*([1-9]\d*)\s*:\s*(\d+)\s*", p) for p in parts if p.strip()]
        if not stages or not all(stages):
            raise ValueError(
                f"cannot read schedule={schedule!r}. Give WORKERS:UPDATES for each stage, with 1 "
                "worker or more, as in [2:100,4:50]."
            )
        self.sizes = [int(stage[1]) for stage in stages if stage]
        self.ends = list(itertools.accumulate(int(stage[2]) for stage in stages if stage))

    def start(self) -> None:
        if (most := max(self.sizes)) > self.training.max_workers:
            raise shoal.ConfigError(
                f"The schedule goes up to {most} workers, and this job may have "
                f"{self.training.max_workers}. Set max_workers={most}."
            )

    def look(self) -> None:
        self.training.resize(self.sizes[self._stage(self.training.step)])

    def next_look(self, step: int) -> int | None:
        stage = self._stage(step)
        return self.ends[stage] if stage + 1 < len(self.ends) else None

    def _stage(self, step: int) -> int:
        return bisect.bisect_right(self.ends[:-1], step)
