"""`shoal compare`, on run folders whose right answers are worked out by hand."""

import csv
import json
import statistics
import sys

import numpy as np
import pytest
from matplotlib.image import imread

from shoal.cli import main
from shoal.compare import figures
from shoal.compare.command import analyse
from support.commands import succeed
from support.runs import write_run

SMA = {"optimizer": {"name": "sma", "alpha": 0.1}}


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def compare(capsys):
    def run(*arguments):
        main(["compare", "--no-figures", *map(str, arguments)])
        return capsys.readouterr().out

    return run


@pytest.fixture
def sweep(tmp_path):
    """sync_sgd reaches 90% at steps 200, 200 and 300. One seed of sma never does."""
    curves = [[0.8, 0.9, 0.95], [0.85, 0.92, 0.96], [0.8, 0.89, 0.98]]
    for seed, accuracies in enumerate(curves):
        write_run(tmp_path / f"runs/{seed}", accuracies, {"seed": seed})
    for seed, accuracies in enumerate([[0.91, 0.88, 0.93], [0.5, 0.6, 0.7]]):
        write_run(tmp_path / f"runs/{9 + seed}", accuracies, SMA | {"seed": seed})
    return tmp_path / "runs"


def sheet(name):
    with open(f"comparison/{name}.csv", encoding="utf-8-sig", newline="") as file:  # noqa: PTH123
        return list(csv.DictReader(file))


def labels(folder):
    return [group.label for group in analyse([folder], None, None, ()).groups]


def test_the_interval_is_students(compare, sweep):
    shown = compare(sweep, "--target", "90%")
    row = sheet("groups")[0]
    # 4.303 is the tables' 97.5th percentile for two degrees of freedom.
    margin = 4.303 * statistics.stdev([0.95, 0.96, 0.98]) / 3**0.5
    assert float(row["test_accuracy"]) == pytest.approx(0.96333333)
    assert float(row["test_accuracy_margin"]) == pytest.approx(margin, 1e-3)
    assert float(row["seconds_to_target"]) == pytest.approx(7 / 3)
    assert float(row["bytes_to_target"]) == pytest.approx(7e8 / 3)
    assert " ".join(shown.splitlines()[1].split()) == (
        "sync_sgd 3 96.33% ± 3.79 3.00 300 3 of 3 2.33 ± 1.43 233 ± 143"
    )


def test_a_seed_that_never_arrives_makes_the_cost_a_lower_bound(compare, sweep):
    shown = compare(sweep, "--target", "0.9")
    assert shown.splitlines()[2].split()[-7:] == ["1", "of", "2", ">", "2.00", ">", "200"]
    row = sheet("groups")[1]
    assert (row["steps_to_target"], row["steps_to_target_at_least"]) == ("", "200")
    assert [run["steps_to_target"] for run in sheet("runs")] == ["200", "200", "300", "100", ""]


def test_the_usual_target_is_one_that_most_runs_reach(compare, sweep):
    assert "Reach 93%" in compare(sweep)
    assert [row["reached"] for row in sheet("groups")] == ["3", "1"]


def test_runs_that_did_not_finish_are_shown_and_are_in_no_mean(compare, sweep):
    for name in ("failed", "running", "torn", "newer"):
        write_run(sweep / name, [0.1], {"seed": 7}, finished=name in ("torn", "newer"))
    (sweep / "failed/status.json").write_text('{"state": "failed", "error": "rank 0 was killed"}')
    with (sweep / "running/metrics.jsonl").open("a") as file:
        file.write('{"step": 200, "test_accuracy": 0.')
    (sweep / "torn/summary.json").write_text("{")
    (sweep / "newer/run.json").write_text('{"format_version": 99}')
    shown = compare("runs")
    assert "3 of 6 96.33%" in " ".join(shown.split())
    assert "runs/failed, failed after step 100: rank 0 was killed" in shown
    assert "runs/running, unfinished after step 100" in shown
    assert "runs/torn, unreadable: summary.json is damaged" in shown
    assert "runs/newer, unreadable: its format is 99, which needs a newer Shoal" in shown


def test_only_failures_still_make_a_table(compare, tmp_path):
    write_run(tmp_path / "run", [], finished=False)
    assert compare("run").splitlines()[1].split() == ["sync_sgd", "0", "of", "1", "-", "-", "-"]


def test_a_repeated_seed_or_folder_is_no_new_evidence(compare, tmp_path):
    for name, accuracy in ("a", 0.8), ("b", 0.9):
        write_run(tmp_path / "runs" / name, [accuracy])
    (tmp_path / "runs/loop").symlink_to(tmp_path / "runs")
    assert "count as one" in compare("runs", "runs/a", tmp_path / "runs")
    (row,) = sheet("groups")
    assert (row["runs"], row["test_accuracy_margin"]) == ("2", "")


def test_groups_are_named_by_what_differs_between_them(tmp_path):
    variants = [
        {},
        {"seed": 1, "wandb.name": "another", "inner.weight_decay": None, "workers": 2.0},
        SMA,
        {"optimizer": {"name": "sma", "alpha": 0.2}},
        {"optimizer": {"name": "unknown_here", "period": 8}},
        {"optimizer.wire": "bfloat16", "inner.clipvalue": 1},
    ]
    for number, settings in enumerate(variants):
        write_run(tmp_path / str(number), [0.9], settings)
    assert labels(tmp_path) == [
        "sync_sgd",
        "sma alpha=0.1",
        "sma alpha=0.2",
        "unknown_here",
        "sync_sgd wire=bfloat16 inner.clipvalue=1",
    ]


@pytest.mark.parametrize("own_seeds", [(0, 0), (0, 1)])
def test_a_plugins_seed_that_is_fixed_or_follows_the_runs_splits_no_group(tmp_path, own_seeds):
    for seed, own in enumerate(own_seeds):
        optimizer = {"name": "powersgd", "seed": own}
        write_run(tmp_path / str(seed), [0.9], {"seed": seed, "optimizer": optimizer})
    assert labels(tmp_path) == ["powersgd"]


def test_a_run_from_before_a_setting_joins_those_with_its_default(tmp_path):
    write_run(tmp_path / "0", [0.9])
    write_run(tmp_path / "1", [0.9], {"measure.gradients_every": 1})
    write_run(tmp_path / "2", [0.9], {"measure.gradients_every": 5})
    assert labels(tmp_path) == [f"sync_sgd measure.gradients_every={n}" for n in (1, 5)]


def test_language_models_are_compared_by_perplexity_which_should_fall(compare, tmp_path):
    write_run(tmp_path / "runs/0", [0.1] * 3, test_perplexity=[30, 12.34, 13])
    write_run(tmp_path / "runs/1", [0.1] * 3, SMA, test_perplexity=[9, None, None])
    shown = compare("runs")
    assert "Test perplexity" in shown and "Reach 13" in shown and "not finite" in shown
    assert [run["steps_to_target"] for run in sheet("runs")] == ["200", "100"]


def test_an_emulated_network_is_marked(compare, sweep):
    write_run(sweep / "wan", [0.9], {"workers": 4}, emulated="wan, 20 ms")
    shown = compare(sweep)
    assert "sync_sgd workers=4 [1]" in shown and "[1] Emulated: wan, 20 ms" in shown
    assert [row["emulated"] for row in sheet("groups")] == ["", "", "wan, 20 ms"]
    assert sheet("runs")[-1]["emulated"] == "wan, 20 ms"


def test_text_stays_text(compare, tmp_path):
    texts = ["=1+1", "@a", "-2+3", "007", 'é,"a"\n`|\x1b[2J']
    for number, text in enumerate(texts):
        write_run(tmp_path / f"runs/{number}", [0.9], {"dataset.path": text, "inner.beta": -number})
    shown = compare("runs", "--markdown")
    assert r'`` sync_sgd dataset.path=é,"a" `\|\x1b[2J inner.beta=-4 ``' in shown
    rows = sheet("groups")
    assert [row["dataset.path"] for row in rows] == [*(f"'{t}" for t in texts[:4]), texts[4]]
    assert rows[1]["inner.beta"] == "-1"


def test_files_that_were_saved_on_windows_give_the_same_table(compare, sweep):
    clean = compare(sweep)
    for file in sweep.glob("*/*"):
        file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n"))
    assert compare(sweep) == clean


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("nowhere", "nowhere is not a folder"),
        ("runs empty", "empty holds no run"),
        ("runs --target 95", "such as 0.95 or 95%"),
        ("runs --target nan", "--target nan is not valid"),
        ("runs --metric test_acuracy", "Did you mean test_accuracy?"),
        ("runs --show second", "Did you mean seconds?"),
        ("runs --metric steps", "steps is not in the rows"),
        ("runs --out runs/0/run.json", "Choose another --out"),
    ],
)
def test_bad_input_gets_one_message(compare, sweep, capsys, arguments, message):
    sweep.with_name("empty").mkdir()
    with pytest.raises(SystemExit):
        compare(*arguments.split())
    assert message in capsys.readouterr().err


def test_a_figure_draws_the_means_against_each_cost(sweep, monkeypatch):
    drawn = {}
    monkeypatch.setattr(
        figures.Figure, "savefig", lambda figure, path, **_: drawn.update({path.name: figure})
    )
    write_run(sweep / "odd", [0.9], {"dataset.path": "$\\no{$" * 40}, emulated="wan")
    figures.draw(analyse([sweep], None, None, ()), sweep)
    for axes, unit in zip(drawn["test_accuracy.pdf"].axes, [1, 0.01, 1e6], strict=True):
        expected = [[100 * unit, 2.45 / 3], [200 * unit, 2.71 / 3], [300 * unit, 2.89 / 3]]
        np.testing.assert_allclose(axes.lines[0].get_xydata(), expected)
    narrow = drawn["test_accuracy-bytes.pdf"]
    assert "[1] Emulated: wan" in narrow.texts[0].get_text()
    assert narrow.legends[0].get_window_extent().width <= narrow.bbox.width


def test_curves_differ_without_colour():
    styles = map(figures._style, range(figures.MOST_CURVES))
    assert len({(style["marker"], style["dashes"]) for style in styles}) == figures.MOST_CURVES


def test_the_command_writes_figures_for_print_without_tensorflow(sweep, tmp_path):
    source = "import sys, json, shoal.cli; shoal.cli.main(); print(json.dumps(list(sys.modules)))"
    shown = succeed(sys.executable, "-c", source, "compare", sweep).stdout
    assert not {"tensorflow", "keras", "wandb"} & set(json.loads(shown.splitlines()[-1]))
    for cost in ("-steps", "-seconds", "-bytes", ""):
        file = tmp_path / f"comparison/test_accuracy{cost}.pdf"
        assert b"/Type3" not in file.read_bytes()
        assert imread(file.with_suffix(".png")).shape[1] == (990 if cost else 2070)


def test_it_names_the_files_that_it_wrote_and_no_others(sweep, compare):
    assert compare(sweep).endswith("\nSaved comparison/groups.csv, comparison/runs.csv\n")


def test_a_word_of_a_metrics_name_leads_to_the_metrics_that_have_it(sweep, compare, capsys):
    with pytest.raises(SystemExit, match="1"):
        compare(sweep, "--metric", "bytes")
    assert capsys.readouterr().err.endswith("bytes. Choose from: bytes_sent.\n")
