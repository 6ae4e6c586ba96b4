"""The dock widgets. They gather choices and show progress; `napari_congeal.plugin` does the work."""
