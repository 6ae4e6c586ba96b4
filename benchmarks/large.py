"""Time and peak memory on long recordings. Each figure comes from a process of its own. Linux only.

python benchmarks/large.py [--frames 4000] [--folder SCRATCH]
"""

import argparse
import ctypes
import json
import resource
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import dask.array as da
import imagecodecs
import numpy as np
import psutil
import zarr
from scipy import ndimage

import napari_congeal as nc
from napari_congeal.core.parallel import each

SIDE, MIB = 512, 2**20


def record(path: Path, count: int) -> None:
    """A noisy uint16 recording whose field of view wanders by thirds of a pixel."""
    rng = np.random.default_rng(0)
    scene = ndimage.gaussian_filter(rng.normal(size=(3 * (SIDE + 40),) * 2), 7)
    scene = (2000 + 300 * scene / scene.std()).astype(np.uint16)
    noise = rng.poisson(900, (2 * SIDE, 2 * SIDE)).astype(np.uint16)
    path_of_view = 60 + 30 * np.sin(np.linspace(0, 9, count)[:, None] + [0, 2]) + rng.normal(0, 3, (count, 2))
    corners, seeds = path_of_view.round().astype(int), rng.integers(0, SIDE, (count, 2))
    array = zarr.create_array(
        path, shape=(count, SIDE, SIDE), chunks=(1, SIDE, SIDE), dtype="u2", dimension_names=list("tyx"),
        attributes={"truth": (corners / 3).tolist()},
    )  # fmt: skip

    def write(i: int) -> None:
        (y, x), (v, u) = corners[i], seeds[i]
        array[i] = scene[y::3, x::3][:SIDE, :SIDE] + noise[v : v + SIDE, u : u + SIDE]

    with ThreadPoolExecutor() as pool:
        list(pool.map(write, range(count)))


def memory(name: str) -> float:
    """A figure from the kernel's account of this process, in MiB."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) / 1024 for line in lines if line.startswith(name))


def opened(kind: str, source: zarr.Array, tiff: Path):
    if kind == "TIFF":
        nc.io.write_stack(tiff, source, "TYX", overwrite=True)
        return nc.io.read_stack(tiff, lazy=True).data
    return source[:] if kind == "numpy" else da.from_zarr(source) if kind == "dask" else source


def decoding(path: Path) -> float:
    """The seconds that all cores take to read and decompress every chunk once, with no zarr in between."""
    files, start = list(path.glob("c/*/0/0")), time.perf_counter()
    each(lambda file: len(imagecodecs.zstd_decode(file.read_bytes())), files)
    return time.perf_counter() - start


def measure(job: str, path: Path, limit: int) -> dict[str, float]:
    if limit:
        resource.setrlimit(resource.RLIMIT_DATA, (limit * MIB, limit * MIB))
    source = zarr.open_array(path, mode="r")
    warm = nc.align(source[:4])  # load the kernels and the libraries, which is no part of the job
    nc.io.write_stack(
        path.with_name("warm.zarr"), warm.transforms.apply(zarr.array(source[:4])), "TYX", overwrite=True
    )
    del warm
    stack = opened(job.replace(",", "").split()[0], source, path.with_name("in.ome.tif"))
    ctypes.CDLL(None).malloc_trim(0)  # or the job would reuse freed memory unseen
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, start, cpu = memory("VmRSS"), time.perf_counter(), time.process_time()
    result = nc.align(stack, progress=False)
    if job.endswith("to zarr"):
        nc.io.write_stack(path.with_name("out.zarr"), result.aligned, "TYX", overwrite=True)
    elif job == "numpy to numpy":
        before += result.aligned.nbytes / MIB
    elif job == "numpy, all outputs":
        list(result.compute("aligned", "templates", "residuals", "mean"))
        before += 5 * stack.nbytes / MIB
    else:
        np.asarray(result.aligned)
    figures = {
        "seconds": time.perf_counter() - start,
        "cpu": time.process_time() - cpu,
        "peak": memory("VmHWM"),
    }
    shifts = result.quality[["shift_y", "shift_x"]].to_numpy() - source.attrs["truth"]
    figures |= {"beyond": figures["peak"] - before, "error": float(np.sqrt(shifts.var(axis=0).sum()))}
    if job == "zarr to zarr":
        waits = []
        for frame in np.random.default_rng(0).integers(source.shape[0], size=9):
            start = time.perf_counter()
            np.asarray(result.aligned[frame])
            waits.append(time.perf_counter() - start)
        figures["frame"] = 1000 * float(np.median(waits))
    return figures


def traffic(path: Path) -> float:
    """The MiB that a cluster of two workers sends to align a stack. Nothing else should use loopback."""
    from distributed import Client

    with Client(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0"):
        before = psutil.net_io_counters(pernic=True)["lo"].bytes_sent
        nc.align(zarr.open_array(path, mode="r"), progress=False)
        return (psutil.net_io_counters(pernic=True)["lo"].bytes_sent - before) / MIB


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--frames", type=int, default=4000, help="the long stack; the short one is a tenth")
    parser.add_argument("--folder", help="where to put the scratch files, about 1 MiB a frame")
    parser.add_argument("--job", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.job:
        print(json.dumps(measure(options.job[0], Path(options.job[1]), int(options.job[2]))))
        return
    long, short = options.frames, options.frames // 10
    jobs = [
        ("zarr to zarr", short, 0),
        ("zarr to zarr", long, 1024),
        ("numpy to zarr", short, 0),
        ("zarr to numpy", short, 0),
        ("numpy to numpy", short, 0),
        ("numpy to numpy", 100, 0),
        ("numpy, all outputs", 100, 0),
        ("dask to numpy", short, 0),
        ("TIFF to numpy", short, 0),
    ]
    print("| job | frames | input, MiB | limit, MiB | seconds | CPU, s | peak, MiB | working, MiB | error |")
    print("|---|--:|--:|--:|--:|--:|--:|--:|--:|")
    rows = []
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        for job, count, limit in jobs:
            if not (path := Path(folder, f"{count}.zarr")).exists():
                record(path, count)
            rows.append(
                row := json.loads(
                    subprocess.check_output([sys.executable, __file__, "--job", job, path, str(limit)])
                )
            )
            figures = "{seconds:.2f} | {cpu:.2f} | {peak:.0f} | {beyond:.0f} | {error:.4f}".format(**row)
            print(f"| {job} | {count} | {count / 2:.0f} | {limit or ''} | {figures} |", flush=True)
        floor = min(decoding(Path(folder, f"{short}.zarr")) for _ in range(3))
        sent = traffic(Path(folder, f"{short}.zarr"))
    print("\n| comparison | measured | target |\n|---|--:|--:|")
    for name, value, target in [
        ("peak memory, long over short", rows[1]["peak"] / rows[0]["peak"], 1.3),
        ("time, long over short", rows[1]["seconds"] / rows[0]["seconds"], 11),
        ("time, zarr input over numpy, written to zarr", rows[0]["seconds"] / rows[2]["seconds"], 1.5),
        ("time, zarr input over numpy, kept in memory", rows[3]["seconds"] / rows[4]["seconds"], 1.5),
        ("the same for a dask array of the zarr", rows[7]["seconds"] / rows[4]["seconds"], 1.5),
        ("the same for TIFF", rows[8]["seconds"] / rows[4]["seconds"], 1.5),
        ("seconds to decode the short stack once", floor, ""),
        ("working memory over the input, 100 frames", rows[5]["beyond"] / 50, 2),
        ("the same with all outputs", rows[6]["beyond"] / 50, 2),
        ("milliseconds to show one aligned frame of the long stack", rows[1]["frame"], 100),
        ("MiB sent within a cluster of two workers to align the short stack", sent, ""),
    ]:
        print(f"| {name} | {value:.2f} | {target} |")


if __name__ == "__main__":
    main()
