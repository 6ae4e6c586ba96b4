"""The `napari-congeal` command. Only `demo` touches Qt."""

import logging
import signal
import warnings
from collections.abc import Sequence

from .messages import FAILED, INTERRUPTED, explain, say
from .options import parser


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit code."""
    options = parser().parse_args(arguments)
    # A batch system ends a job with SIGTERM, which must clear away drafts as Ctrl-C does.
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    logging.getLogger("tifffile").setLevel(logging.CRITICAL)  # our own message names what is wrong
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: say(f"warning: {message}")  # type: ignore[assignment]
            from . import commands, demo  # after parsing, so that --help is quick

            return {"align": commands.align, "apply": commands.apply, "demo": demo.run}[options.command](
                options
            )
    except KeyboardInterrupt:
        say("Interrupted. Nothing was left half-written.")
        return INTERRUPTED
    except Exception as error:
        explain(error, options.traceback)
        return FAILED
    finally:
        signal.signal(signal.SIGTERM, before)
