"""The checkpoint file, and its passage between workers. No TensorFlow is needed."""

import json
import os
import random
import resource
import signal
import sys
import zipfile
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import shoal
from shoal.checkpoint import transfer
from shoal.checkpoint.archive import Archive
from shoal.checkpoint.state import WorkerState, for_joiner, merged
from support.commands import run

MERGES = {"same": "mean", "own": "mean", "half": "mean", "none": "mean", "count": "mean"}
MERGES |= {"flag": "mean", "error": "sum", "ones": "sum", "cache": "drop"}


def state_of(rank, length=1000):
    arrays = {
        "same": np.random.default_rng(0).normal(size=(length, 100)).astype("f"),
        "own": np.full((2, 3), 10.0 * rank).T,
        "half": np.full(3, rank, ml_dtypes.bfloat16),
        "none": np.zeros((0, 4), "f"),
        "count": np.array(2**60 + rank),
        "flag": np.array([True, rank > 0]),
        "error": np.array([1.0 + rank], "f"),
        "ones": np.array(1.0),
        "cache": np.array([rank], "f"),
    }
    return WorkerState(arrays, MERGES)


def same(ours, expected):
    def spelled(arrays):
        return {name: (a.dtype, a.shape, a.tobytes()) for name, a in arrays.items()}

    return spelled(ours) == spelled(expected)


def only_on_rank_0(path):
    """Other ranks get a path that cannot exist, as on a host without the folder."""
    return path if shoal.rank() == 0 else Path(os.devnull, "elsewhere")


def save(path, **notes):
    transfer.save(only_on_rank_0(path), state_of(shoal.rank()), notes)


def load(path):
    return transfer.load(only_on_rank_0(path))


def refusal(action, *arguments):
    with pytest.raises(shoal.CheckpointError) as caught:
        action(*arguments)
    return str(caught.value)


@pytest.mark.parametrize("size", [2, 3])
def test_each_worker_gets_its_own_state_back_and_equal_arrays_are_stored_once(
    workers, tmp_path, size
):
    path = tmp_path / "new folder/state.zip"
    assert workers(size).run(load, path) == [None] * size
    workers(size).run(save, path, step=7, loss=float("inf"))
    for rank, loaded in enumerate(workers(size).run(load, path)):
        assert same(loaded.arrays, state_of(rank).arrays)
        assert (loaded.notes, loaded.workers) == ({"step": 7, "loss": float("inf")}, size)
    assert 400_000 < path.stat().st_size < 410_000
    assert list(path.parent.iterdir()) == [path]


def test_state_follows_its_mark_to_fewer_and_to_more_workers(workers, tmp_path):
    def column(loaded, name):
        return [part.arrays[name].flat[0] if name in part.arrays else None for part in loaded]

    workers(3).run(save, tmp_path / "three")
    fewer = workers(2).run(load, tmp_path / "three")
    assert column(fewer, "own") == pytest.approx([20 / 3, 40 / 3])  # the mean is still 10
    assert (column(fewer, "error"), column(fewer, "ones")) == ([4, 2], [2, 1])
    assert (column(fewer, "cache"), column(fewer, "count")) == ([0, 1], [2**60, 2**60 + 1])
    workers(2).run(save, tmp_path / "two")
    more = workers(3).run(load, tmp_path / "two")
    assert (column(more, "own"), column(more, "half")) == ([0, 10, 5], [0, 1, 0.5])
    assert (column(more, "error"), column(more, "ones")) == ([1, 2, None], [1, 1, None])
    assert (column(more, "cache"), column(more, "count")[2]) == ([0, 1, None], 2**60)
    for part in [*fewer, *more]:
        assert part.arrays["same"].tobytes() == state_of(0).arrays["same"].tobytes()


@given(before=st.integers(1, 9), size=st.integers(1, 9))
def test_merging_keeps_the_sum_or_the_mean(before, size):
    values = np.random.default_rng(before).normal(size=(before, 3))

    def after(merge):
        kept = [merged(values.__getitem__, merge, before, r, size) for r in range(size)[:before]]
        joined = [for_joiner(values.__getitem__, merge, before) for _ in range(before, size)]
        return [array for array in kept + joined if array is not None]

    np.testing.assert_allclose(np.sum(after("sum"), 0), values.sum(0))
    np.testing.assert_allclose(np.sum(after("mean"), 0) / size, values.mean(0))


def test_state_that_only_some_workers_have_passes_to_another_number(workers, tmp_path):
    def save_unevenly(path):
        arrays = {"window": np.array([3.0]), "total": np.array([5.0])} if shoal.rank() == 0 else {}
        transfer.save(path, WorkerState(arrays, {"window": "mean", "total": "sum"}), {})

    workers(2).run(save_unevenly, tmp_path / "state.zip")
    with Archive(tmp_path / "state.zip") as file:
        assert file.own(0, 1) == {"window": 3, "total": 5}
        assert [file.own(rank, 3) for rank in (1, 2)] == [{}, {"window": 3}]


def test_a_full_disk_leaves_the_last_checkpoint_and_tells_every_rank(workers, tmp_path):
    def save_with_little_room(path):
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
        try:
            return refusal(save, path)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    path = tmp_path / "state.zip"
    workers(3).run(save, path, step=1)
    for message in workers(3).run(save_with_little_room, path):
        assert f"Cannot write the checkpoint {path}: File too large" in message
    assert [loaded.notes for loaded in workers(3).run(load, path)] == [{"step": 1}] * 3
    assert list(tmp_path.iterdir()) == [path]


def test_a_kill_in_the_middle_of_a_write_leaves_the_last_checkpoint(tmp_path):
    path = tmp_path / "state.zip"
    save(path, step=1)
    program = f"""if True:
        import pathlib, signal, numpy
        from shoal.checkpoint import archive
        def contents():
            yield "first", numpy.ones(10**6, "u1")
            signal.raise_signal(signal.SIGKILL)
        manifest = archive.Manifest(workers=[{{}}], merges={{}}, notes={{}})
        archive.write(pathlib.Path({str(path)!r}), manifest, contents())
    """
    assert run(sys.executable, "-c", program).returncode == -signal.SIGKILL
    assert len(list(tmp_path.iterdir())) == 2 and load(path).notes == {"step": 1}
    save(path, step=2)
    assert list(tmp_path.iterdir()) == [path] and load(path).notes == {"step": 2}


def test_any_damage_is_refused_by_name_or_changes_nothing(tmp_path):
    path, state = tmp_path / "state.zip", state_of(0, length=1)
    transfer.save(path, state, {"step": 1})
    good, dice, refused = path.read_bytes(), random.Random(0), 0
    for trial in range(300):
        at = dice.randrange(len(good))
        flipped = bytes([good[at] ^ 1 << dice.randrange(8)])
        path.write_bytes(good[:at] + (flipped + good[at + 1 :] if trial % 10 else b""))
        try:
            loaded = load(path)
        except shoal.CheckpointError as error:
            assert f"{path} is damaged" in str(error)
            refused += 1
        else:
            assert same(loaded.arrays, state.arrays) and loaded.notes == {"step": 1}
    assert refused > 100


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"format_version": 1', '"format_version": 2', "format version 2"),
        ('"float64"', '"object"', "is damaged"),
        ('"merges": {"same"', '"merges": {"other"', "is damaged"),
    ],
)
def test_a_newer_or_edited_checkpoint_is_refused_on_every_rank(
    workers, tmp_path, old, new, message
):
    save(tmp_path / "good")
    with zipfile.ZipFile(tmp_path / "good") as good, zipfile.ZipFile(tmp_path / "bad", "w") as bad:
        for name in good.namelist():
            data = good.read(name)
            if name == "manifest.json":
                data = json.dumps(json.loads(data)).replace(old, new)
            bad.writestr(name, data)
    for text in workers(2).run(refusal, load, tmp_path / "bad"):
        assert message in text and str(tmp_path / "bad") in text
    assert "Is a directory" in refusal(Archive, tmp_path)
