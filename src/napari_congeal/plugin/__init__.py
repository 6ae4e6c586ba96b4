"""Layers in, layers out. Everything here works on a bare `ViewerModel`, without Qt."""

from napari_congeal.plugin.align import align_layer, set_lam
from napari_congeal.plugin.layers import alignment_of

__all__ = [
    "align_layer",
    "alignment_of",
    "set_lam",
]
