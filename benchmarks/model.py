"""How well the shape-intensity model draws images that it has not seen, and how fast it is.

    python benchmarks/model.py [--data FOLDER] [--seed N]

The digits ship with the package. FOLDER may add `wbc_cells/wbc.npz` and `orl_faces/orl.npz`, each with an
array `images`, and the faces with `subject`, so that no held-out person is among those learnt from.
"""

import argparse
import time
from pathlib import Path

import numpy as np
from napari.components import ViewerModel
from skimage.transform import resize

import napari_congeal as nc
from napari_congeal.plugin import model_layer

MODES, PIXEL_MODES = 10, 14  # the model also fits four numbers of pose
HELD_OUT = 50


def splits(folder, rng):
    """Each set's name, the images to learn from, and the held-out ones."""
    for digit in (2, 3, 4):
        images = rng.permutation(nc.datasets.digits(digit).data)
        yield f"handwritten {digit}s", images[HELD_OUT:], images[:HELD_OUT]
    if folder:
        images = rng.permutation(np.load(folder / "wbc_cells/wbc.npz")["images"])
        yield "white blood cells", images[HELD_OUT:], images[:HELD_OUT]
        faces = np.load(folder / "orl_faces/orl.npz")
        unseen = np.isin(faces["subject"], rng.permutation(np.unique(faces["subject"]))[:10])
        yield "ORL faces", faces["images"][~unseen], faces["images"][unseen][::2]


def pixel_pca_error(known, unseen):
    known, unseen = (images.reshape(len(images), -1).astype(np.float32) for images in (known, unseen))
    centred, rest = known - known.mean(0), unseen - known.mean(0)
    energy, vectors = np.linalg.eigh(centred @ centred.T)
    axes = (vectors[:, -PIXEL_MODES:] / np.sqrt(energy[-PIXEL_MODES:])).T @ centred
    return np.sqrt(np.mean((rest - rest @ axes.T @ axes) ** 2))


def timed(call, *arguments):
    start = time.perf_counter()
    return call(*arguments), time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, metavar="FOLDER")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    digits = nc.datasets.digits(7).data[:20]
    nc.fit_model(digits, progress=False).reconstruct(digits[:2], progress=False)  # compiles

    print("| images | learnt from | pixel PCA, RMS | model, RMS | lower by | fit, s | reconstruct, ms each |")
    print("|---|---|---|---|---|---|---|")
    for name, known, unseen in splits(options.data, np.random.default_rng(options.seed)):
        model, fitting = timed(nc.fit_model, known)
        drawn, drawing = timed(model.reconstruct, unseen, MODES)
        ours, theirs = np.sqrt(np.mean((drawn - unseen) ** 2)), pixel_pca_error(known, unseen)
        errors = f"{theirs:.1f} | {ours:.1f} | {1 - ours / theirs:.0%}"
        print(f"| {name} | {len(known)} | {errors} | {fitting:.1f} | {1000 * drawing / len(unseen):.1f} |")

    viewer = ViewerModel()
    browser = model_layer(viewer, viewer.add_image(resize(digits, (20, 256, 256), order=3)))
    browser.random(0)
    frames, seconds = timed(list, browser.play())
    print(f"\nRedrawing a 256² layer, with no window: {len(frames) / seconds:.0f} frames a second.")


if __name__ == "__main__":
    main()
