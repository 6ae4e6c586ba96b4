"""What the command line tells the user and the shell."""

import errno
import sys
import traceback

FAILED, FLAGGED, INTERRUPTED = 1, 3, 130  # argparse takes 2


def say(message: str) -> None:
    print(message, file=sys.stderr)


def explain(error: Exception, in_full: bool, subject: str = "") -> None:
    """One line for an error, which names its `subject` if the message does not."""
    if in_full:
        traceback.print_exception(error)
    message = str(error)
    if isinstance(error, OSError) and error.strerror:
        message = f"{error.strerror}: {error.filename}" if error.filename else error.strerror
        if error.errno == errno.ENOSPC and "Free" not in message:
            message += ". Free some space, or write elsewhere."
    elif not isinstance(error, ValueError | TypeError | OSError | MemoryError):
        message = f"{type(error).__name__}: {message} (--traceback shows where)"
    say(f"error: {message}" if subject in message else f"error: {subject}: {message}")
