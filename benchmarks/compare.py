"""Run the peers beside napari-congeal, and rewrite the tables and the plot in docs/benchmarks.md.

    pip install -e ".[benchmarks]"
    python benchmarks/compare.py [--data FOLDER] [TABLE ...]

`landmarks` and `digits` need the data folder that docs/benchmarks.md describes. Run it on an idle machine.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import time
import warnings
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from breadth import breadth
from yardstick import suites
from yardstick.cases import FAULTS, faulty, scene, simulate
from yardstick.scores import spread, strays
from yardstick.tools import TOOLS, mapper_of

import napari_congeal as nc

DOCS = Path(__file__).parent.parent / "docs"
SEEDS = (4, 5, 6)


def run(name, case, repeats=1):
    """The error in pixels, and the median of the milliseconds an image."""
    results = [suites.run(TOOLS[name][0], case) for _ in range(repeats)]
    return results[0][0], np.median([ms for _, ms in results])


def warm(name, transform):
    run(name, simulate(scene("camera", 128), 8, 96, transform, 0.1, 0, 2))


def seconds(function, repeats=3):
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return np.median(times)


def six_layers(stack, transform):
    names = "aligned", "templates", "mean", "entropy", "distortion", "residuals"
    list(nc.align(stack, transform).compute(*names))


def speed(_):
    yield (
        "case",
        "bound",
        "ours",
        "`ecc`",
        "`stackreg-first`",
        "`phase`",
        "× `ecc`",
        "× `stackreg-first`",
        "six layers, × `ecc`",
    )
    figure, axes = plt.subplots(1, 3, figsize=(10, 3.2), sharey=True, layout="constrained")
    for number, (title, case) in enumerate(suites.speed(SEEDS[0])):
        names = [
            name for name in ("congeal", "ecc", "stackreg-first", "phase") if case.transform in TOOLS[name][1]
        ]
        runs, layers = defaultdict(list), []
        for turn in range(5):  # in turns, so that a slow spell of the machine falls on all
            for name in names:
                if not turn:
                    warm(name, case.transform)
                if name != "stackreg-first" or not turn:
                    runs[name].append(run(name, case))
            layers.append(1e3 * seconds(partial(six_layers, case.stack, case.transform), 1) / len(case.stack))
        got = {name: np.median(runs[name], 0) for name in names}
        cells = [f"{error:.2g} / {float(f'{ms:.3g}'):g}" for error, ms in got.values()] + [""] * (
            4 - len(got)
        )
        ratios = [got[name][1] / got["congeal"][1] for name in ("ecc", "stackreg-first")]
        yield (
            title.replace("x", " × ", 1).replace(" " + case.transform, "², " + case.transform),
            f"{case.bound:.2g}",
            *cells,
            f"{ratios[0]:.1f}",
            f"{ratios[1]:.0f}",
            f"{got['ecc'][1] / np.median(layers):.1f}",
        )
        plot = axes[number // 3]
        for colour, (name, (error, ms)) in enumerate(got.items()):
            plot.loglog(
                ms, error / case.bound, "osD"[number % 3], c=f"C{colour}", label=None if number else name
            )
        plot.set(title=title.split()[0].replace("x", " × ") + "²", xlabel="ms an image")
    axes[0].set_ylabel("error ÷ Cramér-Rao bound")
    figure.legend(loc="outside right center", title="● translation\n■ rigid\n◆ affine")
    figure.savefig(DOCS / "images" / "error-against-time.png", dpi=90)


def accuracy(_):
    yield "case", "bound", "ours", "÷ bound", "reported ÷ real error", "`ecc-classic`"
    rows = defaultdict(list)
    for seed in SEEDS:
        for title, case in suites.accuracy(seed):
            if case.bound:
                reported = np.sqrt((nc.align(case.stack, case.transform).quality.standard_error ** 2).mean())
                rows[title].append(
                    (case.bound, run("congeal", case)[0], reported, run("ecc-classic", case)[0])
                )
    for title, values in rows.items():
        bound, ours, reported, peer = np.sqrt(np.square(values).mean(0))
        yield (
            title,
            f"{bound:.4f}",
            f"{ours:.4f}",
            f"{ours / bound:.2f}",
            f"{reported / ours:.2f}",
            f"{peer:.4f}",
        )


def faults(_):
    yield (
        "fault",
        "immuno, translation",
        "immuno, rigid",
        "cell, translation",
        "cell, rigid",
        "`ecc-classic`, immuno",
    )
    worst, counts = defaultdict(lambda: np.zeros(5)), np.zeros(4, int)
    for seed in SEEDS:
        for title, case in suites.faults(seed):
            name, fault = title.split()
            good = ~np.isin(np.arange(len(case.stack)), case.spoiled)
            for column, transform in enumerate(("translation", "rigid"), 2 * (name == "cell")):
                result = nc.align(case.stack, transform)
                mapped = mapper_of(result)(case.landmarks)
                worst[fault][column] = max(worst[fault][column], spread(case.landmarks[good], mapped[good]))
                off, flagged = (strays(mapped) > 1) | ~good, result.flagged
                counts += [off.sum(), (off & flagged).sum(), (~off).sum(), (~off & flagged).sum()]
            if name != "cell":
                worst[fault][4] = max(worst[fault][4], run("ecc-classic", case)[0])
    for fault, values in worst.items():
        yield fault.replace("+", " + "), *(f"{value:.3f}" for value in values)
    yield (
        "flagged, in our four columns",
        "{1} of {0} blank or over 1 px off".format(*counts),
        "{3} of the other {2}".format(*counts),
        "",
        "",
        "",
    )


def mixtures(_):
    names = "astronaut brick camera cell chelsea coffee coins grass gravel hubble_deep_field"
    names += " immunohistochemistry moon page retina rocket text"
    motions = "none", "slow-drift", "long-drift", "stage-jump"
    others = [fault for fault in FAULTS if "+" not in fault and fault not in (*motions, "photon-noise")]
    rng = np.random.default_rng(SEEDS[0])
    yield "motion", "runs", "median error", "all within 1 px", "flagged where wrong", "silent"
    for motion in motions:
        errors, counts = [], np.zeros(3, int)
        for name, transform in product(names.split(), ["translation", "rigid"] * 3):
            case = faulty(name, "+".join([motion, *rng.choice(others, 2, False)]), rng.integers(1000, 2000))
            result = nc.align(case.stack, transform)
            mapped, flagged = (
                np.delete(each, case.spoiled, 0)
                for each in (mapper_of(result)(case.landmarks), result.flagged)
            )
            errors.append(spread(np.delete(case.landmarks, case.spoiled, 0), mapped))
            silent = not flagged.all() and strays(mapped[~flagged]).max() > 1
            counts[2 if silent else int(strays(mapped).max() > 1)] += 1
        yield motion.replace("none", "drift"), str(len(errors)), f"{np.median(errors):.3f}", *map(str, counts)


def landmarks(data):
    yield "case", "ours", "ms an image", "`elastix-variance`", "ms an image", "× as fast"
    rigid = simulate(scene("immunohistochemistry", 350), 40, 256, "rigid", 0.3, SEEDS[0])
    cases = [
        *suites.landmarks(data),
        list(suites.accuracy(SEEDS[0]))[-1],
        ("immuno bspline, rigid motion only", replace(rigid, transform="bspline")),
    ]
    warm("congeal", "bspline")
    warm("elastix-variance", "affine")
    for title, case in cases:
        ours = run("congeal", case, 3)
        peer = ["", "", ""]
        if case.transform == "bspline" and case.bound is None:
            error, ms = run("elastix-variance", case)
            peer = [f"{error:.3g}", f"{ms:.0f}", f"{ms / ours[1]:.0f}"]
        yield title, f"{ours[0]:.3g}", f"{ours[1]:.0f}", *peer


def digits(data):
    yield "aligner", "likeness", "degenerate warps of 2,000"
    for name in ("congeal", "ecc-classic"):
        likeness, degenerate = np.transpose(
            [suites.run_digit(TOOLS[name][0], data, digit) for digit in range(10)]
        )
        yield f"`{name}`", f"{likeness.mean():.3f}", f"{degenerate.sum():.0f}"


def scaling(_):
    def timed(count, size):
        stack = simulate(
            scene("immunohistochemistry", int(1.35 * size)), 20, size, "rigid", 0.0, SEEDS[0]
        ).stack
        stack = stack[np.arange(count) % 20] * 3000
        stack = (stack + np.random.default_rng(0).normal(500, 150, stack.shape)).clip(0).astype("u2")
        return stack, seconds(lambda: nc.align(stack).aligned, 9)

    def fresh(code, **environment):
        lines = "import time", "t = time.perf_counter()", "import napari_congeal as nc", code
        script = "; ".join([*lines, "print(time.perf_counter() - t)"])
        return float(subprocess.check_output([sys.executable, "-c", script], env=os.environ | environment))

    yield "what", "measured"
    stack, base = timed(50, 403)
    yield "ten times the images (50 of 403², uint16)", f"{timed(500, 403)[1] / base:.1f} times the time"
    yield "ten times the pixels", f"{timed(50, 1274)[1] / base:.1f} times the time"
    with tempfile.TemporaryDirectory() as folder:
        np.save(path := Path(folder, "stack.npy"), np.tile(stack, (4, 1, 1)))
        load = f"import numpy as np; s = np.load({str(path)!r})"
        for title, job, repeats in (
            ("200 images", "nc.align(s).aligned", 8),
            ("20 images", "nc.align(s[:20]).aligned", 30),
            ("20 images, B-spline", "nc.align(s[:20], 'bspline').aligned", 3),
        ):
            again = f"{load}; {job}; t = time.perf_counter(); [{job}.shape for _ in range({repeats})]"
            one, two = np.median([[fresh(again, NUMBA_NUM_THREADS=n) for n in "12"] for _ in range(3)], 0)
            yield f"two threads against one, {title}", f"{one / two:.2f} times as fast"
        block = np.ones((2, 2**25), "f4")
        with ThreadPoolExecutor(2) as pool:
            one, two = (
                seconds(lambda each=each: list(each(np.negative, block, block)), 9)
                for each in (map, pool.map)
            )
        yield "the same for numpy's `negative` on 256 MiB", f"{one / two:.2f} times as fast"
        yield "`import napari_congeal`", f"{fresh('0'):.2f} s"
        first = f"{load}[:20]; nc.align(s).aligned"
        yield "import and first result, after installing", f"{fresh(first, NUMBA_CACHE_DIR=folder):.1f} s"
        yield "the same in a later process", f"{fresh(first, NUMBA_CACHE_DIR=folder):.1f} s"


def main():
    tables = {
        table.__name__: table
        for table in (speed, accuracy, faults, mixtures, scaling, breadth, landmarks, digits)
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="TABLE", help=", ".join(tables))
    parser.add_argument("--data", type=Path)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", nc.AlignmentWarning)
    for name in arguments.names or list(tables)[: None if arguments.data else -2]:
        lines = []
        for row in tables[name](arguments.data):
            lines += ["| " + " | ".join(row) + " |"] + ["|---" * len(row) + "|"] * (not lines)
            print("|", " | ".join(row), "|", flush=True)
        page, table = DOCS / "benchmarks.md", "\n".join(lines)
        text = re.sub(
            rf"(<!-- {name} -->\n).*?(<!-- end -->)",
            rf"\1\n{table}\n\n\2",
            page.read_text("utf-8"),
            flags=re.S,
        )
        page.write_text(text, "utf-8")


if __name__ == "__main__":
    main()
