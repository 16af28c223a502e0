"""A case's `timeout` inside the time that `regression tune --seconds` allows."""

import signal
import time

import pytest

from regression.verdict.time_limit import TimeLimitExceeded, time_limit


def test_a_longer_limit_inside_does_not_put_off_the_outer_one():
    with pytest.raises(TimeLimitExceeded, match=r"0\.05 s"), time_limit(0.05), time_limit(600):
        time.sleep(600)


def test_time_under_an_inner_limit_counts_towards_the_outer_one():
    with time_limit(600):
        with pytest.raises(TimeLimitExceeded, match=r"0\.05 s"), time_limit(0.05):
            time.sleep(600)
        assert 0 < signal.getitimer(signal.ITIMER_REAL)[0] <= 599.95
