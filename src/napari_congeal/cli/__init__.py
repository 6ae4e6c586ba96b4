"""The `napari-congeal` command. Only `demo` touches Qt."""

import logging
import signal
import warnings
from collections.abc import Sequence
from importlib import import_module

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
            # After parsing, and only the one that is wanted, so that --help is quick and a run starts soon.
            module = import_module(".demo" if options.command == "demo" else ".commands", __name__)
            return getattr(module, options.command)(options)
    except KeyboardInterrupt:
        say("Interrupted. Nothing was left half-written.")
        return INTERRUPTED
    except Exception as error:
        explain(error, options.traceback)
        return FAILED
    finally:
        signal.signal(signal.SIGTERM, before)
