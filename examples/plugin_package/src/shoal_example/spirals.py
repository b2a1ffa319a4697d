import numpy as np
from pydantic import PositiveInt

import shoal


class Spirals(shoal.Dataset):
    """Points in the plane, on one spiral arm for each class."""

    def __init__(self, arms: PositiveInt = 3, points: PositiveInt = 3000) -> None:
        self.classes = arms
        self.splits = {"train": self._draw(points, seed=0), "test": self._draw(500, seed=1)}

    def length(self, split: shoal.Split) -> int:
        return len(self.splits[split][1])

    def examples(self, split: shoal.Split, indices: shoal.Array) -> tuple[shoal.Array, shoal.Array]:
        points, labels = self.splits[split]
        return points[indices], labels[indices]

    def _draw(self, count: int, seed: int) -> tuple[shoal.Array, shoal.Array]:
        random = np.random.default_rng(seed)
        labels, radius = random.integers(self.classes, size=count), random.uniform(0.2, 2, count)
        angle = 2 * np.pi * labels / self.classes + 2 * radius + random.normal(0, 0.15, count)
        points = radius[:, None] * np.stack([np.cos(angle), np.sin(angle)], axis=1)
        return points.astype(np.float32), labels
