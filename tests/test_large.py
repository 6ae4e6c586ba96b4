"""Lazy input, on threads and on a cluster of two processes."""

import os
import pickle
import signal
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import dask.array as da
import numpy as np
import pytest
import zarr
from moving_scenes import error, moving_scene

import napari_congeal as nc
from napari_congeal.core import source as reading
from napari_congeal.core.align import align_steps
from napari_congeal.core.cache import Cache, Key
from napari_congeal.core.parallel import SERIAL_BLAS, add_up, drain, relay, run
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
    assert result.aligned.shape == stack.shape and source.reads == []
    aligned = result.transforms.apply(source)  # result.aligned would find its images in the cache
    source.reads.clear()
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


@pytest.mark.parametrize("chunks", [None, (1, 48, 56), (3, 48, 56)])
def test_a_small_stack_is_read_once_for_the_alignment_and_all_outputs(chunks):
    result = nc.align(source := Recorder(STACK, chunks))
    da.compute(result.aligned, result.templates, result.residuals)
    assert sum(source.reads) == STACK.size


def test_later_passes_over_a_large_stack_find_most_of_the_cache(monkeypatch):
    for name, images in {"CACHE_BYTES": 60, "SMALL_BYTES": 1, "READ_BYTES": 2}.items():
        monkeypatch.setattr(reading, name, images * 64)
    monkeypatch.setattr(reading, "_CACHE", Cache(in_use=3))
    source = Recorder(np.arange(100, dtype=np.uint8).repeat(64).reshape(100, 8, 8), (1, 8, 8))
    stack, read = Stack(source), []
    for limit, images in [(40, 1), (None, 3), (None, 1), (None, 7)]:
        source.reads.clear()
        for block in stack.blocks(limit, images * 64):
            assert (block.read()[:, 0, 0, 0, 0] == block.index).all()
        read.append(sum(source.reads) / 64)
    assert read[:2] == [40, 100] and all(40 <= images <= 46 for images in read[2:])


def test_an_array_that_has_changed_is_read_anew():
    array = zarr.array(STACK, chunks=(1, 48, 56))
    before = Stack(array).blocks()
    assert (before[0].raw()[0][0, 0, 0] == STACK[0]).all()
    array[0] = 7
    assert (Stack(array).blocks()[0].read()[0] == 7).all()


def test_a_lazy_output_follows_edits_of_its_input(expected):
    labels = zarr.zeros(STACK.shape, chunks=(5, 48, 56), dtype="u1")
    moved = expected.transforms.apply(labels, order=0)
    assert not np.asarray(moved).any()
    labels[:] = 3
    assert (np.asarray(moved)[:, 24, 28] == 3).all()


def test_cached_pixels_go_with_the_last_block_that_could_want_them():
    block = Stack(zarr.array(STACK, chunks=(1, 48, 56))).blocks(size=1)[0]
    pixels = weakref.ref(block.raw()[0].base)
    assert pixels() is not None
    del block
    assert pixels() is None


def test_a_thread_that_would_wait_reads_ahead_and_keeps_quiet_about_damage(monkeypatch):
    monkeypatch.setattr(reading, "THREADS", 2)
    started, ahead = threading.Event(), threading.Event()

    class Slow(Recorder):
        def __getitem__(self, key):
            if key[0].start:
                ahead.set()
                raise OSError("damaged")
            started.set()
            assert ahead.wait(10)
            return self.data[key]

    blocks = Stack(Slow(STACK, None)).blocks(size=1)
    with ThreadPoolExecutor(1) as other:
        first = other.submit(blocks[0].read)
        assert started.wait(10) and (blocks[1].read() == STACK[1]).all()
    assert (first.result() == STACK[0]).all()
    with pytest.raises(OSError, match="damaged"):
        blocks[4].read()


def test_the_cache_holds_no_more_than_its_budget():
    cache, loaded = Cache(in_use=2), []
    for number, share in enumerate([0.25] * 6 + [0.75, 2]):
        loaded.append(weakref.ref(cache.get(Key("a", 0, number, share), lambda: np.zeros(1))))
        assert sum(each() is not None for each in loaded) == [1, 2, 3, 4, 4, 4, 2, 0][number]


@pytest.mark.parametrize("kind", ["zarr", "dask", "memmap", "list"])
def test_a_block_travels_without_its_pixels(tmp_path, kind):
    import cloudpickle

    message = cloudpickle.dumps(Stack(stored(kind, tmp_path)).block(5, 9))
    assert len(message) < STACK[5:9].nbytes / 2
    assert (pickle.loads(message).read()[:, 0, 0] == STACK[5:9]).all()


def test_a_dask_array_with_a_layer_for_each_image():
    stack = Stack(da.stack([da.full((8, 8), i, np.uint8) for i in range(120)]))
    assert len(stack.data.array.dask.layers) == 1 and stack.block(7, 9).read().mean() == 7.5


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

    def test_blocks_that_share_a_persisted_chunk_do_not_wait_for_each_other(self, client):
        stack = Stack(da.from_array(STACK, (8, -1, -1)).persist())
        steps = add_up(stack, lambda block: block.read().sum(axis=0), stack.blocks(size=STACK[0].size))
        deadline = time.monotonic() + 60
        summed = drain(relay(steps, lambda _: time.monotonic() < deadline or pytest.fail("It hangs.")))
        assert (summed == STACK.sum(axis=0)).all()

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
