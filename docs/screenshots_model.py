"""The pictures of specimens.md. screenshots.py runs this."""


def shoot(viewer, dock, wait, save):
    viewer.open_sample("napari-congeal", "digits")
    widget = dock("Shape-intensity model")
    widget.fit()
    wait(widget)
    widget.grid.value = True
    widget.compare(int(widget.browser.model.scores[:, 0].argsort()[-20]))
    save("model-widget")
    viewer.theme = "light"
    widget.reset_button.native.click()
    widget.montage()
    widget.plots.setCurrentIndex(1)
    save("model-montage")
