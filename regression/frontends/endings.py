"""The `outputs` at which a model can end before an operator that cannot be run."""

from __future__ import annotations

import json
from collections.abc import Collection, Iterable, Sequence

from regression.core.errors import SettingsError, suggest
from regression.frontends.walks import Wired, downstream


def advice(
    nodes: Sequence[Wired], blocking: Collection[Wired], inputs: Collection[str], outputs: Sequence[str]
) -> str:
    """A sentence with the line to write in the case, which cuts the `blocking` nodes off."""
    lost = downstream(nodes, lambda node: node in blocking)
    kept = [node for node in nodes if node not in lost]
    from_inputs = downstream(kept, lambda node: any(name in inputs for name in node.inputs))
    computed = {name for node in from_inputs for name in node.outputs}
    wanted = dict.fromkeys([*(name for node in lost for name in node.inputs), *outputs])
    ends = [name for name in wanted if name in computed]
    if not ends:
        return "Nothing is computed before it, so name the model that this one was made from."
    return f"To cut the model before it, write in the case: outputs = {json.dumps(ends, ensure_ascii=False)}"


def require_computed(outputs: Iterable[str], computed: Collection[str], file_name: str) -> None:
    for name in outputs:
        if name not in computed:
            raise SettingsError(f"outputs: no node of {file_name} writes {name!r}. {suggest(name, computed)}")
