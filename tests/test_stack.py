"""Reading any layout in blocks, and mapping over the blocks."""

import threading
import time

import dask.array as da
import numpy as np
import pytest
import zarr
from threadpoolctl import threadpool_info, threadpool_limits

from napari_congeal.core.parallel import THREADS, add_up, drain, run
from napari_congeal.core.stack import Stack


def read_all(stack):
    return np.concatenate([block.read() for block in stack.blocks()])


@pytest.mark.parametrize("seed", range(40))
def test_any_axis_order_dtype_and_chunking_reads_the_same(seed):
    rng = np.random.default_rng(seed)
    sizes = dict(zip("TCZYX", rng.integers([1, 1, 1, 2, 2], [20, 4, 4, 8, 8]).tolist(), strict=True))
    letters = [a for a in "TCZYX" if a in "TYX" or rng.random() < 0.6]
    plain = rng.integers(0, 100, [sizes[a] if a in letters else 1 for a in "TCZYX"])
    axes, planar = "".join(rng.permutation(letters)), bool(rng.integers(2))
    data = plain.reshape([sizes[a] for a in letters]).transpose([letters.index(a) for a in axes])
    data = data.astype(rng.choice(["u1", "i1", ">u2", "i4", ">i8", "f2", ">f4", "f8"]))
    chunks = tuple(int(rng.integers((n + 2) // 3, n + 1)) for n in data.shape)
    held = [data, da.from_array(data, chunks), zarr.array(data, chunks=chunks)][seed % 3]
    stack = Stack(held, axes, planar=planar)
    values = read_all(stack)
    assert values.dtype == np.float32 and stack.lazy == (seed % 3 > 0)
    np.testing.assert_array_equal(
        values, plain.reshape(len(plain), -1, 1, *plain.shape[3:]) if planar else plain
    )
    np.testing.assert_array_equal(stack.layout.outward(values), data)
    for block in stack.blocks(3):
        assert block.read().flags.c_contiguous
        np.testing.assert_array_equal(block.read(), values[block.index])


@pytest.mark.parametrize("count", [2, 33, 257, 5000])
def test_a_sample_of_blocks_spans_the_stack(count):
    stack = Stack(np.zeros((count, 8, 8), np.uint8))
    index = np.concatenate([block.index for block in stack.blocks(64)])
    assert len(index) == min(count, 64) and (np.diff(index) > 0).all()
    assert (index[0], index[-1]) == (0, count - 1) and np.diff(index).max() <= count / 16 + 1


@pytest.mark.parametrize("axes", ["YX", "ZYX", "CZYX", "TZYX", "TYX", "TCZYX"])
def test_a_mask_may_leave_axes_out(axes):
    sizes = dict(zip("TCZYX", (4, 2, 3, 5, 6), strict=True))
    mask = np.random.default_rng(0).random([sizes[a] for a in axes]) > 0.5
    seen = ~np.isnan(read_all(Stack(np.ones(list(sizes.values())), "TCZYX", mask=mask)))
    assert (seen == mask.reshape([sizes[a] if a in axes else 1 for a in sizes])).all()


def test_lists_are_padded_and_masked_arrays_keep_their_mask():
    values = read_all(Stack([np.ones((5, 6), np.uint8), np.ones((7, 5), np.int16)]))
    assert values.shape == (2, 1, 1, 7, 6) and np.nansum(values, axis=(1, 2, 3, 4)).tolist() == [30, 35]
    data = np.ma.masked_equal(np.arange(60).reshape(2, 5, 6), 7)
    assert np.flatnonzero(np.isnan(read_all(Stack(data)))).tolist() == [7]


def test_channels_are_the_users_and_alpha_is_left_out():
    assert Stack(np.zeros((2, 8, 8, 4), np.uint8)).select(None) == [0, 1, 2]
    assert Stack(np.zeros((2, 8, 8, 4), np.uint16), "TYXC").select(None) == [0, 1, 2, 3]
    assert Stack(np.zeros((2, 3, 2, 8, 8)), "TZCYX", planar=True).select([1]) == [3, 4, 5]


def test_results_and_sums_keep_their_order():
    def late(i):
        time.sleep(0.01 * (i % 2 == 0))
        return np.float32([[1e8, 1, -1e8, 1][i]])

    assert np.ravel(drain(run(None, late, range(4)))).tolist() == [1e8, 1, -1e8, 1]
    assert drain(add_up(None, late, range(4))) == 1


def test_overlapping_jobs_leave_blas_as_it_was():
    with threadpool_limits(2, "blas"):
        before = threadpool_info()
        first, second = run(None, abs, [1, 2]), run(None, abs, [1, 2])
        next(first), next(second)
        drain(first), drain(second)
        assert threadpool_info() == before


def test_closing_stops_the_work_even_in_a_long_call():
    started, release = [], threading.Event()
    steps = run(None, lambda i: (started.append(i), release.wait(5)), range(1000))
    assert next(steps) == 0
    steps.close()
    release.set()
    drain(run(None, int, range(THREADS)))
    assert len(started) <= THREADS
