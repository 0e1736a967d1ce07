"""Progress on standard error: bars on a terminal or in a notebook, else log lines."""

import logging
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from typing import Protocol

from tfrecords_tools.common.messages import logger

LOG_INTERVAL_SECONDS, BAR_DELAY_SECONDS = 30, 1
_progress_bar_lock = threading.Lock()


class ProgressCallback(Protocol):
    def __call__(self, amount: int, note: str = "") -> None: ...


@contextmanager
def track_progress(title: str, total: int, done: int = 0) -> Iterator[ProgressCallback]:
    """Yields a callback that adds `amount` to the completed count, which starts at `done`."""
    is_interactive = sys.stderr.isatty() or "ipykernel" in sys.modules
    if not is_interactive or not logger.isEnabledFor(logging.INFO):
        yield _make_progress_logger(title, total, done)
        return
    with ExitStack() as stack:
        start_time, update_bar = time.monotonic(), None

        def advance_progress(amount: int, note: str = "") -> None:
            nonlocal done, update_bar
            done += amount
            # No bar is shown before `BAR_DELAY_SECONDS`, or while another bar is active.
            if (
                update_bar is None
                and time.monotonic() - start_time >= BAR_DELAY_SECONDS
                and _progress_bar_lock.acquire(blocking=False)
            ):
                stack.callback(_progress_bar_lock.release)
                update_bar = stack.enter_context(_show_progress_bar(title, total, done))
            if update_bar is not None:
                update_bar(done, note)

        yield advance_progress


@contextmanager
def _show_progress_bar(title: str, total: int, done: int) -> Iterator[Callable[[int, str], None]]:
    from rich import progress as rich_progress
    from rich.console import Console

    with rich_progress.Progress(
        rich_progress.TextColumn("{task.description}", markup=False),
        rich_progress.BarColumn(),
        rich_progress.MofNCompleteColumn(),
        rich_progress.TimeRemainingColumn(),
        rich_progress.TextColumn("{task.fields[note]}", markup=False),
        console=Console(stderr=True),
        transient=True,
        refresh_per_second=2,
    ) as display:
        task = display.add_task(title, total=total, completed=done, note="")
        yield lambda done, note: display.update(task, completed=done, note=note)


def _make_progress_logger(title: str, total: int, done: int) -> ProgressCallback:
    start_time = last_log_time = time.monotonic()
    initial_count = done

    def advance_progress(amount: int, note: str = "") -> None:
        nonlocal done, last_log_time
        done += amount
        now = time.monotonic()
        if now - last_log_time >= LOG_INTERVAL_SECONDS and initial_count < done < total:
            last_log_time = now
            remaining_time = timedelta(seconds=round((now - start_time) / (done - initial_count) * (total - done)))
            logger.info(f"{title}: {done:,}/{total:,}, {remaining_time} left  {note}".rstrip())

    return advance_progress
