"""Draws a shape-intensity model in a viewer."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from napari.layers import Layer
from numpy.typing import ArrayLike

from napari_congeal.plugin.files import calibrated
from napari_congeal.plugin.layers import find, origin_of, show
from napari_congeal.plugin.outputs import repeat
from napari_congeal.plugin.source import Source

if TYPE_CHECKING:
    from napari.components import ViewerModel

    from napari_congeal import ShapeIntensityModel
    from napari_congeal.model.combined import Part

REACH = 3.0  # standard deviations: what the sliders span
_LOOK = ("colormap", "contrast_limits", "gamma", "blending")


class ModelBrowser:
    """Draws a model in a viewer, in place of its stack. Each layer is added once and then updated.

    Args:
        viewer: The viewer to draw in.
        model: A fitted or a loaded model.
        source: The layer or layers of its stack, whose name, colours and calibration are taken over.
        name: What to call the layers if there is no source.

    Attributes:
        weights: (n,) the weights on show, in standard deviations.
        part: What varies: "both", "shape" or "intensity".
        grid: Whether the shape grid is drawn.
        magnify: How many times the weights are exaggerated in the model, its grid and the montage.
        image_names: The names of the layers if each is one image, or else None.
    """

    def __init__(
        self,
        viewer: ViewerModel,
        model: ShapeIntensityModel,
        source: Source | Layer | Sequence[Layer] | None = None,
        name: str = "saved",
    ) -> None:
        self.viewer, self.model, self._layout = viewer, model, model.alignment.layout
        self.source = (
            source if source is None or isinstance(source, Source) else Source.of(source, self._layout.axes)
        )
        self.weights, self.grid, self.magnify = np.zeros(model.n_modes), False, 1.0
        self.part: Part = "both"
        self._names = self.source.names[: None if self.source.split else 1] if self.source else (name,)
        self.name = self._names[0]
        several = self.source and len(self.source.names) > len(self._names)
        self.image_names = self.source.names if self.source and several else None
        for role in ("model", "shape grid", "reconstruction", "modes"):  # those of an earlier model
            self._remove(role)
        for layer in viewer.layers:
            origin = origin_of(layer)
            if self.source and (layer in self.source.layers or (origin and origin.source == self.source)):
                layer.visible = False
        self.show()
        self._look_at("model")

    def show(
        self,
        weights: ArrayLike | None = None,
        *,
        part: Part | None = None,
        grid: bool | None = None,
        magnify: float | None = None,
    ) -> None:
        """Redraw "NAME model" and "NAME shape grid". What is left out stays as it was; `[]` is the mean."""
        weights = np.asarray(self.weights if weights is None else weights, float)
        part, magnify = part or self.part, magnify or self.magnify
        image = self.model.synthesize(weights * magnify, part)
        self.weights = np.pad(weights.ravel(), (0, self.model.n_modes - weights.size))
        self.part, self.magnify, self.grid = part, magnify, self.grid if grid is None else grid
        self._put("model", image)
        if self.grid:
            self._put_grid()
        else:
            self._remove("shape grid")
        if self._remove("modes"):
            self._look_at("model", "reconstruction")

    def random(self, seed: int | None = None) -> None:
        """Show a specimen drawn at random from the model."""
        self.show(np.random.default_rng(seed).normal(size=self.model.n_modes).clip(-REACH, REACH))

    def play(self, mode: int = 0, frames: int = 90) -> Iterator[float]:
        """Swing one mode, counted from 0, out to ±2 sd and back. Each step redraws, and yields the weight."""
        for value in 2 * np.sin(np.linspace(0, 2 * np.pi, frames + 1)[1:]):
            self.show(np.where(np.arange(self.model.n_modes) == mode, value, self.weights))
            yield value

    def montage(self, modes: int = 5) -> None:
        """Show "NAME modes": a row for each mode, from -2 to +2 sd. The next `show` removes it."""
        _, height, width = self.model.frame.shape
        self._put("modes", self.model.montage(modes, self.part, self.magnify), (0, -2 * height, -2 * width))
        self._look_at("modes")

    def compare(self, image: int, modes: int | None = None) -> None:
        """Show an image's scores and, below, "NAME reconstruction": the image beside their drawing."""
        pair, new = self.model.compare(image, modes), not self._layers("reconstruction")
        self.show(self.model.scores[image, :modes])
        _, height, width = self.model.frame.shape
        self._put("reconstruction", pair, (0, 1.05 * height, -width / 2))
        if new:
            self._look_at("model", "reconstruction")

    def to_csv(self, path: str | os.PathLike[str], overwrite: bool = False) -> None:
        """Write the scores, with the images' names if they have any."""
        self.model.to_csv(path, overwrite, self.image_names)

    def _layers(self, role: str) -> list[Any]:
        found = (find(self.viewer, f"{name} {role}", self.source) for name in self._names)
        return [layer for layer in found if layer is not None]

    def _remove(self, role: str) -> bool:
        for layer in (layers := self._layers(role)):
            self.viewer.layers.remove(layer)
        return bool(layers)

    def _look_at(self, *roles: str) -> None:
        for role in ("model", "shape grid", "reconstruction"):
            for layer in self._layers(role):
                layer.visible = "modes" not in roles
        layers = [layer for role in roles for layer in self._layers(role)]
        self.viewer.layers.selection.active = layers[0]
        # `fit_to_view(layers=)` fails on layers with fewer axes than the viewer.
        corners = np.concatenate([layer.extent.world[:, -2:] for layer in layers])
        camera = self.viewer.scene.camera
        camera.center = (camera.center[0], *(corners.min(0) + corners.max(0)) / 2)
        camera.zoom = 0.9 * min(self.viewer.canvas.size / np.ptp(corners, axis=0))

    def _placement(self, axes: str, origin: tuple[float, ...], part: int = 0) -> dict[str, Any]:
        if self.source:
            return self.source.placement(axes, origin, part)
        attributes = calibrated(axes, (0,), self.model.alignment.calibration, origin)
        return {key: value for key, value in attributes.items() if key != "rgb"}

    @property
    def _axes(self) -> str:
        """The stack's axes as the viewer counts them: without colour, or channels in layers."""
        axes = self._layout.axes
        colour = axes[-1] in "CS" and self._layout.shape[-1] in (3, 4)
        return self.source.shown_axes if self.source else axes[: len(axes) - colour]

    def _put(self, role: str, image: np.ndarray, origin: tuple[float, ...] = (0, 0, 0)) -> None:
        # napari matches axes from the last, so T can be left out only if it is the first.
        axes, source = self._axes.removeprefix("T"), self.source
        for part, name in enumerate(self._names):
            data = repeat(
                image[part] if source and source.split else image, axes.replace("T", ""), axes, self._layout
            )
            if (layer := find(self.viewer, f"{name} {role}", source)) is not None:
                layer.data = data
                continue
            look = {key: getattr(source.layers[part], key) for key in _LOOK} if source else self._plain_look()
            place = self._placement(axes, origin, part)
            show(
                self.viewer, f"{name} {role}", data, source=source, rgb=data.ndim > len(axes), **place, **look
            )

    def _plain_look(self) -> dict[str, Any]:
        solution = self.model.alignment.solution
        limits = float(solution.low.min()), float((solution.low + solution.span).max())
        return {} if self.model.alignment.units else {"contrast_limits": limits}

    def _put_grid(self) -> None:
        segments = self.model.grid_lines(self.weights * self.magnify * (self.part != "intensity"))
        letters = "ZYX"[-segments.shape[-1] :]
        axes = self._axes[min(map(self._axes.index, letters)) :]
        data = np.zeros((len(segments), 2, len(axes)))
        data[..., list(map(axes.index, letters))] = np.diff(segments, axis=1, prepend=0)
        if layers := self._layers("shape grid"):
            layers[0].data[:] = data  # napari's setter takes four times as long
            layers[0].refresh(thumbnail=False, extent=False)
            return
        look: dict[str, Any] = {
            "edge_color": "#ff5a1f",
            "opacity": 1.0,
            "edge_width": max(self.model.frame.shape) / 300,
            "vector_style": "line",
        }
        name, place = f"{self.name} shape grid", self._placement(axes, (0, 0, 0))
        show(self.viewer, name, data, "vectors", source=self.source, **place, **look)
