from types import SimpleNamespace

import pytest

from reflectory import progress as reporting


@pytest.fixture
def lines_after(monkeypatch, capsys):
    def run(advances, total, done=0):
        clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
        monkeypatch.setattr(reporting, "time", clock)
        with reporting.progress("Work", total, done) as advance:
            for clock.now, count in advances:
                advance(count)
        return capsys.readouterr().err.splitlines()

    return run


def test_a_slow_start_is_not_taken_for_the_pace(lines_after):
    lines = lines_after([(100, 1), (120, 20)], total=81)
    assert lines == ["Work: 1/81", "Work: 21/81, about 0:01:00 left"]


def test_work_done_before_resuming_is_not_taken_for_the_pace(lines_after):
    lines = lines_after([(10, 1), (20, 1)], total=100, done=95)
    assert lines == ["Work: 97/100, about 0:00:30 left"]


def test_quick_work_prints_nothing(lines_after):
    assert lines_after([(1, 1), (2, 0), (3, 1)], total=2) == []
