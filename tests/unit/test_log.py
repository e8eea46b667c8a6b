import logging

import pytest

from ucm_adapt import log
from ucm_adapt.errors import ConfigError


def test_a_users_text_cannot_forge_a_line(capsys):
    record = logging.makeLogRecord({"msg": "id: %s", "args": ("é\nERROR \x1b[2J%s",)})
    log._Handler().emit(record)
    assert capsys.readouterr().err.endswith("[ucm-adapt] id: é\\nERROR \\x1b[2J%s\n")


def test_the_level_comes_from_either_variable(monkeypatch, caplog):
    caplog.set_level("INFO", log.logger.name)  # and restored afterwards
    monkeypatch.setenv("UC_LOGGER_LEVEL", "DEBUG")
    log.configure()
    assert log.logger.level == logging.DEBUG
    monkeypatch.setenv("UCM_LOG_LEVEL", "loud")
    with pytest.raises(ConfigError, match="UCM_LOG_LEVEL='loud'"):
        log.configure()


def test_repeated_warnings_are_held_back_and_counted(monkeypatch, caplog):
    warn = log.ThrottledWarning(interval_s=10)
    for now in (100, 101, 109, 111):
        monkeypatch.setattr(log.time, "monotonic", lambda now=now: now)
        warn("disk full")
    assert caplog.messages == ["disk full", "disk full (and 2 more since the last warning)"]
