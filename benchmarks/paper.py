"""Regenerate the four figures of Vedaldi and Soatto (2006) on the shipped MNIST digits, and test its claims.

python benchmarks/paper.py [--into docs/images]
"""

import argparse
import warnings
from pathlib import Path

import numpy as np
from congealing import congeal
from matplotlib import rcParams
from matplotlib.figure import Figure
from paper_claims import LAM, align, collapsed, descent, softened, toy, toy_run
from PIL import Image
from scipy.ndimage import affine_transform

import napari_congeal as nc
from napari_congeal.core.parallel import drain
from napari_congeal.core.tradeoff import Path as Descent
from napari_congeal.core.tradeoff import Tradeoff

STAGES = {"search": "Search", "gauss-newton": "Gauss-Newton"}
DIGITS = (0, 1, 2, 3, 4, 7)
LAMS = (1e-3, 3e-3, 1e-2, 3e-2, 1e-1)


def table(header, rows):
    for row in (header, ["---"] * len(header), *rows):
        print("|", " | ".join(map(str, row)), "|")
    print()


def toy_example(figure):
    sweeps = {"gauss-newton": (0, 2, 5, 15, -1), "search": (0, 1, 2, 4, -1)}
    for row, (stages, shown) in zip(figure.subplots(2, 5), sweeps.items(), strict=True):
        path, _ = toy_run(toy(0), stages)
        for axes, sweep in zip(row, np.arange(len(path))[list(shown)], strict=True):
            axes.plot(*path[sweep].reshape(-1, 2).T, "k.", markersize=4, alpha=0.25, markeredgewidth=0)
            axes.plot(*path[: sweep + 1, 0].mean(1).T, "o-", color="#e8590c", markevery=[-1], markersize=4)
            axes.set(xlim=(-13, 13), ylim=(-9, 9), aspect=1, xticks=[], yticks=[], title=f"Sweep {sweep}")
        row[0].set_ylabel(STAGES[stages])
    rows = []
    for radius in (3, 4, 5):
        gradient, search = (
            [toy_run(toy(seed, radius), stages)[1] for seed in range(10)] for stages in sweeps
        )
        rows.append([radius, gradient.count(2), search.count(1)])
    table(
        ["radius of a disc, in σ", "gradient steps end in two modes, of 10", "search ends in one, of 10"],
        rows,
    )


def two_algorithms(figure, results):
    soft = {
        (d, stages): align(softened(nc.datasets.digits(d).data), stages) for d in DIGITS for stages in STAGES
    }
    for row, stages in zip(figure.subfigures(2), STAGES, strict=True):
        result, parts = soft[0, stages], row.subfigures(1, 4, width_ratios=(2, 4, 4, 4))
        row.suptitle(STAGES[stages], fontweight="bold")
        for axes, name, colours in zip(
            parts[0].subplots(2), ("mean", "distortion"), ("gray", "magma"), strict=True
        ):
            axes.imshow(getattr(result, name), colours)
            axes.set(title=name.title(), xticks=[], yticks=[])
        nc.figures.entropy(result, figure=parts[1])
        points = descent(result)[:, :2]
        nc.figures.draw_path(parts[2], Descent(["start"] + [stages] * (len(points) - 1), points, LAM))
        nc.figures.scan_line(result, figure=parts[3])
    for name, runs in (("softened", soft), ("as they are", results)):
        rows = []
        for digit in DIGITS:
            search, newton = (1e3 * descent(runs[digit, stages])[:11, 2] for stages in STAGES)
            costs = (f"{cost:.3f}" for cost in (search[0], search[-1], newton[2]))
            rows.append([digit, *costs, "yes" if newton[2] < search[-1] else "no"])
        table([f"digits, {name}", "not aligned", "search", "2 Gauss-Newton sweeps", "lower"], rows)


def aligned_patterns(figure, results):
    def show(axes, images, title):
        axes.imshow(np.hstack(np.hstack(images.reshape(6, 6, *images.shape[1:]))), "gray", vmin=0, vmax=255)
        axes.set(title=title, xticks=[], yticks=[])

    top, bottom = figure.subplots(2, 4)
    zeros = nc.datasets.digits(0).data
    show(top[0], zeros[:36], "Input")
    show(top[1], results[0, "search"].aligned[:36], "Search")
    show(top[2], results[0, "both"].aligned[:36], "Search, then Gauss-Newton")
    show(top[3], results[0, "both"].with_lam(0.1).templates[:36], "Its templates, λ = 0.1")
    inputs = {digit: nc.datasets.digits(digit).data for digit in DIGITS}
    free = {digit: congeal(images) for digit, images in inputs.items()}
    held = {digit: congeal(images, penalty=1) for digit, images in inputs.items()}
    show(bottom[0], np.concatenate([inputs[digit][:6] for digit in DIGITS]), "Input")
    show(bottom[1], np.concatenate([results[digit, "both"].aligned[:6] for digit in DIGITS]), "Aligned")
    for axes, matrices, title in ((bottom[2], held, "with a penalty"), (bottom[3], free, "no penalty")):
        pairs = (
            pair for d in DIGITS for pair in zip(inputs[d][:6], np.linalg.inv(matrices[d][:6]), strict=True)
        )
        show(axes, np.array([affine_transform(*pair, order=1) for pair in pairs]), f"Congealing, {title}")
    methods = {
        "napari-congeal, no penalty": [results[digit, "both"].transforms.matrices for digit in DIGITS],
        "congealing, no penalty": list(free.values()),
        "congealing, no penalty, mean warp removed": [
            congeal(images, centre=True) for images in inputs.values()
        ],
        "congealing with a penalty": list(held.values()),
    }
    rows = [
        [name, collapsed(matrices := np.concatenate(parts)), f"{np.median(np.linalg.det(matrices)):.2f}"]
        for name, parts in methods.items()
    ]
    table(["method", f"collapsed, of {len(matrices)}", "median area"], rows)


def balance(figure, results):
    left, right = figure.subfigures(1, 2, width_ratios=(2, 3))
    nc.figures.curve(results[2, "both"].with_lam(0.03), left)
    nc.figures.by_lambda(results[2, "both"], figure=right)
    rows = []
    for digit in DIGITS:
        curves = [drain(Tradeoff(results[digit, "both"].with_lam(lam)).curve()) for lam in LAMS]
        falls = (np.diff(curves[0].points, axis=0) * (-1, 1) >= 0).all()
        rows.append([digit, "yes" if falls else "no", *(f"{each.slope / each.lam:.2f}" for each in curves)])
    table(["digit", "D(R) falls", *(f"λ = {lam:g}" for lam in LAMS)], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--into", type=Path, default=Path(__file__).parents[1] / "docs" / "images")
    folder = parser.parse_args().into
    folder.mkdir(parents=True, exist_ok=True)
    warnings.simplefilter("ignore", nc.AlignmentWarning)
    rcParams["font.size"] = 9
    results = {
        (d, stages): align(nc.datasets.digits(d).data, stages) for d in DIGITS for stages in (*STAGES, "both")
    }
    figures = [
        ("Modes on the toy problem", (10, 3.2), toy_example, ()),
        ("Cost (3) for a pixel, times 1000", (11, 7.5), two_algorithms, (results,)),
        ("Collapse", (9, 5), aligned_patterns, (results,)),
        ("The slope of D(R), over λ", (10, 4), balance, (results,)),
    ]
    for number, (title, size, draw, inputs) in enumerate(figures, 1):
        print(f"{number}. {title}\n")
        draw(figure := Figure(size, layout="constrained"), *inputs)
        figure.savefig(path := folder / f"paper-{number}.png", dpi=90)
        Image.open(path).convert("RGB").quantize(256, Image.Quantize.MAXCOVERAGE, kmeans=2).save(
            path, optimize=True
        )


if __name__ == "__main__":
    main()
