"""How each output of an alignment becomes a layer: its name, its axes, its colours and its contrast."""

from __future__ import annotations

import math
from collections.abc import Generator, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np

from napari_congeal.core.grid import Grid
from napari_congeal.core.layout import Layout
from napari_congeal.plugin.layers import show
from napari_congeal.plugin.source import Source, pixels

if TYPE_CHECKING:
    from napari.components import ViewerModel
    from napari.layers import Layer

    from napari_congeal import Alignment

# From the bottom up, so that a hidden layer covers the aligned stack when the user shows it.
IMAGES = ("aligned", "templates", "mean", "entropy", "distortion", "residuals")
NON_RIGID = ("area_change", "displacement")
SET_BY_LAM = ("templates", "entropy", "distortion", "residuals")
_COLORMAPS = {"entropy": "viridis", "distortion": "magma", "residuals": "coolwarm", "area_change": "PiYG"}


@dataclass(frozen=True)
class Output:
    """A layer's worth of a result, computed and ready to show."""

    result: Alignment
    source: Source
    role: str
    part: int  # which of the source's layers it comes from
    axes: str
    data: Any
    style: dict[str, Any]

    @property
    def name(self) -> str:
        return layer_name(self.source, self.role, self.part)

    @property
    def origin(self) -> tuple[float, ...]:
        return (0, 0, 0) if self.role == "residuals" else tuple(self.result.grid.origin)


def show_outputs(viewer: ViewerModel, outputs: Sequence[Output]) -> list[Layer]:
    """Add the layers, or update them. Only the aligned stack starts visible, and none becomes selected."""
    placement = cache(Source.placement)
    layers: list[Any] = [
        show(
            viewer,
            each.name,
            each.data,
            "vectors" if each.role == "displacement" else "image",
            result=each.result,
            source=each.source,
            select=False,
            visible=each.role in ("aligned", "displacement"),
            **placement(each.source, each.axes, each.origin, each.part),
            **each.style,
        )
        for each in outputs
    ]
    for output, layer in zip(outputs, layers, strict=True):
        if output.role in _COLORMAPS and not layer.rgb:
            # A colour bar costs as much as a layer. Told nothing now, napari makes it when a layer is shown.
            with nullcontext() if layer.visible else layer.colorbar.events.visible.blocked():
                layer.colorbar.visible = True
    return layers


def layer_name(source: Source, role: str, part: int = 0) -> str:
    return f"{source.names[part]} {role.replace('_', ' ')}"


def output_steps(
    result: Alignment, source: Source, roles: Sequence[str]
) -> Generator[Any, None, list[Output]]:
    """Compute the named outputs, yielding progress. The viewer is not touched, so any thread may run this."""
    yield from result.compute(*(role for role in roles if role != "displacement"))
    outputs: list[Output] = []
    for role in roles:
        outputs += [_vectors(result, source)] if role == "displacement" else _images(result, source, role)
    return outputs


def _images(result: Alignment, source: Source, role: str) -> Iterator[Output]:
    data, axes, layout = getattr(result, role), source.axes, result.layout
    if role == "area_change":
        # Channels share one warp. Repeating it along them keeps the viewer's sliders in step.
        present = layout.without("CSZ" if layout.planar else "CS").axes
        data, axes = repeat(data, present, source.shown_axes, layout), source.shown_axes
        yield Output(result, source, role, 0, axes, data, _map_style(role, _sample(data, axes), False))
        return
    for part in range(len(source.layers) if source.split else 1):
        layer, axes = source.layers[part], source.shown_axes
        image, rgb = data[part] if source.split else data, layer.rgb
        if role in ("mean", "entropy", "distortion"):
            present = axes.replace("T", "")
            # napari matches axes from the last, so T can be left out only if it is the first.
            axes = axes.removeprefix("T")
            image = repeat(image, present, axes, layout)
        if rgb and role != "aligned":
            image = image[..., :3]
        if rgb and role in ("entropy", "distortion"):
            image, rgb = image.mean(axis=-1), False
        if role in _COLORMAPS:
            style = _map_style(role, _sample(image, axes), rgb)
        else:
            style = {key: getattr(layer, key) for key in ("colormap", "contrast_limits", "gamma", "blending")}
            if role != "aligned" and part == 0:
                del style["blending"]  # it must cover the aligned stack, even if the channels add up
        if role == "aligned" and source.split and image.dtype != layer.dtype:  # stacking widened its type
            image = result.transforms.apply(pixels(layer), axes=source.axes[1:])
        yield Output(result, source, role, part, axes, image, style | {"rgb": rgb})


def repeat(data: Any, present: str, axes: str, layout: Layout) -> Any:
    """A view of data along the further axes that it does not depend on."""
    if len(present) == len(axes):
        return data
    data = data[tuple(slice(None) if letter in present else None for letter in axes)]
    sizes = [
        n if letter in present else layout.size(letter) for letter, n in zip(axes, data.shape, strict=False)
    ]
    return np.broadcast_to(data, (*sizes, *data.shape[len(axes) :]))


def _sample(data: Any, axes: str) -> np.ndarray:
    """Some finite values from three images: enough for contrast limits, and little to read if lazy."""
    if "T" in axes:
        axis = axes.index("T")
        data = data[(slice(None),) * axis + (slice(None, None, math.ceil(data.shape[axis] / 3)),)]
    values = np.ravel(np.asarray(data))
    values = values[:: values.size // 50_000 | 1]
    return values[np.isfinite(values)]


def _map_style(role: str, values: np.ndarray, rgb: bool) -> dict[str, Any]:
    low, high = np.percentile(values, [0.5, 99.5]) if values.size else (0.0, 1.0)
    if (centre := {"residuals": 0.0, "area_change": 1.0}.get(role)) is not None:
        reach = max(centre - low, high - centre) or 1.0
        low, high = centre - reach, centre + reach
    limits = (float(low), float(high if high > low else low + 1))
    return {"contrast_limits": limits, "colormap": "gray" if rgb else _COLORMAPS[role], "rgb": rgb}


def _vectors(result: Alignment, source: Source) -> Output:
    """Arrows from points of the aligned frame to where each image has them, its affine pose aside."""
    spline, axes = result.solution.warps.spline, source.shown_axes
    shape = np.array([result.layout.on(result.grid.shape).size(letter) for letter in "ZYX"])
    assert spline is not None
    count = len(spline.coefficients)
    across = np.clip(math.sqrt(200_000 / (count * shape[0])), 2, 20)  # napari slows beyond that many arrows
    step = np.array([1, *[max(2, round(shape[1:].max() / across))] * 2])
    first = np.minimum(step, shape) // 2
    grid = Grid(tuple(-((first - shape) // step)), tuple(result.grid.origin + first), tuple(step))
    field = np.moveaxis(spline.field(grid), 1, 0).reshape(3, -1)
    index = np.indices((count, *grid.shape)).reshape(4, -1)
    starts = dict(zip("TZYX", [index[0], *(index[1:].T * step + first).T], strict=True))
    arrows = dict(zip("ZYX", field, strict=True))
    zeros = np.zeros(field.shape[1])
    data = np.array([[table.get(letter, zeros) for letter in axes] for table in (starts, arrows)])
    style = {"edge_color": "yellow", "edge_width": float(step[-1] / 12), "vector_style": "arrow"}
    return Output(result, source, "displacement", 0, axes, data.transpose(2, 0, 1), style)
