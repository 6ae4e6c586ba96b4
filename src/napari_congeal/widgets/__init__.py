"""The dock widgets. They gather choices and show progress; `napari_congeal.plugin` does the work."""

import lazy_loader

# Each is imported when it is opened, so that "Align stack" does not wait for matplotlib.
__getattr__, __dir__, __all__ = lazy_loader.attach(
    __name__,
    submod_attrs={
        "align": ["AlignWidget"],
        "apply": ["ApplyWidget"],
        "explore": ["ExploreWidget"],
        "model": ["ModelWidget"],
        "points": ["PointsWidget"],
    },
)
