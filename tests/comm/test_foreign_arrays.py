"""Arrays of other libraries that are not on a usable GPU. tests/gpu has those that are."""

import numpy as np
import pytest

import shoal


class Foreign:
    """Host memory that says, through DLPack, which kind of device it is on."""

    def __init__(self, device_type):
        self.device_type, self.array = device_type, np.arange(3.0)

    def __dlpack_device__(self):
        return self.device_type, 0

    def __dlpack__(self, stream, max_version):
        return self.array.__dlpack__(max_version=max_version)

    def __array__(self, dtype=None, copy=None):
        return self.array


def test_one_on_the_host_gives_a_numpy_array():
    result = shoal.all_reduce(Foreign(1))
    assert type(result) is np.ndarray and result.tolist() == [0, 1, 2]


def test_one_on_another_kind_of_accelerator_is_refused():
    with pytest.raises(shoal.CollectiveError, match="DLPack type 10: Shoal runs on CPUs and CUDA"):
        shoal.all_reduce(Foreign(10))


def test_a_list_cannot_span_the_host_and_a_gpu():
    with pytest.raises(shoal.CollectiveError, match="both on the host and on a GPU"):
        shoal.blend(np.ones(3), Foreign(2), 1, 1)
