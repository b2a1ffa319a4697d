"""The fused kernels on GPU arrays. csrc/cuda/tests compares every type with the CPU."""

import numpy as np
import pytest

import shoal

SHAPES = [(), (0,), (5, 7), (100_003,)]


@pytest.fixture(params=["torch", "cupy"])
def on_gpu(request):
    library = pytest.importorskip(request.param)
    options = {"device": "cuda"} if request.param == "torch" else {}
    return lambda arrays: [library.asarray(array, **options) for array in arrays]


def arrays(seed):
    random = np.random.default_rng(seed)
    return [random.standard_normal(shape, np.float32) for shape in SHAPES]


def test_a_list_blends_in_place(on_gpu):
    xs = on_gpu(arrays(0))
    assert shoal.blend(xs, on_gpu(arrays(1)), 0.9, 0.1) is xs
    for actual, x, y in zip(xs, arrays(0), arrays(1), strict=True):
        assert actual.tolist() == (np.float32(0.9) * x + np.float32(0.1) * y).tolist()


def test_dot_products_have_the_cpus_bits(on_gpu):
    actual = shoal.dot(on_gpu(arrays(0)), on_gpu(arrays(1)))
    assert actual.tolist() == shoal.dot(arrays(0), arrays(1)).tolist()
    expected = [np.sum(x.astype(float) * y) for x, y in zip(arrays(0), arrays(1), strict=True)]
    np.testing.assert_allclose(actual, expected, rtol=1e-11)


def test_casts_round_as_numpy_does(on_gpu):
    xs = on_gpu(arrays(0))
    halves = shoal.cast(xs, "float16")
    assert [h.tolist() for h in halves] == [x.astype(np.float16).tolist() for x in arrays(0)]
    assert shoal.cast(halves[2], xs[2].dtype).dtype == xs[2].dtype


def test_bad_lists_are_refused_before_anything_changes(on_gpu):
    x, y = on_gpu([np.ones(4, np.float32)] * 2)
    with pytest.raises(shoal.CollectiveError, match="shares memory"):
        shoal.blend([x, x], [y, y], 1, 1)
    with pytest.raises(shoal.CollectiveError, match="host and on a GPU"):
        shoal.blend([x, y], [y, np.ones(4, np.float32)], 1, 1)
    with pytest.raises(shoal.CollectiveError, match="C-contiguous"):
        shoal.blend(x[::2], y[::2], 1, 1)
    assert x.tolist() == [1] * 4
