"""Lazy input, on threads and on a cluster of two processes."""

import os
import pickle
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import dask.array as da
import numpy as np
import pytest
import zarr
from moving_scenes import error, moving_scene

import napari_congeal as nc
from napari_congeal.core.align import align_steps
from napari_congeal.core.parallel import SERIAL_BLAS, add_up, drain, run
from napari_congeal.core.stack import Stack

STACK = (1000 * moving_scene(16, family="rigid")[0]).astype(np.uint16)


class Recorder:
    """An array that notes how many values each read asks for."""

    def __init__(self, data, chunks):
        self.data, self.chunks, self.reads = data, chunks, []
        self.shape, self.dtype, self.ndim = data.shape, data.dtype, data.ndim

    def __getitem__(self, key):
        self.reads.append(self.data[key].size)
        return self.data[key]


@pytest.fixture(scope="module")
def expected():
    return nc.align(STACK)


def stored(kind, folder):
    if kind == "wrapped":
        return da.from_array(STACK, (1, -1, -1))
    if kind == "memmap":
        np.save(folder / "stack.npy", STACK[::-1])
        return np.load(folder / "stack.npy", mmap_mode="r")[::-1]
    array = zarr.create_array(
        folder / "stack.zarr", data=STACK, chunks=(16, 24, 28) if kind == "tiles" else (3, 48, 56)
    )
    if kind in ("zarr", "tiles"):
        return array
    return list(da.from_zarr(array)) if kind == "list" else da.from_zarr(array)


@pytest.mark.parametrize("kind", ["zarr", "tiles", "dask", "wrapped", "memmap", "list"])
def test_lazy_input_gives_the_same_outputs_lazily(expected, tmp_path, kind):
    result = nc.align(data := stored(kind, tmp_path))
    assert (result.transforms.matrices == expected.transforms.matrices).all()
    for name in ("aligned", "valid", "templates", "residuals"):
        lazy, plain = getattr(result, name), getattr(expected, name)
        assert isinstance(lazy, da.Array) and lazy.dtype == plain.dtype
        np.testing.assert_array_equal(lazy.compute(), plain)
    assert (result.entropy == expected.entropy).all()
    assert (result.templates_at(5) == expected.templates[5]).all()
    assert (expected.transforms.apply(data)[5].compute() == expected.aligned[5]).all()


def test_a_long_stack_is_read_in_parts_and_an_output_reads_only_what_is_shown():
    stack, truth = moving_scene(600, (64, 64), reach=2)
    source = Recorder(stack, (1, 64, 64))
    result = nc.align(source, "translation")
    assert error(result.transforms, truth, (64, 64)) < 0.03 and max(source.reads) <= stack.size / 4
    source.reads.clear()
    aligned = result.aligned
    assert source.reads == []
    aligned[300].compute()
    assert 0 < sum(source.reads) <= stack.size / 4


@pytest.mark.parametrize("chunks", [-1, (-1, 16, 16), (7, -1, -1)])
def test_no_chunking_makes_a_read_of_the_whole(chunks):
    source = Recorder(np.zeros((400, 64, 64), np.uint8), None)
    stack = Stack(da.from_array(source, chunks))
    for block in stack.blocks(24) + stack.blocks():
        block.read()
    assert max(source.reads) <= source.data.size / 4


def test_blocks_that_share_a_chunk_read_it_once():
    source = Recorder(np.zeros((64, 512, 512), np.uint8), (16, 512, 512))
    stack = Stack(source)
    drain(run(stack, lambda block: block.read().shape, stack.blocks()))
    assert source.reads == [16 * 512 * 512] * 4


@pytest.mark.parametrize("kind", ["zarr", "dask", "memmap", "list"])
def test_a_block_travels_without_its_pixels(tmp_path, kind):
    import cloudpickle

    message = cloudpickle.dumps(Stack(stored(kind, tmp_path)).block(5, 9))
    assert len(message) < STACK[5:9].nbytes / 2
    assert (pickle.loads(message).read()[:, 0, 0] == STACK[5:9]).all()


def test_a_dask_array_with_a_layer_for_each_image():
    stack = Stack(da.stack([da.full((8, 8), i, np.uint8) for i in range(120)]))
    assert len(stack.data.dask.layers) == 1 and stack.block(7, 9).read().mean() == 7.5


class TestCluster:
    @pytest.fixture(scope="class")
    @classmethod
    def client(cls):
        from distributed import Client

        options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "silence_logs": 50}
        with Client(n_workers=2, threads_per_worker=1, **options) as client:
            yield client

    def test_the_workers_read_and_the_client_does_not(self, expected, client):
        here = os.getpid()

        def only_on_workers(chunk):
            assert os.getpid() != here
            return chunk

        data = da.from_array(STACK, (4, -1, -1)).map_blocks(only_on_workers, meta=STACK[:0])
        result = nc.align(data)
        np.testing.assert_allclose(result.transforms.matrices, expected.transforms.matrices, atol=1e-4)
        np.testing.assert_allclose(result.aligned.compute(), expected.aligned, atol=1)
        np.testing.assert_allclose(result.templates.compute(), expected.templates, atol=0.5)

    def test_persisted_input_errors_and_cancelling(self, client):
        stack = Stack(da.from_array(STACK, (4, -1, -1)).persist())
        summed = drain(add_up(stack, lambda block: block.read().sum(axis=0), stack.blocks()))
        assert (summed == STACK.sum(axis=0)).all()
        with pytest.raises(ZeroDivisionError):
            drain(run(stack, lambda n: 1 / n, [1, 0]))
        steps = run(stack, time.sleep, [0.2] * 16)
        assert next(steps) < 1
        steps.close()
        assert drain(run(stack, abs, [-1, -2])) == [1, 2]

    def test_losing_a_worker_changes_nothing(self, expected, client, tmp_path):
        steps, victim = align_steps(stored("zarr", tmp_path)), None
        try:
            while True:
                if (
                    next(steps).fraction > 0.1
                    and victim is None
                    and any((held := client.has_what()).values())
                ):
                    holder = max(held, key=lambda worker: len(held[worker]))
                    victim = client.run(os.getpid, workers=[holder])[holder]
                    os.kill(victim, getattr(signal, "SIGKILL", signal.SIGTERM))
        except StopIteration as stop:
            result = stop.value
        assert victim not in (None, *client.run(os.getpid).values())
        np.testing.assert_allclose(result.transforms.matrices, expected.transforms.matrices, atol=1e-4)


def test_blas_gets_its_threads_back_whichever_job_ends_last():
    def threads():
        return {library["num_threads"] for library in SERIAL_BLAS.libraries.info()}

    before = threads()
    with ThreadPoolExecutor(1) as other:
        with SERIAL_BLAS:
            other.submit(SERIAL_BLAS.__enter__).result()
        assert threads() <= {1}
        other.submit(SERIAL_BLAS.__exit__).result()
    assert threads() == before
    with SERIAL_BLAS:
        assert threads() <= {1}
