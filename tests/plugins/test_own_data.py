"""The datasets that read a user's arrays, pictures and text."""

import numpy as np
import pytest
from PIL import Image

import shoal
from support import samples
from support.samples import contents, everything


def rows(dataset, split):
    return {row.tobytes() for row in everything(dataset, split)[0]}


@pytest.mark.parametrize("name", ["npz", "csv", "images", "text"])
def test_the_held_out_part_is_seeded_and_apart(tmp_path, name):
    options = samples.options(name, tmp_path, count=40) | {"test_fraction": 0.25}
    one, other = (shoal.create("dataset", name, **options, split_seed=seed) for seed in (0, 1))
    assert (len(rows(one, "train")), len(rows(one, "test"))) == (30, 10)
    assert not rows(one, "train") & rows(one, "test")
    assert contents(one) != contents(other)
    with pytest.raises(shoal.DataError, match="training and the test data are both"):
        shoal.create("dataset", name, **options, test_path=options["path"])
    with pytest.raises(shoal.DataError, match="nowhere"):
        shoal.create("dataset", name, path=tmp_path / "nowhere")


def npz(tmp_path, options=None, **arrays):
    np.savez_compressed(tmp_path / "data.npz", **arrays)
    return shoal.create("dataset", "npz", path=tmp_path / "data.npz", **options or {})


X, Y = np.arange(60.0).reshape(20, 3), np.arange(20) % 3


def test_copies_of_an_example_stay_on_one_side_in_any_order(tmp_path):
    x, y = np.tile(X, (5, 1)), np.tile(Y, 5)
    dataset, backwards = npz(tmp_path, x=x, y=y), npz(tmp_path, x=x[::-1], y=y[::-1])
    assert dataset.length("test") == 10 and not rows(dataset, "train") & rows(dataset, "test")
    assert rows(dataset, "test") == rows(backwards, "test")


@pytest.mark.parametrize(
    "arrays",
    [
        {"X": np.asfortranarray(X), "y": Y[:, None]},
        {"arr_0": X.astype(">i4"), "arr_1": Y.astype(float)},
        {"inputs": X.astype(np.uint8), "labels": np.array(["a", "b", "c"])[Y]},
        {"x": X, "y": np.array([-1, 2, 10])[Y]},
    ],
)
def test_arrays_in_other_forms_give_the_same_examples(tmp_path, arrays):
    assert contents(npz(tmp_path, **arrays)) == contents(npz(tmp_path, x=X, y=Y))


def test_a_given_split_is_kept_and_pixels_are_scaled(tmp_path):
    x, y = samples.pictures(6, (4, 5))
    arrays = {"train_a": x[:4], "train_b": y[:4] + 1, "test_a": x[4:], "test_b": y[4:] + 1}
    dataset = npz(tmp_path, {"inputs": "a", "labels": "b"}, **arrays)
    inputs, labels = everything(dataset, "test")
    np.testing.assert_allclose(inputs, x[4:] / 255, rtol=1e-6)
    assert labels.tolist() == [0, 1] and dataset.class_names == ["1", "2"]


def test_integers_of_one_shape_are_sequences(tmp_path):
    dataset = npz(tmp_path, x=X.astype(int), y=X.astype(int) % 4 - 1)
    inputs, labels = everything(dataset, "train")
    assert (dataset.label_shape, dataset.classes) == ((3,), 60)
    assert np.array_equal(labels, inputs % 4 - 1)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": X, "y": Y.astype(object)}, "y cannot be read without pickle"),
        ({"a": X, "b": Y}, "holds the arrays a, b, and not x and y"),
        ({"x": X, "y": Y[1:]}, "20 inputs, but 19 labels"),
        ({"x": X, "y": Y / 2}, "has the label 0.5"),
        ({"x": X, "y": np.eye(3)[Y]}, "one-hot"),
        ({"x": X.astype(int), "y": np.eye(3, dtype=int)[Y]}, "one-hot"),
        ({"x": X, "y": Y * 0}, "1 different label,"),
        ({"x": X * 0, "y": Y}, "two different examples"),
        ({"x": X[:0], "y": Y[:0]}, "no examples"),
        ({"x": np.where(X == 22, np.nan, X), "y": Y}, "input 7 holds NaN"),
        ({"x_train": X, "y_train": Y, "x_test": X, "y_test": Y + 1}, "test label '3', which no"),
        ({"x_train": X, "y_train": Y, "x_test": X[:, :2], "y_test": Y}, r"of shape \(2,\)"),
    ],
)
def test_unusable_arrays_are_refused(tmp_path, arrays, message):
    with pytest.raises(shoal.DataError, match=message):
        npz(tmp_path, **arrays)


def test_a_truncated_archive_is_named(tmp_path):
    npz(tmp_path, x=X, y=Y)
    (file := tmp_path / "data.npz").write_bytes(file.read_bytes()[:-40])
    with pytest.raises(shoal.DataError, match=r"data\.npz is not a whole \.npz file"):
        shoal.create("dataset", "npz", path=file)


def test_text_labels_are_the_next_bytes_and_no_byte_is_used_twice(tmp_path):
    (file := tmp_path / "text").write_bytes(bytes(range(256)))
    dataset = shoal.create("dataset", "text", path=file, context=4)
    seen = {}
    for split in ("train", "test"):
        inputs, labels = everything(dataset, split)
        assert np.array_equal(labels, inputs + 1)
        seen[split] = sorted([*inputs[:, 0], *labels.flat])
    assert sorted(seen["train"] + seen["test"]) == list(range(255))
    assert seen["test"] == list(range(seen["test"][0], seen["test"][0] + 25))
    with pytest.raises(shoal.DataError, match=r"256 bytes, and dataset\.context=200 needs"):
        shoal.create("dataset", "text", path=file, context=200)


@pytest.fixture
def album(tmp_path):
    for split in ("train", "val"):
        samples.write_images(tmp_path / split, *samples.pictures(2, (8, 8, 3)))
    return tmp_path


def test_pictures_as_people_have_them(album):
    upright = np.zeros((64, 64, 3), np.uint8)
    upright[:32] = 255
    turned = Image.Exif()
    turned[0x0112] = 6  # to be turned clockwise
    folder = album / "val/kind 0"
    (folder / "0.png").unlink()
    (folder / "trip").mkdir()
    Image.fromarray(np.rot90(upright)).save(folder / "a.JPG", exif=turned)
    Image.new("L", (300, 20), 51).save(folder / "b.PNG")
    Image.new("RGBA", (5, 9), (0, 0, 0, 0)).save(folder / "c.png")
    Image.fromarray(np.full((8, 8), 0x3333, np.uint16)).save(folder / "d.png")
    Image.new("RGB", (8, 8), (255, 0, 0)).convert("P").save(folder / "e.gif")
    Image.new("CMYK", (8, 8), (0, 255, 255, 0)).save(folder / "trip/f.tiff")
    for litter in ("._a.JPG", ".DS_Store", "Thumbs.db", "notes.txt"):
        (folder / litter).write_bytes(b"junk")
    (folder / "loop").symlink_to(album / "val")
    samples.write_images(album / "train/.ipynb_checkpoints", *samples.pictures(1, (8, 8)))
    dataset = shoal.create("dataset", "images", path=album, size=8)
    (photo, *plain, _), labels = everything(dataset, "test")
    assert labels.tolist() == [0] * 6 + [1] and dataset.class_names == ["kind 0", "kind 1"]
    assert photo[:3].min() > 0.95 and photo[5:].max() < 0.05
    for picture, colour in zip(plain, [0.2, 1, 0.2, (1, 0, 0), (1, 0, 0)], strict=True):
        np.testing.assert_allclose(picture, np.broadcast_to(colour, (8, 8, 3)), atol=1e-6)
    grey = shoal.create("dataset", "images", path=album, size=6, channels=1)
    assert everything(grey, "train")[0].shape == (2, 6, 6, 1)


@pytest.mark.parametrize("name", ["cut.png", "phone.HEIC"])
def test_a_damaged_picture_is_named_or_left_out_aloud(album, capsys, name):
    whole = contents(shoal.create("dataset", "images", path=album))
    (album / "train/kind 1" / name).write_bytes((album / "train/kind 1/1.png").read_bytes()[:90])
    with pytest.raises(shoal.DataError, match=rf"{name} is damaged.*skip_damaged=true"):
        shoal.create("dataset", "images", path=album)
    assert contents(shoal.create("dataset", "images", path=album, skip_damaged=True)) == whole
    assert name in capsys.readouterr().err


def test_a_picture_moved_to_another_class_is_seen(album):
    samples.write_images(album / "train", *samples.pictures(3, (8, 8, 3)))
    assert shoal.create("dataset", "images", path=album).read_labels("train").sum() == 1
    (album / "train/kind 0/2.png").rename(album / "train/kind 1/2.png")
    assert shoal.create("dataset", "images", path=album).read_labels("train").sum() == 2
    with pytest.raises(shoal.DataError, match="Make one for each class"):
        shoal.create("dataset", "images", path=album / "train/kind 0")
