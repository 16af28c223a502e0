"""gdb:// and tcp://, against QEMU and Renode."""

import json
import os
import signal
import socket
import sys

import numpy as np
import pytest
from onnx import helper

from regression.cli import main
from regression.core.errors import DeviceError, SettingsError
from regression.core.result import Batch
from regression.formats.mlf.program import Buffer
from tests.support import programs, projects, servers
from tests.support.bench import infer, opened
from tests.support.programs import Y, samples
from tests.toolchains.firmware.runtimes import doubler

pytestmark = pytest.mark.needs("gdb-multiarch", "qemu-system-arm")

BOARDS = [servers.board(emulator, family) for emulator in ("qemu", "renode") for family in ("arm", "riscv")]
SERVER = servers.qemu_command("arm", "{{ port }}")
WRONG_SQUARE = """
#include "regression_kernel.h"
int32_t copy(const int8_t *a, const int8_t *b, const int32_t *multiplier, const int32_t *shift,
             const regression_node *node, int8_t *output, void *scratch) {
  for (int32_t i = 0; i < node->output.size; i++) output[i] = a[i];
  return 0;
}
"""


@pytest.fixture(autouse=True)
def _own_locks(tmp_path, monkeypatch):
    monkeypatch.setenv("REGRESSION_LOCKS", str(tmp_path / "locks"))
    monkeypatch.setenv("REGRESSION_RUN", "one")


@pytest.fixture(scope="module")
def chain(tmp_path_factory):
    return programs.chain(tmp_path_factory.mktemp("chain"))


@pytest.fixture
def server(tmp_path):
    with servers.Server("qemu", "arm", tmp_path).running() as server:
        yield server


@pytest.fixture
def url():
    return f"gdb://127.0.0.1:{servers.free_port()}"


def table(scheme, settings):
    keys = "".join(f"{key} = {json.dumps(value)}\n" for key, value in settings.items())
    return f"[backends.hardware.{scheme}]\n{keys}"


def squaring():
    nodes = [
        helper.make_node("MatMul", ["x", "w"], ["hidden"], name="first"),
        helper.make_node("Mul", ["hidden", "hidden"], ["squared"], name="square"),
        helper.make_node("MatMul", ["squared", "w"], ["y"], name="last"),
    ]
    weights = np.cos(np.arange(16, dtype=np.float32) ** 2).reshape(4, 4)
    return projects.assemble(nodes, {"x": [1, 4]}, {"y": [1, 4]}, {"w": weights})


def assert_right(result, step=1):
    np.testing.assert_array_equal(result.fixed[Y.name], samples()["x"] + 3 * step)


class TestOnEveryBoard:
    @pytest.fixture(scope="class", params=BOARDS)
    @staticmethod
    def server(request, tmp_path_factory):
        """Renode takes seconds to start."""
        with servers.Server(*request.param, tmp_path_factory.mktemp("server")).running() as server:
            yield server

    @pytest.mark.parametrize("scheme", ["gdb", "tcp"])
    def test_a_model_passes_and_a_planted_fault_is_located(self, project, server, scheme):
        text, stages = table(scheme, server.settings(scheme)), ["fixed", "hardware"]
        project.case("right", text, model=squaring(), stages=stages)
        text += '[kernels.square]\nsymbol = "copy"\nsources = ["copy.c"]\nstages = ["hardware"]\n'
        (project.case("wrong", text, model=squaring(), stages=stages) / "copy.c").write_text(WRONG_SQUARE)
        project.run(f"--regression-device={server.url(scheme)}").assert_outcomes(passed=1, failed=1)
        right, wrong = sorted(project.entries(), key=lambda entry: entry["case"])
        stage = right["stages"]["hardware"]
        assert (right["outcome"], stage["backend"], stage["layers_compared"]) == ("passed", scheme, 3)
        assert stage["counters"]["cycles_per_sample"] > 0
        assert (wrong["outcome"], wrong["divergences"][0]["node"]) == ("failed", "square")

    def test_a_fault_and_a_hang_are_placed_and_the_next_case_works(self, server, chain):
        url, settings = server.url("gdb"), server.settings("gdb")
        with pytest.raises(
            DeviceError, match=r"undefined instruction in regression_run.*finished was 'first'"
        ):
            infer(chain, url, samples(1, programs.TRAP), **settings)
        hang = (
            r"(?s)time limit of 2 s, and was halted in regression_run.*'first'.*was reset and answers again"
        )
        with pytest.raises(DeviceError, match=hang):
            infer(chain, url, samples(1, programs.HANG), timeout=2, **settings)
        assert_right(infer(chain, url, samples(), **settings))

    def test_cycles_come_from_the_dwt_where_there_is_one(self, server, tmp_path):
        loop = {"arm": "subs %0, #1\\n bne 1b", "riscv": "addi %0, %0, -1\\n bnez %0, 1b"}[server.family]
        body = f'int turns = 500000; __asm__ volatile("1: {loop}" : "+r"(turns) : : "cc");'
        result = infer(
            programs.mapping(tmp_path, body), server.url("gdb"), samples(1), **server.settings("gdb")
        )
        # QEMU has no DWT, and its SysTick counts one for 40 instructions. Renode's would count one for 4.
        expected = 25_000 if (server.emulator, server.family) == ("qemu", "arm") else 1_000_000
        assert result.counters["cycles_per_sample"] == pytest.approx(expected, rel=0.01)

    def test_a_users_runtime_runs_behind_a_server(self, project, server):
        text = '[backends.hardware]\nuse = "firmware"\nsources = ["glue.c"]\n'
        folder = project.case(
            text=f'devices = ["{server.url("gdb")}"]\n{text}{table("gdb", server.settings("gdb"))}'
        )
        doubler(folder)
        project.run().assert_outcomes(passed=1)
        doubler(folder, invoke="y[0] *= 1.01f")
        project.run().assert_outcomes(failed=1)
        assert project.entry()["outcome"] == "failed"


def test_tensors_larger_than_the_mailbox_arrive_whole(server, tmp_path):
    x, y = (Buffer(name, (9000,), np.dtype("uint8")) for name in "xy")
    body = "for (int i = 0; i < 9000; i++) ((char *)out[0])[i] = ((char *)in[0])[8999 - i];"
    inputs = np.random.default_rng(0).integers(0, 256, (2, 9000), dtype=np.uint8)
    result = infer(programs.mapping(tmp_path, body, [x], [y]), server.url("gdb"), {"x": inputs})
    np.testing.assert_array_equal(result.fixed["y"], inputs[:, ::-1])
    assert result.counters["retries"] == 0


def test_an_image_is_written_only_when_the_board_holds_another(chain, tmp_path):
    log, writes = tmp_path / "packets", []
    with servers.Server("qemu", "arm", tmp_path).running("-trace", "gdbstub_io_command", "-D", log) as server:
        for program, step in ((chain, 1), (chain, 1), (programs.chain(tmp_path, step=2), 2)):
            assert_right(infer(program, server.url("gdb"), samples()), step)
            writes.append(log.read_text().count("Received: M0,"))
    assert 0 < writes[0] == writes[1] < writes[2]


def test_a_restart_during_a_run_is_named(server, tmp_path):
    resetting = programs.mapping(tmp_path, "*(volatile uint32_t *)0xE000ED0C = 0x05FA0004; for (;;);")
    with pytest.raises(DeviceError, match="restarted during a run"):
        infer(resetting, server.url("gdb"), samples(1))


def test_a_case_starts_its_server_and_one_that_fails_costs_only_that_case(project, url):
    exits = [sys.executable, "-c", "import sys; sys.exit('no probe {{ probe }}')"]
    silent = [sys.executable, "-c", "import time; time.sleep(99)"]
    project.case("a_absent")
    project.case("b_exits", table("gdb", {"server_command": exits, "probe": "683"}))
    project.case("c_silent", table("gdb", {"server_command": silent, "server_timeout": 3}))
    project.case("d_serves", table("gdb", {"server_command": SERVER}))
    project.run(f"--regression-device={url}").assert_outcomes(passed=1, failed=3)
    absent, exited, waited, _ = ("\n".join(entry.get("failures", [])) for entry in project.entries())
    assert "has no GDB server" in absent
    assert "`server_command` exited with status 1" in exited
    assert exited.count("no probe 683") == 2  # in the command, and in what it printed
    assert "did not listen within 3 s" in waited
    socket.create_server(("127.0.0.1", int(url.rpartition(":")[2]))).close()


@pytest.mark.parametrize(
    ("accident", "message"), [(signal.SIGKILL, "closed the connection"), (signal.SIGSTOP, "did not")]
)
def test_a_server_that_dies_or_hangs_costs_one_case(url, chain, tmp_path, accident, message):
    command = [*SERVER, "-pidfile", str(tmp_path / "pid")]
    with opened(chain, url, server_command=command, server_timeout=5, timeout=3) as run:
        run(Batch(samples()))
        os.kill(int((tmp_path / "pid").read_text()), accident)
        with pytest.raises(DeviceError, match=rf"(?s)Its GDB server {message}.*was reset and answers again"):
            run(Batch(samples(), start=3))
    assert_right(infer(chain, url, samples(), server_command=command))


def test_a_pool_passes_over_an_absent_server_and_a_board_has_one_lease(server, url, chain):
    with opened(chain, f"{url},{server.url('gdb')}") as run:
        result = run(Batch(samples()))
        with pytest.raises(DeviceError, match="still in use"):
            infer(chain, server.url("gdb").replace("127.0.0.1", "localhost"), samples(), lease_timeout=0)
    assert (result.details["device"], result.details["dead_devices"]) == (server.url("gdb"), url)


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"flash_origin": 0x0800_0000}, DeviceError, "origins and sizes"),
        ({"cpu": "rv32imac"}, SettingsError, "is no rv32imac"),
        ({"monitor_reset": "reset halt"}, SettingsError, "did not reset"),
        ({"server_command": SERVER}, DeviceError, "another program has that port"),
        ({"debugger": "no-such-gdb"}, DeviceError, "no-such-gdb was not found"),
        ({"host": "lab"}, SettingsError, "ssh -L"),
    ],
)
def test_a_wrong_setting_is_named(server, chain, settings, error, message):
    with pytest.raises(error, match=message):
        infer(chain, server.url("gdb"), samples(), **settings)


@pytest.mark.needs("qemu-system-riscv32")
def test_the_default_cpu_is_named_on_a_risc_v_board(chain, tmp_path):
    with (
        servers.Server("qemu", "riscv", tmp_path).running() as server,
        pytest.raises(SettingsError, match="is no cortex-m4"),
    ):
        infer(chain, server.url("gdb"), samples())


@pytest.mark.parametrize("url", ["gdb://localhost", "tcp://localhost:70000", "gdb://|ls:1"])
def test_a_url_needs_a_host_and_a_port(chain, url):
    with pytest.raises(SettingsError, match="needs a host and a port"):
        infer(chain, url, samples())


def test_doctor_finds_a_server(server, url, capsys):
    assert main(["doctor", "--device", f"{server.url('gdb')},{url}"]) == 1
    assert capsys.readouterr().out.endswith(f"Needed and not usable: {url}\n")


def test_a_socket_that_is_absent_or_closes_is_named(server, chain):
    url, settings = server.url("tcp"), server.settings("tcp")
    with opened(chain, url, **settings) as run:
        run(Batch(samples()))
        server.child.end()
        with pytest.raises(DeviceError, match=r"(?s)was disconnected.*did not bring the board back"):
            run(Batch(samples(), start=3))
    with pytest.raises(DeviceError, match="absent or cannot be opened: Connection refused"):
        infer(chain, f"tcp://127.0.0.1:{servers.free_port()}", samples(), sources=settings["sources"])
