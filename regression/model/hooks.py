"""The two hooks behind every build and stage. The first result wins, and each can be wrapped."""

from __future__ import annotations

import inspect
from collections.abc import Iterable
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import pluggy

from regression.core.errors import SettingsError

if TYPE_CHECKING:
    from regression.core.build import Build
    from regression.core.result import Result, Tensors
    from regression.model.model import Model

ENTRY_POINT_GROUP = "regression"
PREFIX = "pytest_regression_"

# Marked as pytest's own, so that one implementation serves with and without it.
_hookspec = pluggy.HookspecMarker("pytest")
hookimpl = pluggy.HookimplMarker("pytest")


class Specifications:
    @_hookspec(firstresult=True)
    def pytest_regression_build(self, model: Model) -> Build | None:
        """Quantise and compile. Called once per case and platform, when `model.build` is first read."""

    @_hookspec(firstresult=True)
    def pytest_regression_infer(
        self, stage: str, model: Model, inputs: Tensors, dump_level: int
    ) -> Result | None:
        """Run one stage on stacked, read-only samples that are not yet quantised.

        `dump_level` asks for the outputs (0), also the CPU nodes' tensors (1) or every tensor (2).
        A stage that cannot dump returns its outputs alone.
        """


class _Manager(pluggy.PluginManager):
    def parse_hookimpl_opts(self, plugin: object, name: str) -> Any:
        """As in pytest, the name is enough: no decorator is needed."""
        if not name.startswith(PREFIX) or not inspect.isroutine(getattr(plugin, name)):
            return None
        return super().parse_hookimpl_opts(plugin, name) or {}


def _as_plugin(given: object) -> object:
    """A plugin with no hook would leave the built-in stages to pass in its place."""
    plugin = SimpleNamespace(**{given.__name__: given}) if inspect.isroutine(given) else given
    named = [getattr(plugin, name) for name in dir(plugin) if name.startswith(PREFIX)]
    if not named or not all(map(inspect.isroutine, named)) or inspect.isclass(plugin):
        raise SettingsError(
            f"The plugin {given!r} has no hook. Give a function named {PREFIX}infer or {PREFIX}build, "
            "or a module or an instance that has one."
        )
    return plugin


def load_entry_points(manager: pluggy.PluginManager) -> None:
    try:
        manager.load_setuptools_entrypoints(ENTRY_POINT_GROUP)
    except Exception as error:
        raise SettingsError(
            f"A package registered under the entry-point group {ENTRY_POINT_GROUP!r} cannot be loaded: "
            f"{error!r}. Repair or uninstall it."
        ) from error


def standalone(
    built_in: object, plugins: Iterable[object], *, installed_win: bool = False
) -> pluggy.HookRelay:
    """Hooks outside pytest: `plugins` (modules, objects or functions), installed backends, the built-ins."""
    manager = _Manager("pytest")
    manager.add_hookspecs(Specifications)
    manager.register(built_in)
    load_entry_points(manager)
    try:
        for plugin in plugins if isinstance(plugins, Iterable) else [plugins]:
            if not manager.is_registered(plugin):
                manager.register(_as_plugin(plugin))
        manager.check_pending()
    except pluggy.PluginValidationError as error:
        raise SettingsError(f"A plugin does not fit the hooks: {error}") from None
    if installed_win:  # as under pytest, where they are registered last
        for installed, _ in manager.list_plugin_distinfo():
            manager.register(manager.unregister(installed))
    return manager.hook
