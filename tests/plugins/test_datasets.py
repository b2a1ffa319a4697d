import functools
import gzip
import hashlib
import http.server
import shutil
import threading

import numpy as np
import pytest

import shoal
from support.commands import ROOT

SAMPLE = ROOT / "plugins/datasets/data/mnist_sample"
IMAGES = "train-images-idx3-ubyte"


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(SAMPLE, tmp_path / "my data")


def contents(dataset):
    splits = [dataset.examples(s, np.arange(dataset.length(s))) for s in ("train", "test")]
    return [array.tobytes() for split in splits for array in split]


def test_the_sample_is_the_start_of_mnist():
    dataset = shoal.create("dataset", "mnist_sample")
    assert (dataset.length("train"), dataset.length("test"), dataset.classes) == (5000, 1000, 10)
    images, labels = dataset.examples("train", np.arange(5))
    assert labels.tolist() == [5, 0, 4, 1, 9]
    assert dataset.examples("test", np.array([2, 0]))[1].tolist() == [1, 7]
    assert (images.shape, images.dtype, images.max()) == ((5, 28, 28, 1), np.float32, 1)
    assert round(float(images[0].sum()) * 255) == 27525


@pytest.mark.parametrize("name", ["mnist", "fashion_mnist"])
@pytest.mark.parametrize(
    "rename", [lambda n: n[:-3], lambda n: n, lambda n: n[:-3].replace("-idx", ".idx")]
)
def test_unpacked_files_give_the_same_examples(folder, name, rename):
    for file in list(folder.glob("*.gz")):
        data = gzip.decompress(file.read_bytes())
        file.unlink()
        (folder / rename(file.name)).write_bytes(data)
    loaded = shoal.create("dataset", name, path=str(folder))
    assert contents(loaded) == contents(shoal.create("dataset", "mnist_sample"))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda packed: packed[:-2000], "is truncated"),
        (lambda packed: gzip.decompress(packed)[:-1], "truncated, at 3919999 of the 3920000 bytes"),
        (lambda packed: gzip.decompress(packed) + b"x", "is longer than"),
        (lambda packed: b"", "is truncated"),
        (lambda packed: packed[:-8] + bytes(8), "is damaged"),
        (lambda packed: b"<html>Not found</html>", "is not a 3-dimensional IDX file"),
        (lambda packed: b"\0\0\x08\x03" + b"\xff" * 12, "the limit is"),
        (
            lambda packed: (SAMPLE / "t10k-images-idx3-ubyte.gz").read_bytes(),
            "has 1000 images, but",
        ),
    ],
)
def test_a_damaged_file_is_named(folder, damage, message):
    file = folder / f"{IMAGES}.gz"
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(shoal.DataError, match=message) as error:
        shoal.create("dataset", "mnist", path=folder)
    assert str(file) in str(error.value)


def test_a_missing_file_or_folder_is_named(folder):
    (folder / f"{IMAGES}.gz").unlink()
    with pytest.raises(shoal.DataError, match=f"has neither {IMAGES} nor"):
        shoal.create("dataset", "mnist", path=folder)
    with pytest.raises(shoal.DataError, match="must be the folder"):
        shoal.create("dataset", "mnist", path=folder / "nowhere")


@pytest.fixture
def mirrored(folder, tmp_path, monkeypatch):
    """The mnist plugin, pointed at a server on this machine; and the paths that it asked for."""
    from shoal_plugins.datasets.mnist import MNIST

    requests = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_request(self, *_):
            requests.append(self.path)

    handler = functools.partial(Handler, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        checksums = {
            f.stem: hashlib.sha256(f.read_bytes()).hexdigest() for f in folder.glob("*.gz")
        }
        monkeypatch.setattr(MNIST, "url", f"http://127.0.0.1:{server.server_port}/")
        monkeypatch.setattr(MNIST, "sha256", checksums)
        monkeypatch.setenv("SHOAL_CACHE", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield MNIST, requests
        server.shutdown()


def test_files_are_downloaded_once_with_a_progress_bar(mirrored, capsys):
    mnist, requests = mirrored
    assert (
        contents(mnist()) == contents(mnist()) == contents(shoal.create("dataset", "mnist_sample"))
    )
    assert len(requests) == 4
    assert "100%" in capsys.readouterr().err


def test_a_wrong_download_is_not_kept(mirrored, folder, tmp_path):
    mnist, _ = mirrored
    (folder / f"{IMAGES}.gz").write_bytes(b"tampered")
    with pytest.raises(shoal.DataError, match="wrong checksum"):
        mnist()
    assert not list((tmp_path / "cache" / "mnist").iterdir())
    (folder / f"{IMAGES}.gz").unlink()
    with pytest.raises(shoal.DataError, match=r"HTTP 404.*set dataset\.path"):
        mnist()
