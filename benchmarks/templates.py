"""Time the templates, the maps and a change of λ, once the warps are known.

python benchmarks/templates.py
"""

import time

import numpy as np
from scipy.ndimage import gaussian_filter

import napari_congeal as nc

OUTPUTS = ("templates", "residuals", "mean", "entropy", "distortion")


def timed(work):
    """The least wall time and CPU time of three runs, in ms."""
    runs = []
    for _ in range(3):
        start = time.perf_counter(), time.process_time()
        work()
        runs.append(np.subtract((time.perf_counter(), time.process_time()), start))
    return 1e3 * np.min(runs, 0)


def row(stack, transform):
    result = nc.align(stack, transform, progress=False)
    wall, cpu = timed(lambda: list(result.with_stack(stack).compute(*OUTPUTS)))
    list(result.compute("entropy"))
    first = timed(lambda: result.with_lam(2 * result.lam).templates_at(1))[0]
    whole = timed(lambda: list(result.with_lam(2 * result.lam).compute(*OUTPUTS)))[0]
    one = timed(lambda: result.templates_at(1))[0]
    times = (wall, cpu * 512**2 / stack.size, one, first, whole)
    return [f"{len(stack)} × {stack.shape[1]}²", *(f"{each:.1f}" for each in times)]


def main():
    print("| stack | all five, ms | their CPU ms for 512² pixels | one template, ms", end=" ")
    print("| new λ: maps and one template, ms | new λ: all five, ms |\n" + "|---" * 6 + "|")
    print("|", " | ".join(row(nc.datasets.digits().data, "affine")), "|")
    rng = np.random.default_rng(0)
    for count, size in ((400, 64), (60, 512), (8, 2048)):
        scene = gaussian_filter(rng.standard_normal((size + 8, size + 8), np.float32), 2)
        stack = np.array([scene[y : y + size, x : x + size] for y, x in rng.integers(0, 8, (count, 2))])
        stack += 0.04 * rng.standard_normal(stack.shape, np.float32)
        print("|", " | ".join(row(stack, "rigid")), "|")


if __name__ == "__main__":
    main()
