"""The logger of both packages. By default it prints plain messages on standard error."""

import logging
import sys

LOGGER_NAME = "tpu_training"


class _DefaultHandler(logging.Handler):
    """Looks up `sys.stderr` for each record, as notebooks and test runners replace it."""

    def emit(self, record: logging.LogRecord) -> None:
        if not (logger.propagate and any(_is_printed_by(handler, record) for handler in logging.root.handlers)):
            print(self.format(record), file=sys.stderr, flush=True)


def _is_printed_by(handler: logging.Handler, record: logging.LogRecord) -> bool:
    """Whether the program's own handler shows `record` on the console, where it must not appear twice."""
    is_console = isinstance(handler, logging.StreamHandler) and handler.stream in (sys.stderr, sys.stdout)
    return is_console and record.levelno >= handler.level


logger = logging.getLogger(LOGGER_NAME)
logger.setLevel(logger.level or logging.INFO)
logger.addHandler(_DefaultHandler())
