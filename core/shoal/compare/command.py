"""`shoal compare`"""

from collections.abc import Sequence
from pathlib import Path

from shoal.compare import groups, runs, sheets, table
from shoal.compare.results import Comparison, Metric
from shoal.errors import ConfigError, suggest


def compare(
    folders: Sequence[Path],
    out: Path,
    *,
    metric: str | None = None,
    target: str | None = None,
    extra: Sequence[str] = (),
    markdown: bool = False,
    figures: bool = True,
) -> None:
    """Print the table of the runs under `folders`, and write CSV files and figures into `out`."""
    comparison = analyse(folders, metric, target, extra)
    print(table.render(comparison, markdown).rstrip(), flush=True)
    try:
        out.mkdir(parents=True, exist_ok=True)
        saved = sheets.write(comparison, out)
        if figures:
            from shoal.compare.figures import draw  # after the table: Matplotlib is slow to import

            saved += draw(comparison, out)
    except OSError as error:
        place = error.filename or out
        raise ConfigError(
            f"Cannot write {place}: {error.strerror}. Choose another --out."
        ) from None
    if not markdown:
        print(f"\nSaved {', '.join(map(str, saved))}")


def analyse(
    folders: Sequence[Path], key: str | None, target: str | None, extra: Sequence[str]
) -> Comparison:
    found = [runs.read(path) for path in runs.find(folders)]
    summaries = [run.summary for run in found if run.finished]
    if key is None:
        language = summaries and all("test_perplexity" in summary for summary in summaries)
        key = "test_perplexity" if language else "test_accuracy"
    numeric = {
        name
        for summary in summaries
        for name, value in summary.items()
        if isinstance(value, int | float | None)
    }
    for name in (key, *extra):
        if summaries and name not in numeric:
            near = {known for known in numeric if name in known.split("_")} or numeric
            raise ConfigError(f"No run has a number named {name}. {suggest(name, near)}")
    metric = Metric(key)
    given = None if target is None else metric.parse(target)
    for run in found:
        runs.read_curve(run, key)
    if any(run.finished for run in found) and not any(len(run.curve) for run in found):
        raise ConfigError(f"{key} is not in the rows of metrics.jsonl. Use --show {key}.")
    level = metric.usual_target(found) if given is None else given
    return Comparison(found, groups.group(found), metric, level, extra)
