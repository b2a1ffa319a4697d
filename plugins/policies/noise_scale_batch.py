from typing import Literal

import shoal


class NoiseScaleBatch(shoal.Policy):
    """Doubles the examples in an update while the gradient noise scale allows it.

    At each look, an update of B examples grows to min(2B, `largest`) if `ratio` times the noise
    scale is at least that (McCandlish et al., 2018). It never shrinks. It grows `by` the size of a
    batch, or by the batches accumulated, which needs no more memory and no other input pipeline.
    """

    def __init__(
        self,
        largest: int = 1024,
        ratio: float = 1.0,
        every: int = 20,
        by: Literal["batch", "accumulation"] = "batch",
    ) -> None:
        if min(largest, every) < 1 or not ratio > 0:
            raise ValueError(
                f"largest={largest}, every={every} and ratio={ratio} must be positive."
            )
        self.largest, self.ratio, self.every, self.by = largest, ratio, every, by

    def start(self) -> None:
        self.training.measure_gradients()
        if self.by == "accumulation":
            self.training.allow_accumulation()

    def look(self) -> None:
        training = self.training
        batch, accumulate = training.global_batch_size, training.accumulate
        if (noise := training.noise_scale()) is None:
            if training.step > 0 and not self.state.get("warned"):
                self.state["warned"] = True
                training.log(
                    "there is no noise scale yet. It needs 2 workers, and an algorithm that takes "
                    "the gradients' mean or else measure.extra_mean=true"
                )
            return
        if self.by == "batch":
            batch = min(2 * batch, self.largest // accumulate)
        else:
            accumulate = min(2 * accumulate, self.largest // batch)
        if (
            training.global_batch_size * training.accumulate
            < batch * accumulate
            <= self.ratio * noise
        ):
            training.log(f"the noise scale is {noise:.0f}")
            training.set_global_batch_size(batch)
            training.set_accumulate(accumulate)
