import functools
import gzip
import hashlib
import http.server
import shutil
import tarfile
import threading

import numpy as np
import pytest

import shoal
from shoal import plugins
from shoal.train import sharding
from support import samples
from support.commands import ROOT
from support.samples import contents, everything

SAMPLE = ROOT / "plugins/datasets/data/mnist_sample"
IMAGES = "train-images-idx3-ubyte"


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(SAMPLE, tmp_path / "my data")


@pytest.mark.parametrize("name", plugins.names("dataset"))
def test_shards_are_disjoint_and_cover_everything_in_a_new_order(tmp_path, name):
    dataset = shoal.create("dataset", name, **samples.options(name, tmp_path))
    known = {row.tobytes(): i for i, row in enumerate(everything(dataset, "train")[0])}
    assert len(known) == dataset.length("train") == (5000 if name == "mnist_sample" else 101)

    def read(epoch, rank):
        shard = sharding.shard(sharding.epoch_order(len(known), 0, epoch), 12, rank, 3)
        batches = sharding.read(dataset, "train", shard)
        return [known[row.tobytes()] for inputs, _ in batches for row in inputs]

    first, second = ([i for rank in range(3) for i in read(epoch, rank)] for epoch in range(2))
    assert sorted(first) == sorted(second) == list(range(len(known))) and first != second


def test_the_labels_of_any_dataset_can_be_read_alone():
    dataset = shoal.create("dataset", "mnist_sample")
    assert np.array_equal(shoal.Dataset.read_labels(dataset, "test"), dataset.read_labels("test"))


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


def test_cifar10_is_downloaded_once_or_read_from_a_folder(mirrored, folder, monkeypatch):
    from shoal_plugins.datasets.cifar10 import CIFAR10

    mnist, requests = mirrored
    images, labels = samples.pictures(20, (32, 32, 3), classes=10)
    archive = samples.write_cifar(folder, images, labels, tests=3)
    monkeypatch.setattr(CIFAR10, "url", mnist.url + archive.name)
    with pytest.raises(shoal.DataError, match="wrong checksum"):
        CIFAR10()
    monkeypatch.setattr(CIFAR10, "sha256", hashlib.sha256(archive.read_bytes()).hexdigest())
    dataset = CIFAR10()
    for split, part in (("train", slice(17)), ("test", slice(17, None))):
        np.testing.assert_allclose(everything(dataset, split)[0], images[part] / 255, rtol=1e-6)
        assert dataset.read_labels(split).tolist() == labels[part].tolist()
    assert contents(CIFAR10()) == contents(CIFAR10(folder)) == contents(dataset)
    assert len(requests) == 2

    with tarfile.open(archive) as packed:
        packed.extractall(folder, filter="data")
    assert contents(CIFAR10(folder)) == contents(dataset)
    (folder / "cifar-10-batches-bin/test_batch.bin").write_bytes(bytes(3000))
    with pytest.raises(shoal.DataError, match=r"test_batch\.bin does not hold .* whole records"):
        CIFAR10(folder)
    (folder / "cifar-10-batches-bin/test_batch.bin").unlink()
    with pytest.raises(shoal.DataError, match=r"Cannot read .*test_batch\.bin"):
        CIFAR10(folder)
    whole = archive.read_bytes()
    for damaged in (whole[:-5000], whole[:-8] + bytes(8)):
        archive.write_bytes(damaged)
        with pytest.raises(shoal.DataError, match="not a whole tar archive"):
            CIFAR10(archive)
    with pytest.raises(shoal.DataError, match="not the pickles of its Python version"):
        CIFAR10(SAMPLE)
