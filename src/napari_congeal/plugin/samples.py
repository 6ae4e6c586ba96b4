"""The entries under File > Open Sample."""

from typing import Any

from napari_congeal import datasets

PRESET = "napari-congeal transform"  # the metadata key of the warp family that suits a layer


def as_layers(sample: datasets.Sample) -> list[tuple[Any, dict[str, Any], str]]:
    """A sample as napari layer data, marked with the warp family that suits it."""
    attributes = {"name": sample.name, "axis_labels": tuple("TYX"), "metadata": {PRESET: sample.transform}}
    return [(sample.data, attributes, "image")]


def drifting_micrograph() -> list:
    return as_layers(datasets.drifting_micrograph())


def digits() -> list:
    return as_layers(datasets.digits())


def faces() -> list:
    return as_layers(datasets.faces())
