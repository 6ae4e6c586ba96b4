"""The figures of the "Explore λ" widget, for scripts. Each draws into a new or given matplotlib figure.

Examples:
    >>> import napari_congeal as nc
    >>> result = nc.align(nc.datasets.digits().data[:30], "affine", lam=0.01)
    >>> nc.figures.curve(result).savefig("curve.png")
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure

from napari_congeal.core.colours import BLUE, GREEN, GREY, ORANGE
from napari_congeal.core.parallel import drain
from napari_congeal.core.result import Alignment
from napari_congeal.core.tradeoff import Curve, Entropy, Path, Scan, Sheet, Tradeoff

__all__ = ["by_lambda", "curve", "entropy", "path", "scan_line"]


def curve(result: Alignment, figure: Any = None) -> Figure:
    """D(R) over a sweep of λ, with the result's own point and the tangent measured there."""
    return draw_curve(figure, drain(Tradeoff(result).curve()))


def path(result: Alignment, figure: Any = None) -> Figure:
    """The optimiser's sweeps in the rate-distortion plane, with lines of constant cost."""
    return draw_path(figure, drain(Tradeoff(result).path()))


def scan_line(
    result: Alignment,
    start: tuple | None = None,
    end: tuple | None = None,
    channel: int = 0,
    figure: Any = None,
) -> Figure:
    """The density of the templates along a line, before and after alignment.

    Args:
        result: The alignment. Of a volume, the middle plane is shown.
        start: The line's first (y, x), in pixels of the maps. By default, the middle of the left edge.
        end: Its last. By default, the right edge, level with `start`.
        channel: The channel to show.
        figure: A figure or subfigure to draw into.
    """
    return draw_scan(figure, drain(Tradeoff(result).scan(start, end, channel)))


def by_lambda(result: Alignment, images: int = 8, channel: int = 0, figure: Any = None) -> Figure:
    """A grid of templates, a row an image and a column a λ, in the aligned frame and in each image's own."""
    return draw_sheet(figure, drain(Tradeoff(result).sheet(images, channel)))


def entropy(result: Alignment, channel: int = 0, figure: Any = None) -> Figure:
    """The entropy map before and after alignment, and the latter as a surface."""
    return draw_entropy(figure, drain(Tradeoff(result).entropy(channel)))


def _blank(figure: Any) -> Any:
    return Figure((4.8, 4.2), layout="constrained") if figure is None else figure


def _plane(figure: Any) -> Any:
    axes = figure.subplots()
    axes.set(xlabel="Rate R (nats a pixel)", ylabel="Distortion D (a pixel)")
    axes.ticklabel_format(axis="y", scilimits=(-2, 2), useMathText=True)
    axes.locator_params(nbins=5)
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def _hold_limits(axes: Any) -> None:
    axes.set(xlim=axes.get_xlim(), ylim=axes.get_ylim())  # or an endless line would stretch them


def draw_curve(figure: Any, data: Curve) -> Figure:
    axes = _plane(figure := _blank(figure))
    axes.plot(*data.points.T, ".-", color=BLUE, label="D(R)")
    axes.plot(*data.point, "o", color=ORANGE, label=f"λ = {data.lam:.2g}", zorder=3)
    _hold_limits(axes)
    if np.isfinite(data.slope):
        label = f"Tangent, slope {data.slope / data.lam:.2f} λ".replace("-", "−")
        axes.axline(data.point, slope=data.slope, color=GREEN, linestyle="--", linewidth=1, label=label)
    axes.legend(loc="upper right", frameon=False)
    return figure


def draw_path(figure: Any, data: Path) -> Figure:
    axes, (stages, points, lam) = _plane(figure := _blank(figure)), data
    axes.plot(*points.T, color=GREY, linewidth=1)
    for stage in dict.fromkeys(stages):
        marker, colour = {"start": ("D", GREY), "search": ("s", BLUE)}.get(stage, ("o", ORANGE))
        axes.plot(
            *points[np.array(stages) == stage].T, marker, color=colour, markersize=4, label=stage.title()
        )
    axes.margins(0.1)
    _hold_limits(axes)
    (left, right), (low, high) = axes.get_xlim(), axes.get_ylim()
    for n, point in enumerate(np.linspace((left, low), (right, high), 9)[1:-1]):
        label = None if n else f"Equal cost, λ = {lam:.2g}"
        axes.axline(point, slope=-lam, color=GREEN, linestyle="--", linewidth=0.6, label=label, zorder=0)
    figure.legend(loc="outside upper center", ncols=2, frameon=False)
    return figure


def _picture(axes: Any, image: np.ndarray, title: str, **style: Any) -> Any:
    """Show a map in its own pixel coordinates, with no more pixels than a figure can hold."""
    step, (height, width) = max(image.shape) // 600 + 1, image.shape
    axes.set(title=title, xticks=[], yticks=[])
    return axes.imshow(image[::step, ::step], extent=(-0.5, width - 0.5, height - 0.5, -0.5), **style)


def draw_scan(figure: Any, data: Scan) -> Figure:
    top, *panels = (figure := _blank(figure)).subplots(3, height_ratios=(4, 3, 3))
    _picture(top, data.mean, "", cmap="gray")
    top.plot(*data.ends.T[::-1], "o-", color=ORANGE, markevery=[0], markersize=4, scalex=False, scaley=False)
    extent = (0, np.hypot(*np.ptp(data.ends, axis=0)) or 1, *data.values[[0, -1]])
    norm = PowerNorm(0.5, 0, data.after.max() or 1)  # the root lets rare values show beside the background
    for axes, density, name in zip(panels, (data.before, data.after), ("Before", "After"), strict=True):
        shown = axes.imshow(density, "magma", norm, aspect="auto", origin="lower", extent=extent)
        axes.set(ylabel=f"{name}: T", yticks=[0, 1])
    panels[0].set_xticks([])
    panels[1].set_xlabel("Pixels along the line")
    figure.colorbar(shown, ax=panels, label="p(T)", aspect=30)
    return figure


def draw_sheet(figure: Any, data: Sheet, frames: Sequence[str] = ("own", "aligned")) -> Figure:
    figure = Figure((7, 4.4), layout="constrained") if figure is None else figure
    for axes, frame in zip(figure.subplots(1, len(frames), squeeze=False)[0], frames, strict=True):
        cells = np.pad(
            np.nan_to_num(getattr(data, frame)), [(0, 0), (0, 0), (0, 1), (0, 1)], constant_values=np.nan
        )
        rows, columns = cells.shape[:2]
        extent = (-0.5, columns - 0.5, rows - 0.5, -0.5)
        aspect = cells.shape[2] / cells.shape[3]
        axes.imshow(
            np.block([list(row) for row in cells]), "gray", vmin=0, vmax=1, extent=extent, aspect=aspect
        )
        axes.set_xticks(range(columns), [f"{lam:.2g}" for lam in data.lams], rotation=60)
        axes.set_yticks(range(rows), data.images)
        axes.set(title=f"{frame.title()} frame", xlabel="λ", ylabel="Image")
        axes.spines[:].set_visible(False)
    return figure


def draw_entropy(figure: Any, data: Entropy) -> Figure:
    figure = _blank(figure)
    grid = figure.add_gridspec(2, 2, height_ratios=(2, 3))
    low, high = np.nanpercentile(data, [0.2, 99.8])
    style = {"cmap": "viridis", "vmin": low, "vmax": high + 1e-6}
    panels = [figure.add_subplot(grid[0, n]) for n in range(2)]
    for axes, image, name in zip(panels, data, ("Before", "After"), strict=True):
        shown = _picture(axes, image, f"{name}: {np.nanmean(image):.2f}", **style)
    figure.colorbar(shown, ax=panels, label="nats")
    surface = figure.add_subplot(grid[1, :], projection="3d", facecolor="none")
    step = max(data.after.shape) // 48 + 1
    y, x = np.mgrid[: data.after.shape[0] : step, : data.after.shape[1] : step]
    surface.plot_surface(x, y, data.after[y, x], linewidth=0, antialiased=False, **style)
    surface.set(xlabel="x", ylabel="y")
    surface.invert_yaxis()
    surface.set_box_aspect((4, 4, 2), zoom=1.1)
    for axis in (surface.xaxis, surface.yaxis, surface.zaxis):
        axis.pane.fill, axis.labelpad = False, -6
        axis.get_major_locator().set_params(nbins=3)
    surface.tick_params(pad=-2)
    return figure
