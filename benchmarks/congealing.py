"""Classic congealing (Learned-Miller, 2006), as a baseline: per-pixel entropy plus a penalty on the warps."""

import numpy as np

from napari_congeal.core.grid import Grid
from napari_congeal.core.matrices import expm
from napari_congeal.core.warps import Warps


def congeal(stack, penalty=0.0, centre=False, sweeps=40):
    """Affine matrices (K, 3, 3), from each image to the aligned frame, for bright shapes on black.

    A pixel's grey level is its chance of being on, and the images are padded with zeros. Each sweep tries a
    step each way in each of six parameters. `penalty` is in nats for each squared pixel that a parameter
    moves the image's edge. `centre` holds the parameters' mean at zero, a second guard against collapse.
    """
    images = (stack / stack.max()).astype(np.float32)[:, None, None]
    count, grid = len(images), Grid(images.shape[2:])
    radius, middle = max(grid.shape) / 2, np.eye(4)
    middle[:3, 3] = (np.array(grid.shape) - 1) / 2

    def matrices(parameters):
        logs = np.zeros((count, 4, 4))
        logs[:, 1:3, 1:] = parameters.reshape(-1, 2, 3) / (radius, radius, 1)
        return middle @ expm(logs) @ np.linalg.inv(middle)

    def pulled(parameters):
        return np.nan_to_num(Warps(matrices(parameters)).pull(images, grid, order=1)).reshape(count, -1)

    def cost(parameters, on):
        nats = -(pulled(parameters) * np.log(on / (1 - on)) + np.log(1 - on)).sum(1)
        return nats + penalty * np.square(parameters).sum(1)

    parameters = np.zeros((count, 6))
    for _ in range(sweeps):
        now = pulled(parameters)
        on = (now.sum(0) - now + 0.5) / count  # each image is left out of its own density
        for step in 0.5 * np.eye(6):
            tries = np.array([parameters, parameters + step, parameters - step])
            parameters = tries[np.argmin([cost(each, on) for each in tries], 0), np.arange(count)]
        if centre:
            parameters -= parameters.mean(0)
    return np.linalg.inv(matrices(parameters))[:, 1:, 1:]
