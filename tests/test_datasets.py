import numpy as np
import pytest
from scipy import ndimage

from napari_congeal import datasets


def test_true_matrices_undo_the_simulated_motion():
    sample = datasets.drifting_micrograph(count=4, size=128)
    aligned = [
        ndimage.affine_transform(image.astype(float), np.linalg.inv(matrix))
        for image, matrix in zip(sample.data, sample.matrices, strict=True)
    ]

    def likeness(images):
        return np.corrcoef([image[20:-20, 20:-20].ravel() for image in images]).min()

    assert likeness(aligned) > 0.85 > 0.6 > likeness(sample.data)
    assert "simulated" in sample.name


def test_error_is_the_spread_of_corresponding_points():
    matrices = np.tile(np.eye(3), (2, 1, 1))
    matrices[1, :2, 2] = 6, 8
    sample = datasets.Sample(np.zeros((2, 9, 9)), "pair", "translation", matrices)
    assert sample.error() == pytest.approx(5)
    assert sample.error(matrices[1] @ matrices) == pytest.approx(0)


def test_digits_and_faces():
    assert datasets.digits().data.shape == (200, 28, 28)
    assert datasets.digits(1).data.mean() < datasets.digits(0).data.mean()
    assert datasets.faces().data.shape == (100, 25, 25)
    with pytest.raises(ValueError, match="one of 0, 1"):
        datasets.digits(11)
    with pytest.raises(ValueError, match="not known"):
        datasets.faces().error()
