"""Setting up xdist's workers, and telling whether a remote one has the controller's checkout."""

from __future__ import annotations

from collections.abc import Generator, Mapping, Sequence
from typing import Any

import pytest

from regression.core import phrases, process
from regression.plugin.options import DEALT, PluginOptions

# Each crash costs one case, so a run need not stop at xdist's default of four per worker.
_WORKER_RESTARTS = "1000"


def _is_remote(spec: Any) -> bool:
    """A worker with a checkout of its own."""
    return not spec.popen or bool(spec.chdir) or bool(spec.via)


class WorkerSetup:
    def __init__(self, config: pytest.Config, options: PluginOptions) -> None:
        self._config, self._options = config, options
        self._fingerprint: dict[str, str] | None = None
        if getattr(config.option, "maxworkerrestart", "") is None:
            config.option.maxworkerrestart = _WORKER_RESTARTS

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_setupnodes(self, specs: Sequence[Any]) -> None:
        if self._options.run.update and any(map(_is_remote, specs)):
            raise pytest.UsageError(
                "--regression-update would record goldens from the remote workers' checkouts. Refresh on one "
                "machine, with -n if you like."
            )
        local = [spec for spec in specs if spec.popen and not spec.via]
        for spec in local:
            spec.env = process.thread_limits(len(local)) | spec.env

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_make_scheduler(self, log: Any) -> Any:
        from regression.plugin.scheduling import scheduler

        return scheduler(self._config, log)

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        node.workerinput["regression_remote"] = _is_remote(node.gateway.spec)
        if _is_remote(node.gateway.spec):
            from regression.report import fingerprint

            self._fingerprint = self._fingerprint or fingerprint.of(self._config.rootpath)
            node.workerinput["regression_checkout"] = self._fingerprint

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        if dealt := getattr(node, "workeroutput", {}).get("regression_dealt"):
            self._config.stash[DEALT] = dealt


class CheckoutWitness:
    """On a remote worker: each report says how its checkout differs from the controller's."""

    def __init__(self, config: pytest.Config, controller: Mapping[str, str]) -> None:
        from regression.report import fingerprint

        self._differences = fingerprint.differences(controller, fingerprint.of(config.rootpath))

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        report.regression_stale = self._differences[:100]  # type: ignore[attr-defined]
        return report


def stale_checkout(report: pytest.TestReport) -> str | None:
    """On the controller: what is wrong with a report from a worker whose checkout differs."""
    spec = report.node.gateway.spec if hasattr(report, "node") else None
    names = getattr(report, "regression_stale", ["the version of this plugin"])
    if spec is None or not _is_remote(spec) or not names:
        return None
    return (
        f"The checkout of the worker on {spec.ssh or spec.socket or spec.chdir or spec.id} differs "
        f"from this one in {phrases.first(names, 5)}. Update it."
    )
