"""The Explore λ widget on handwritten digits."""

from qtpy.QtTest import QTest

from napari_congeal.plugin import align_layer


def shoot(viewer, dock, wait, save):
    (layer,) = viewer.open_sample("napari-congeal", "digits")
    align_layer(viewer, layer, "affine")
    widget = dock("Explore λ")
    widget.lam.value = 0.03
    while widget.busy:
        QTest.qWait(50)
    save("explore-widget")
