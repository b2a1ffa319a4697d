from fractions import Fraction

import numpy as np
import pytest

import shoal
from shoal.native import native


@pytest.mark.parametrize("instruction_set", native.instruction_sets())
def test_blend_overwrites_x_with_a_x_plus_b_y(own_workers, instruction_set):
    def check():
        import ml_dtypes  # noqa: F401  (gives NumPy bfloat16)

        random = np.random.default_rng(0)
        for length in (0, 1, 67, 5000):
            for dtype, real in [("float16", "f4"), ("bfloat16", "f4"), ("f4", "f4"), ("f8", "f8")]:
                x, y = random.normal(size=(2, length)).astype(dtype)
                a, b = np.array([0.9, 0.1], real)
                expected = (a * x.astype(real) + b * y.astype(real)).astype(dtype)
                assert shoal.blend(x, y, 0.9, 0.1) is x
                assert x.tobytes() == expected.tobytes()
            for dtype in ("i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8"):
                x, y = random.integers(0, 128, (2, length)).astype(dtype)
                expected = np.rint(0.25 * x + 0.75 * y)
                np.testing.assert_array_equal(shoal.blend(x, y, 0.25, 0.75), expected)
        # Halfway between each float16 and the next: every case of rounding, up to infinity.
        low = np.arange(0x7C00, dtype=np.uint16)
        x, y = low.view(np.float16).copy(), (low + 1).view(np.float16)
        expected = (x.astype("f4") / 2 + y.astype("f4") / 2).astype(np.float16)
        assert shoal.blend(x, y, 0.5, 0.5).tobytes() == expected.tobytes()

    own_workers(1, SHOAL_INSTRUCTION_SET=instruction_set).run(check)


def test_integers_saturate_and_keep_all_64_bits():
    x = np.array([100, -100], np.int8)
    assert shoal.blend(x, x, 1, 1).tolist() == [127, -128]
    big = np.array([2**63 + 1], np.uint64)
    assert shoal.blend(big, np.array([2], np.uint64), 1, 1).tolist() == [2**63 + 3]


def test_64_bit_integers_round_as_exact_fractions_do():
    random = np.random.default_rng(0)
    x, y = random.integers(-(2**63), 2**63, (2, 500))
    for a, b in [(0.9, 0.1), (0.5, 0.5), (1.5, -2), (1e30, 1)]:
        exact = (Fraction(a) * int(p) + Fraction(b) * int(q) for p, q in zip(x, y, strict=True))
        expected = [min(max(round(value), -(2**63)), 2**63 - 1) for value in exact]
        assert shoal.blend(x.copy(), y, a, b).tolist() == expected


def test_arrays_that_do_not_match_are_refused():
    with pytest.raises(shoal.CollectiveError, match=r"float64 of shape \(3,\) with float32"):
        shoal.blend(np.ones(3), np.ones(3, np.float32), 1, 1)


def test_an_instruction_set_that_is_not_there_is_an_error(own_workers):
    def check():
        with pytest.raises(shoal.CollectiveError, match=r"avx9 cannot run here.*portable"):
            shoal.all_reduce(1.0)

    own_workers(1, SHOAL_INSTRUCTION_SET="avx9").run(check)
