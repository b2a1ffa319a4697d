import json
import os
import signal
import sys
import tracemalloc

import numpy as np
import pytest

import shoal
from shoal.data import cache
from support.commands import run


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.setenv("SHOAL_CACHE", str(tmp_path / "cache"))
    (tmp_path / "source").write_bytes(b"one")
    return tmp_path / "source"


def load(source, calls=None, **options):
    def convert(out):
        if calls is not None:
            calls.append(1)
        out.append("bytes", np.frombuffer(source.read_bytes(), np.uint8))

    return shoal.cached("test", [source], convert, options).arrays["bytes"]


def entries(source):
    return [path for path in (source.parent / "cache/converted").iterdir() if path.is_dir()]


def test_a_source_is_converted_once_for_each_set_of_options(source):
    calls = []
    assert load(source, calls).tobytes() == load(source, calls).tobytes() == b"one"
    assert isinstance(load(source, calls).base, np.memmap) and len(calls) == 1
    load(source, calls, size=2)
    assert len(calls) == 2


def test_a_change_that_keeps_size_and_date_is_seen(source, monkeypatch):
    monkeypatch.setattr(cache, "_is_recent", lambda _: False)
    old, before = load(source), source.stat()
    while source.stat().st_ctime_ns == before.st_ctime_ns:
        source.write_bytes(b"two")
    os.utime(source, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert load(source).tobytes() == b"two"
    assert old.tobytes() == b"one" and len(entries(source)) == 1


def test_a_change_within_one_tick_of_the_clock_is_seen(source, monkeypatch):
    monkeypatch.setattr(cache, "_stamp", lambda _: "the same")
    monkeypatch.setattr(cache, "_is_recent", lambda _: True)
    load(source)
    source.write_bytes(b"two")
    assert load(source).tobytes() == b"two"


def test_a_source_that_changes_meanwhile_is_refused(source):
    with pytest.raises(shoal.DataError, match="changed while it was being read"):
        shoal.cached("test", [source], lambda _: source.write_bytes(b"longer"))
    assert not entries(source)


@pytest.mark.parametrize("file", ["bytes.bin", "index.json"])
def test_a_damaged_entry_is_made_again(source, file):
    load(source)
    (entry,) = entries(source)
    assert json.loads((entry / "index.json").read_text())["format_version"] == 1
    (entry / file).write_bytes(b"{")
    assert load(source).tobytes() == b"one"


def test_a_killed_conversion_is_not_served(source):
    program = (
        "import os, pathlib, sys, numpy, shoal\n"
        "def convert(out): out.append('bytes', numpy.zeros(1, 'u1')); os.kill(os.getpid(), 9)\n"
        "shoal.cached('test', [pathlib.Path(sys.argv[1])], convert, {})"
    )
    assert run(sys.executable, "-c", program, source).returncode == -signal.SIGKILL
    assert load(source).tobytes() == b"one" and len(entries(source)) == 1


def test_a_cache_that_cannot_be_written_is_named(source, monkeypatch):
    monkeypatch.setenv("SHOAL_CACHE", str(source / "below a file"))
    with pytest.raises(shoal.DataError, match="set SHOAL_CACHE to another folder"):
        load(source)


def count_conversions(source):
    calls = []
    shoal.barrier()
    return load(source, calls).tobytes(), len(calls)


def test_workers_that_start_together_convert_once(workers, tmp_path):
    (tmp_path / "source").write_bytes(b"one")
    found = workers(3).run(count_conversions, tmp_path / "source")
    assert sorted(found) == [(b"one", 0), (b"one", 0), (b"one", 1)]


@pytest.mark.parametrize("name", ["npz", "text"])
def test_converting_and_reading_hold_a_small_part_of_the_data(source, name):
    with source.open("wb") as file:
        x = np.random.default_rng(0).random((1000, 10_000), np.float32)
        np.savez(file, x=x, y=np.arange(1000) % 2)
    tracemalloc.start()
    try:
        shoal.create("dataset", name, path=source).examples("train", np.arange(8))
        assert tracemalloc.get_traced_memory()[1] < x.nbytes / 2
    finally:
        tracemalloc.stop()
