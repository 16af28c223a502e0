"""Leases, pools and retries, and that a killed holder leaves nothing behind."""

import contextlib
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from regression.core import process
from regression.core.errors import DeviceError
from regression.core.result import Batch, Result
from regression.targets import boards
from regression.targets.boards.errors import BoardDeadError, BoardHungError, TransportError
from regression.targets.boards.sharing import BoardPool

ONE, TWO = "serial:///dev/board-one", "serial:///dev/board-two"
POOL = f"{ONE},{TWO}"
ROOT = Path(__file__).parents[3]


@pytest.fixture(autouse=True)
def _own_locks(tmp_path, monkeypatch):
    monkeypatch.setenv("REGRESSION_LOCKS", str(tmp_path / "locks"))
    monkeypatch.setenv("REGRESSION_RUN", "first")


def with_device(url, host, work, table=None, reset=None):
    """One batch on the pool, whose result is `work(device)`."""

    def open_board(device):
        return contextlib.nullcontext(lambda batch: work(device))

    with BoardPool(boards.parse(url), host, table or {}, open_board, reset) as pool:
        return pool.run(Batch({}))


def succeed(device):
    return Result(fixed={})


def failing(*errors):
    """Work that raises these in turn and then succeeds. `calls` lists the boards that it was given."""

    def work(device):
        work.calls.append(device.url)
        if len(work.calls) <= len(errors):
            raise errors[len(work.calls) - 1]
        return succeed(device)

    work.calls = []
    return work


def python(script, *arguments):
    command = [sys.executable, "-c", textwrap.dedent(script), *arguments]
    return process.started(command, stdout=subprocess.PIPE, cwd=ROOT)


HOLD = """
    import sys, time
    from tests.targets.boards.test_sharing import with_device
    with_device(sys.argv[1], None, lambda device: (print(flush=True), time.sleep(600)))
"""


def test_a_lease_binds_other_processes_until_its_holder_is_killed(monkeypatch):
    with python(HOLD, ONE) as holder:
        holder.stdout.readline()
        monkeypatch.setenv("REGRESSION_RUN", "second")
        with pytest.raises(DeviceError, match="still in use"):
            with_device(f"{ONE}?baud=9600&lease_timeout=0", None, succeed)
        assert with_device(POOL, None, succeed).details["device"] == TWO
        assert with_device(ONE, "another-host", succeed).details["device"] == ONE
        holder.kill()
        assert with_device(ONE, None, succeed, {"lease_timeout": 60}).details["device"] == ONE


@pytest.mark.skipif(sys.platform == "win32", reason="needs symbolic links")
def test_two_names_of_one_port_share_a_lease(tmp_path):
    (tmp_path / "by-id").symlink_to(tmp_path / "tty")

    def nested(device):
        return with_device(f"serial://{tmp_path}/by-id", None, succeed, {"lease_timeout": 0})

    with pytest.raises(DeviceError, match="still in use"):
        with_device(f"serial://{tmp_path}/tty", None, nested)


def test_workers_never_meet_on_a_board(tmp_path):
    script = """
        import os, sys, time
        from tests.targets.boards.test_sharing import with_device
        from regression import Result

        def work(device):
            os.mkdir(sys.argv[2])
            time.sleep(0.02)
            os.rmdir(sys.argv[2])
            return Result(fixed={})

        for _ in range(10):
            with_device(sys.argv[1], None, work)
    """
    with contextlib.ExitStack() as stack:
        workers = [stack.enter_context(python(script, ONE, tmp_path / "busy")) for _ in range(4)]
        assert [worker.wait(120) for worker in workers] == [0] * 4


def test_only_transport_faults_are_retried():
    assert with_device(ONE, None, failing(TransportError(), TransportError())).counters["retries"] == 2
    with pytest.raises(DeviceError, match=r"Bad packet\. The link .* failed 2 times"):
        with_device(ONE, None, failing(*[TransportError("Bad packet.")] * 2), {"retries": 1})
    with pytest.raises(DeviceError, match="bus fault"):
        with_device(POOL, None, failing(DeviceError("bus fault")))


def test_a_hang_fails_the_case_and_is_not_tried_on_the_next_board():
    work, resets = failing(BoardHungError("hung")), []
    with pytest.raises(DeviceError, match="was reset"):
        with_device(POOL, None, work, reset=resets.append)
    assert work.calls == [device.url for device in resets] == [ONE]
    assert with_device(POOL, None, work).details["device"] == ONE


def test_dead_boards_leave_the_pool_for_one_run(monkeypatch):
    work = failing(BoardDeadError("no power"))
    for _ in range(2):
        with_device(POOL, None, work)
    assert work.calls == [ONE, TWO, TWO]
    with pytest.raises(DeviceError, match=r"(?s)no power.*unplugged"):
        with_device(POOL, None, failing(BoardDeadError("unplugged")))
    with pytest.raises(DeviceError, match="found dead earlier in this run: unplugged"):
        with_device(POOL, None, succeed)
    monkeypatch.setenv("REGRESSION_RUN", "second")
    assert with_device(POOL, None, succeed).details["device"] == ONE
