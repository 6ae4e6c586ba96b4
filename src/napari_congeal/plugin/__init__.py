"""Layers in, layers out. Everything here works on a bare `ViewerModel`, without Qt."""

from napari_congeal.plugin.align import align_layer, set_lam
from napari_congeal.plugin.apply import apply_to_layer
from napari_congeal.plugin.browser import ModelBrowser
from napari_congeal.plugin.files import open_stack
from napari_congeal.plugin.layers import alignment_of
from napari_congeal.plugin.model import model_layer
from napari_congeal.plugin.points import align_points_layer

__all__ = [
    "ModelBrowser",
    "align_layer",
    "align_points_layer",
    "alignment_of",
    "apply_to_layer",
    "model_layer",
    "open_stack",
    "set_lam",
]
