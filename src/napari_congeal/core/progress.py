"""Naming the stages of a job, and showing a script's user how far it has come."""

import sys
from collections.abc import Callable, Generator
from functools import partial
from typing import TypeVar

from .parallel import Steps, drain, relay
from .solution import Progress

T = TypeVar("T")


def staged(stage: str, steps: Steps[T]) -> Generator[Progress, None, T]:
    """Report the fractions that `steps` yields as the progress of one stage."""
    return relay(steps, partial(Progress, stage))


def follow(
    steps: Generator[Progress, None, T], progress: bool | Callable[[Progress], object] | None = None
) -> T:
    """Run `steps` to the end, behind a bar or calling `progress` with each report."""
    if callable(progress):
        return drain(relay(steps, progress))
    if not (sys.stderr and sys.stderr.isatty() if progress is None else progress):
        return drain(steps)
    from tqdm.auto import tqdm

    with tqdm(total=1, leave=False, bar_format="{l_bar}{bar}| {elapsed}") as bar:

        def show(report: Progress) -> None:
            bar.set_description_str(f"{report.stage} ", refresh=False)
            bar.update(report.fraction - bar.n)

        return drain(relay(steps, show))
