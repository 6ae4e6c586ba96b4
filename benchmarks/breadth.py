"""Time every feature through each interface that offers it, on a small and a large input.

    python benchmarks/breadth.py [--window] [WORD ...]

This only prints, and only the jobs whose names hold one of the words. `compare.py breadth` rewrites the docs.
By default the viewer has no window. With `--window` it is real napari, which under Xvfb draws on the CPU.
"""

import argparse
import gc
import os
import tempfile
import time
from contextlib import chdir, redirect_stdout
from functools import cache, lru_cache, partial
from io import BytesIO, StringIO
from itertools import count

import dask.array as da
import numpy as np
from scipy import ndimage

import napari_congeal as nc
from napari_congeal import cli, io
from napari_congeal.core.parallel import drain

SIZES = {"21 images of 97 × 131, uint8": (21, 97, 131, "u1"), "15 of 509 × 613, int16": (15, 509, 613, "i2")}
SIX = "aligned", "templates", "mean", "entropy", "distortion", "residuals"
NUMBERS = count()


def simulated(images, *shape, dtype):
    rng = np.random.default_rng(0)
    whole = sum(
        s * ndimage.gaussian_filter(rng.normal(size=np.add(shape, 8)).astype("f4"), s) for s in (1.5, 5)
    )
    corners = rng.integers(0, 8, (images, len(shape)))
    views = np.array([whole[tuple(map(slice, corner, corner + shape))] for corner in corners])
    values = views / whole.std() + 0.3 * rng.standard_normal(views.shape, "f4")
    return (np.iinfo(dtype).max * (0.5 + values / 12).clip(0, 1)).astype(dtype)


def new(suffix=""):
    """A name that is not taken: replacing a file makes some systems wait for the disk."""
    return f"{next(NUMBERS)}{suffix}"


def written(data, axes="TYX", suffix=".ome.tif"):
    io.write_stack(path := new(suffix), data, axes)
    return path


def copy(path):
    stack = io.read_stack(path)
    written(stack.data, stack.axes, path[path.index(".") :])


def command(*words):
    with redirect_stdout(StringIO()):
        assert cli.main(words) == 0


class Desk:
    """A viewer, with a widget or without. `open` clears it, and `wait` runs what a click would."""

    def __init__(self, window, name=None):
        import napari
        from magicgui import use_app

        from napari_congeal import widgets

        napari.Viewer.close_all()  # with two windows, clearing one can delete what the other draws with
        self.viewer = napari.Viewer() if window else napari.components.ViewerModel()
        self.app, self.widget = use_app().native, name and getattr(widgets, name)(self.viewer)
        if name:
            self.viewer.window.add_dock_widget(self.widget) if window else self.widget.native.show()

    def open(self, data=None, axes="TYX", result=None):
        """With a result, the viewer is as after that run."""
        from napari_congeal.plugin import align, outputs, source

        self.viewer.layers.clear()
        if data is not None:
            self.layer = self.viewer.add_image(data, name="x", axis_labels=tuple(axes), rgb=False)
        if result is not None:
            steps = outputs.output_steps(result, source.Source.of(self.layer), SIX)
            align.show_run(self.viewer, drain(steps))
        self.wait(self.app.processEvents)
        return self

    def wait(self, click, *arguments):
        from qtpy.QtCore import QEventLoop

        click(*arguments)
        while self.widget is not None and (self.widget.task.running or getattr(self.widget, "busy", False)):
            self.app.processEvents(QEventLoop.ProcessEventsFlag.WaitForMoreEvents)
        if self.widget is not None:
            message = self.widget.task.message
            assert not message.native.styleSheet(), message.value


def aligning(desk, data, axes="TYX", transform="rigid", mask=None, reference=None, lazy=False):
    from napari_congeal import plugin

    path = written(data, axes, ".zarr" if lazy else ".ome.tif")
    words = ["--transform", transform]
    if mask is not None:
        words += ["--mask", written(mask, "YX")]
    if reference is not None:
        reference.save(saved := new(".congeal"))
        words += ["--reference", saved]
    data = da.from_zarr(path, "0") if lazy else data
    run = partial(nc.align, data, transform, axes=axes, mask=mask, reference=reference)

    def ready(name=None):
        at = desk(name).open(data, axes)
        labels = None if mask is None else at.viewer.add_labels(mask)
        earlier = None if reference is None else plugin.files.read_alignment(saved)[0]
        earlier = earlier and at.viewer.add_image(earlier[0], **earlier[1])
        if not name:
            return partial(plugin.align_layer, at.viewer, at.layer, transform, mask=labels, reference=earlier)
        at.widget.stack.box.value, at.widget.transform.value = at.layer, transform
        at.widget.mask.value, at.widget.reference.value = labels, earlier
        return partial(at.wait, at.widget.run)

    return {
        "function": lambda: lambda: np.asarray(run().aligned),
        "files": lambda: partial(copy, path),
        "command": lambda: partial(command, "align", path, "-o", new(), *words),
        "six": lambda: lambda: drain(run().compute(*SIX)),
        "layer": ready,
        "widget": partial(ready, "AlignWidget"),
    }


def applying(desk, result, kind, data):
    from napari_congeal import plugin

    def ready(name=None):
        at = desk(name).open(result.stack.data, result=result)
        layer = getattr(at.viewer, f"add_{kind}")(data)
        return (
            partial(at.wait, at.widget.run)
            if name
            else partial(plugin.apply_to_layer, at.viewer, result, layer)
        )

    shown = {"layer": ready, "widget": partial(ready, "ApplyWidget")}
    if kind == "points":
        return shown | {"function": lambda: partial(result.transforms.map_points, data)}
    order, path = 3 * (kind == "image"), written(data)
    result.save(saved := new(".congeal"))
    return shown | {
        "function": lambda: partial(result.transforms.apply, data, order),
        "files": lambda: partial(copy, path),
        "command": lambda: partial(command, "apply", saved, path, "-o", new(".tif"), f"--order={order}"),
    }


def jobs(desk, images, height, width, dtype):
    """Each job's name, and a function that sets it up. That gives, for each interface, a function that
    makes ready and returns what is to be timed."""
    from napari_congeal import plugin

    flat = simulated(images, height, width, dtype=dtype)
    result, rng = nc.align(flat), np.random.default_rng(0)
    bent = cache(lambda: nc.align(flat, "bspline"))
    model = cache(lambda: nc.fit_model(flat, bent()))
    mask = np.hypot(*np.ogrid[-1 : 1 : height * 1j, -1 : 1 : width * 1j]) < 1
    spots = np.column_stack(
        [np.arange(images * height) // height, rng.uniform(0, height, (images * height, 2))]
    )
    beads = np.column_stack([spots[:, 0], np.tile(spots[:height, 1:], (images, 1)) + spots[:, :1] / 9])
    labels = (flat // (flat.max() // 9)).astype("u4")
    result.save(saved := new(".congeal"))

    def after(name, action, run=lambda: result):
        """Time `action(desk)` in a viewer that shows a run."""
        return lambda: partial(action, desk(name).open(flat, result=run()))

    def browsing(name=None):
        at = desk(name).open(flat)
        browser, weight = plugin.ModelBrowser(at.viewer, model(), at.layer), rng.normal()
        if name:
            at.widget.browse(browser)
        return partial(at.widget.sliders.moved.emit, 0, weight) if name else partial(browser.show, [weight])

    def stepping():
        at = desk(None).open(da.from_array(flat, (1, -1, -1)))
        plugin.align_layer(at.viewer, at.layer)
        return partial(at.viewer.dims.set_point, 0, 1)

    def sweeping():
        at = desk("ExploreWidget")
        at.widget.view.value = "Optimiser's path"
        at.open(flat, result=nc.align(flat))
        return partial(at.wait, setattr, at.widget.view, "value", "D(R) curve")

    def templated():
        drain((fresh := nc.align(flat)).compute(*SIX))
        return fresh

    def matching(name=None):
        at = desk(name).open()
        layer = at.viewer.add_points(beads)
        return (
            partial(at.wait, at.widget.run) if name else partial(plugin.align_points_layer, at.viewer, layer)
        )

    def six_images(viewer):
        for number in range(6):
            viewer.add_image(flat, visible=not number, contrast_limits=(0, 1))

    def lam():
        return rng.uniform(0.01, 0.02)

    volumes = partial(simulated, images // 3, 13, height // 2, width // 2, dtype=dtype)
    yield "rigid", lambda: aligning(desk, flat)
    yield (
        "rigid, ten times the images",
        lambda: aligning(desk, simulated(10 * images, height, width, dtype=dtype)),
    )
    yield "B-spline", lambda: aligning(desk, flat, transform="bspline")
    yield "3-D", lambda: aligning(desk, volumes(), "TZYX")
    yield "two channels", lambda: aligning(desk, np.stack([flat, flat // 2], 1), "TCYX")
    yield "a mask", lambda: aligning(desk, flat, mask=mask)
    yield "`reference=`", lambda: aligning(desk, flat, reference=result)
    yield "lazy, from zarr", lambda: aligning(desk, flat, lazy=True)
    yield "`apply`", lambda: applying(desk, result, "image", flat)
    yield "`apply`, labels", lambda: applying(desk, result, "labels", labels)
    yield "`apply`, points", lambda: applying(desk, result, "points", spots)
    plain = {
        "a lazy frame": {
            "function": lambda: nc.align(da.from_array(flat, (1, -1, -1))).aligned[1].compute,
            "layer": stepping,
        },
        "`with_lam`": {
            "function": lambda: partial(drain, templated().with_lam(lam()).compute(*SIX)),
            "layer": after(None, lambda at: plugin.set_lam(at.viewer, at.viewer.layers[-1], lam())),
            "widget": after("AlignWidget", lambda at: at.wait(setattr, at.widget.lam, "value", lam())),
        },
        "λ sweep, drawn": {
            "function": lambda: partial(
                lambda run: nc.figures.curve(run).savefig(BytesIO(), format="raw"), templated()
            ),
            "widget": sweeping,
        },
        "fitting a model": {
            "function": lambda: partial(nc.fit_model, flat, bent()),
            "layer": after(None, lambda at: plugin.model_layer(at.viewer, at.layer, bent()), bent),
            "widget": after("ModelWidget", lambda at: at.wait(at.widget.fit), bent),
        },
        "browsing it": {
            "function": lambda: partial(model().synthesize, [rng.normal()]),
            "layer": browsing,
            "widget": partial(browsing, "ModelWidget"),
        },
        "`align_points`": {
            "function": lambda: partial(nc.align_points, beads),
            "layer": matching,
            "widget": partial(matching, "PointsWidget"),
        },
        "saving the stack": {
            "function": lambda: partial(written, result.aligned),
            "widget": after("AlignWidget", lambda at: at.wait(at.widget.save, new())),
        },
        "opening it": {
            "function": lambda: partial(io.read_stack, written(flat)),
            "layer": lambda: partial(plugin.open_stack, desk(None).open().viewer, written(flat)),
            "widget": lambda: partial((at := desk("AlignWidget").open()).wait, at.widget.open, written(flat)),
        },
        "saving the alignment": {
            "function": lambda: partial(result.save, new(".congeal")),
            "widget": after("AlignWidget", lambda at: at.wait(at.widget.save, new(), "alignment")),
        },
        "loading it": {
            "function": lambda: partial(nc.load, saved),
            "layer": lambda: partial(plugin.files.read_alignment, saved),
        },
        "napari alone: six `add_image`": {"layer": lambda: partial(six_images, desk(None).open(flat).viewer)},
    }
    yield from ((name, interfaces.copy) for name, interfaces in plain.items())


def milliseconds(interfaces):
    """The least time of each. They take turns, so that a slow spell of the machine falls on all."""
    times, begun = {name: [] for name in interfaces}, time.perf_counter()
    for turn in range(4):
        if turn >= 2 and time.perf_counter() - begun > 1.5:
            break
        # Twice running, since memory that has lain free for a second can be many times dearer to touch.
        for name in (name for name in interfaces for _ in range(2)):
            action = interfaces[name]()
            if min(times[name], default=0) > 200:  # the last run's outputs may wait in a cycle
                gc.collect()
            gc.disable()  # as timeit does: one sweep of napari's objects outlasts a small job
            start = time.perf_counter()
            action()
            times[name].append(1e3 * (time.perf_counter() - start))
            gc.enable()
            del action
    return {name: min(values) for name, values in times.items()}


def breadth(_=None, window=False, words=()):
    if not window:
        os.environ["QT_QPA_PLATFORM"] = "offscreen"
    desk = lru_cache(1 if window else None)(partial(Desk, window))
    yield "job", "function", "command line", "six outputs", "layer call", "widget"
    for title, size in SIZES.items():
        yield f"**{title}**", *[""] * 5
        with tempfile.TemporaryDirectory() as folder, chdir(folder):
            for name, make in jobs(desk, *size):
                if not words or any(word in name for word in words):
                    yield name, *cells(milliseconds(make()))


def cells(ms):
    if "command" in ms:
        ms["command"] -= ms["files"]
    shown = ms.get("six", ms.get("function"))
    for name, base in {
        "function": 0,
        "command": ms.get("function"),
        "six": 0,
        "layer": shown,
        "widget": shown,
    }.items():
        text = f"{ms[name]:.{int(ms[name] < 10)}f}" if name in ms else ""
        yield f"{text} ({ms[name] / base:.{1 + (ms[name] < 10 * base)}f})" if text and base else text


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("words", nargs="*", metavar="WORD")
    parser.add_argument("--window", action="store_true")
    for row in breadth(**vars(parser.parse_args())):
        print("|", " | ".join(row), "|", flush=True)
