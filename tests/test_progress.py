import logging.handlers
import sys

import pytest

from tfrecords_tools.common import progress
from tfrecords_tools.common.messages import logger


def test_plain_lines_off_a_terminal(monkeypatch, capsys):
    monkeypatch.setattr(progress, "LOG_INTERVAL_SECONDS", 0)
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)
    with progress.track_progress("train", 4, done=1) as advance:
        advance(1, "loss 2")
    assert capsys.readouterr().err == "train: 2/4, 0:00:00 left  loss 2\n"


def test_one_bar_at_a_time_on_a_terminal(monkeypatch, capsys):
    monkeypatch.setattr(progress, "BAR_DELAY_SECONDS", 0)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    for title in ("[first]", "second"):
        with progress.track_progress(title, 4) as outer:
            outer(3)
            with progress.track_progress("inner", 9) as inner:
                inner(1)
    output = capsys.readouterr().err
    assert "[first]" in output and "second" in output and "3/4" in output and "inner" not in output


@pytest.fixture
def package_logger(monkeypatch):
    """The logger as a user obtains it, with progress logged on every update."""
    monkeypatch.setattr(progress, "LOG_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(progress, "BAR_DELAY_SECONDS", 0)
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)
    named_logger = logging.getLogger("tpu_training")
    monkeypatch.setattr(named_logger, "handlers", list(named_logger.handlers))
    original_level = named_logger.level
    yield named_logger
    named_logger.setLevel(original_level)


def emit_warning_and_progress():
    logger.warning("2 images are skipped")
    with progress.track_progress("train", 4) as advance:
        advance(1)


def test_a_handler_receives_messages_and_progress(package_logger):
    handler = logging.handlers.BufferingHandler(capacity=10)
    package_logger.addHandler(handler)
    emit_warning_and_progress()
    assert [record.levelname for record in handler.buffer] == ["WARNING", "INFO"]
    assert handler.buffer[0].getMessage() == "2 images are skipped"
    assert handler.buffer[1].getMessage().startswith("train: 1/4")


@pytest.mark.parametrize("is_terminal", [False, True])
@pytest.mark.parametrize(("level", "expected"), [("WARNING", "2 images are skipped\n"), ("ERROR", "")])
def test_set_level_silences_messages_and_progress(package_logger, monkeypatch, capsys, is_terminal, level, expected):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    monkeypatch.setenv("TERM", "xterm")
    package_logger.setLevel(level)
    emit_warning_and_progress()
    assert capsys.readouterr() == ("", expected)


@pytest.mark.parametrize("stream_name", ["stderr", "stdout"])
@pytest.mark.parametrize("handler_level", ["INFO", "WARNING"])
def test_messages_print_once_with_a_root_console_handler(package_logger, capsys, stream_name, handler_level):
    handler = logging.StreamHandler(getattr(sys, stream_name))
    handler.setLevel(handler_level)
    handler.setFormatter(logging.Formatter("root: %(message)s"))
    logging.root.addHandler(handler)
    try:
        emit_warning_and_progress()
    finally:
        logging.root.removeHandler(handler)
    output = "".join(capsys.readouterr())
    assert "root: 2 images are skipped" in output
    assert output.count("2 images are skipped") == output.count("train: 1/4") == 1
