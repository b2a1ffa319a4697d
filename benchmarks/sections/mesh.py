"""The same model and global batch, with both workers on the data axis or on the model axis."""

from statistics import median

from benchmarks import peers
from benchmarks.crew import race
from benchmarks.report import Report, duration
from benchmarks.timing import paired_ratio, table


def mesh(_: Report) -> None:
    rows = []
    with peers.shoal() as crew:
        axes = {"Data axis": (crew, {"model_axis": 1}), "Model axis": (crew, {"model_axis": 2})}
        for batch in (32, 512):
            data, model = race("mesh:step", axes, global_batch=batch).values()
            times = map(duration, (median(data), median(model)))
            rows.append([str(batch), *times, f"{paired_ratio(data, model):.2f}x"])
    header = ["Global batch", *axes, "The model axis's lead"]
    table("A step of Adam on parallel_mlp, with two pairs of 2,048 units", header, rows)
