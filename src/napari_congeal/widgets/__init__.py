"""The dock widgets. They gather choices and show progress; `napari_congeal.plugin` does the work."""

from napari_congeal.widgets.align import AlignWidget
from napari_congeal.widgets.apply import ApplyWidget
from napari_congeal.widgets.explore import ExploreWidget
from napari_congeal.widgets.model import ModelWidget
from napari_congeal.widgets.points import PointsWidget

__all__ = [
    "AlignWidget",
    "ApplyWidget",
    "ExploreWidget",
    "ModelWidget",
    "PointsWidget",
]
