"""Runs a job off the GUI thread, with a progress bar, Cancel and a line for messages."""

import logging
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any

from magicgui.widgets import Container, Label, ProgressBar, PushButton
from numba.core import event
from qtpy.QtCore import QObject, Qt, QTimer, Signal

from napari_congeal.core.colours import ORANGE

logger = logging.getLogger(__name__)


def note(text: str = "", tooltip: str | None = None) -> Label:
    """A label that wraps, and shows layer and file names as they are, never as markup."""
    label = Label(value=text, tooltip=tooltip)
    label.native.setTextFormat(Qt.TextFormat.PlainText)
    label.native.setTextInteractionFlags(Qt.TextInteractionFlag.TextSelectableByMouse)
    label.native.setWordWrap(True)
    label.native.setMinimumWidth(1)  # a long path must not widen the dock
    policy = label.native.sizePolicy()
    policy.setHorizontalPolicy(policy.Policy.Preferred)
    policy.setVerticalPolicy(policy.Policy.Preferred)
    label.native.setSizePolicy(policy)
    return label


@dataclass
class _Job:
    steps: Generator[Any, None, Any]
    done: Callable[[Any], Any]
    stage: str
    fraction: float = 0.0
    ending: Exception | None = None  # StopIteration, if all went well


class _Compiles(event.Listener):
    """Counts the kernels that numba is compiling. Loading one from its cache is not such an event."""

    under_way = 0  # numba holds its compiler's lock while it tells us

    def on_start(self, _: Any) -> None:
        self.under_way += 1

    def on_end(self, _: Any) -> None:
        self.under_way = max(0, self.under_way - 1)  # it may have begun before we listened


event.register("numba:compile", _COMPILES := _Compiles())


class _Bell(QObject):
    """Wakes the GUI thread when a job ends. It has no parent, so closing the widget cannot delete it."""

    rung = Signal()


class Task(Container):
    """One background job at a time. Starting another cancels the one before.

    napari's generator workers swallow `RuntimeError` and leave a cancelled generator open, so this has a
    thread of its own. Having only one also means that a cancelled job ends before the next begins.

    Attributes:
        buttons: The row that holds Cancel. Insert the buttons that start jobs before it.
    """

    def __init__(self) -> None:
        self.cancel_button = PushButton(text="Cancel", enabled=False, tooltip="Stop, and change nothing.")
        self.buttons = Container(widgets=[self.cancel_button], layout="horizontal", labels=False)
        self.bar = ProgressBar(value=0, max=100, tooltip="How far the present stage has come.")
        policy = self.bar.native.sizePolicy()
        policy.setRetainSizeWhenHidden(True)  # or the rows below would jump at each job
        self.bar.native.setSizePolicy(policy)
        self.message = note()
        super().__init__(widgets=[self.buttons, self.bar, self.message], labels=False)
        self.margins = self.buttons.margins = (0, 0, 0, 0)
        self._job: _Job | None = None
        self._thread = ThreadPoolExecutor(1, "congeal-widget")
        self._timer = QTimer(self.native)
        self._timer.setInterval(50)  # each look takes the interpreter from the job
        self._timer.timeout.connect(self._poll)
        self._bell = _Bell()
        self._bell.rung.connect(self._timer.timeout)
        # Not a lambda: the garbage collector may clear one before Qt calls it, which crashes.
        self.native.destroyed.connect(self._abandon)
        self.cancel_button.changed.connect(self.cancel)
        self._set_job(None)
        self.say("")

    @property
    def running(self) -> bool:
        """Whether a job has started and has not yet finished, failed or been cancelled."""
        return self._job is not None

    def start(self, steps: Generator[Any, None, Any], done: Callable[[Any], Any], stage: str = "") -> None:
        """Iterate `steps` in the background, then call `done` with its return value on the GUI thread.

        `steps` yields `Progress`, or bare fractions of `stage`. Errors in either appear as the message.
        """
        job = _Job(steps, done, stage)
        self._set_job(job)
        self._thread.submit(self._work, job)

    def cancel(self) -> None:
        """Free the widget at once. The job stops at its next step, and its result is dropped."""
        if self.running:
            self._set_job(None)
            self.say("Cancelled.")

    def say(self, text: str, *, problem: bool = False) -> None:
        """Show a line under the progress bar."""
        self.message.value = text
        self.message.native.setStyleSheet(f"border-left: 3px solid {ORANGE}; padding: 2px" if problem else "")
        self.message.native.setVisible(bool(text))

    @contextmanager
    def reporting(self) -> Iterator[None]:
        """Turn an error in the block into the message."""
        try:
            yield
        except (ValueError, TypeError, OSError, MemoryError) as error:
            logger.debug("Refused", exc_info=True)
            self.say(str(error) or "Out of memory. Open the stack lazily, as zarr or dask.", problem=True)
        except Exception as error:
            logger.exception("Failed")
            self.say(
                f"{type(error).__name__}: {error}. Try again, or report this if it recurs.", problem=True
            )

    def _abandon(self) -> None:
        self._job = None

    def _set_job(self, job: _Job | None) -> None:
        self._job = job
        self.cancel_button.enabled = job is not None
        self.bar.native.setVisible(job is not None)  # an empty bar looks like a box to type in
        self.bar.value = 0
        self.bar.native.setFormat("")
        if job:
            self._timer.start()
        else:
            self._timer.stop()

    def _poll(self) -> None:
        """The GUI thread looks at the job, so that the job's thread never has to touch a widget."""
        if (job := self._job) and job.ending is not None:
            self._finish(job, job.ending)
        elif job:
            self.bar.value = min(max(round(100 * job.fraction), 0), 100)
            self.bar.native.setFormat(
                "Compiling, for the first run only" if _COMPILES.under_way else f"{job.stage} %p%"
            )

    def _work(self, job: _Job) -> None:
        try:
            with closing(job.steps):
                while self._job is job:
                    step = next(job.steps)
                    job.stage, job.fraction = step if isinstance(step, tuple) else (job.stage, step or 0.0)
        except Exception as ending:
            if self._job is job:
                job.ending = ending
                self._bell.rung.emit()

    def _finish(self, job: _Job, ending: Exception) -> None:
        job.ending = None  # its traceback leads back to the job, and that cycle would keep the result alive
        self._set_job(None)
        self.say("")
        with self.reporting():
            if not isinstance(ending, StopIteration):
                raise ending
            job.done(ending.value)
