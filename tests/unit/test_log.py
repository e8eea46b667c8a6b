"""The logger's level, its throttling, and the escaping of a client's text."""

import io
import logging

import pytest

from ucm_adapt import log
from ucm_adapt.errors import ConfigError


def test_a_users_text_cannot_forge_a_line(capsys):
    record = logging.makeLogRecord({"msg": "id: %s", "args": ("é\nERROR \x1b[2J%s",)})
    log._Handler().emit(record)
    assert capsys.readouterr().err.endswith("[ucm-adapt] id: é\\nERROR \\x1b[2J%s\n")


def test_the_level_comes_from_either_variable(monkeypatch, caplog):
    caplog.set_level("INFO", log.logger.name)  # caplog restores the level afterwards.
    monkeypatch.setenv("UC_LOGGER_LEVEL", "DEBUG")
    log.configure()
    assert log.logger.level == logging.DEBUG
    monkeypatch.setenv("UCM_LOG_LEVEL", "loud")
    with pytest.raises(ConfigError, match="UCM_LOG_LEVEL='loud'"):
        log.configure()


def test_repeated_warnings_are_suppressed_and_counted(monkeypatch, caplog):
    warn = log.ThrottledWarning(interval_s=10)
    for now in (100, 101, 109, 111):
        monkeypatch.setattr(log.time, "monotonic", lambda now=now: now)
        warn("disk full")
    assert caplog.messages == ["disk full", "disk full (and 2 more since the last warning)"]


@pytest.fixture
def root_log(monkeypatch, caplog):
    """The output of a plain handler on the root logger, such as a logging configuration adds."""
    caplog.set_level("INFO", log.logger.name)
    monkeypatch.setattr(log.logger, "propagate", True)
    stream = io.StringIO()
    monkeypatch.setattr(logging.root, "handlers", [logging.StreamHandler(stream)])
    return stream.getvalue


def test_a_users_text_cannot_forge_a_line_under_the_applications_handler(root_log):
    log.logger.info("request_id: %s, hits: %d", "a\nERROR \x1b[2J\u2028\ud800%s", 3)
    assert root_log() == "request_id: a\\nERROR \\x1b[2J\\u2028\\ud800%s, hits: 3\n"


def test_an_exceptions_text_cannot_forge_a_line(root_log):
    try:
        raise ValueError("a\nERROR \x1b[2J")
    except ValueError:
        log.logger.exception("it failed", stack_info=True)
    assert root_log()[:-1].isprintable() and "ValueError: a\\nERROR" in root_log()


def test_a_logging_configuration_that_does_not_name_us_does_not_silence_us(root_log, monkeypatch):
    monkeypatch.setattr(log.logger, "disabled", True)  # logging.config.dictConfig does this.
    log.configure()
    log.logger.warning("disk full")
    assert root_log() == "disk full\n"


def test_a_very_long_text_loses_its_middle(root_log):
    log.logger.info("request_id: %s, hits: %d", "a" * 1_000_000, 3)
    assert len(root_log()) < 10_000 and root_log().endswith("a, hits: 3\n")
