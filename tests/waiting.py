"""Waits for work that another thread or process is doing."""

import time


def until(condition, seconds=60):
    """Polls `condition`, and returns its first true result."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still not so after {seconds} s"
        time.sleep(0.02)
    return result


def wait_for_lookups(planner):
    """Waits until storage has answered every lookup that a vLLM planner has started."""
    for request in planner._requests.values():
        for lookup in filter(None, [request.lookup.current, request.lookup.in_format_1]):
            assert lookup.poll(timeout=60)
    for checks in planner._prefix_repair._unanswered.values():
        assert all(check.task.wait(60) for check in checks)
