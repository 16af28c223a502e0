"""The operators that Vela leaves on the CPU, in TFLite Micro's kernels or else LiteRT's."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from regression.core.errors import DeviceError, ModelError
from regression.core.result import Array
from regression.core.runtimes.tflite import open_tflite
from regression.frontends.tflite.file import TfliteFile, integers


class CpuOperator:
    """One operator as a model of its own. `inputs` and `outputs` are tensors of the compiled file."""

    def __init__(self, file: TfliteFile, operator: Any) -> None:
        self.outputs = integers(operator.outputs)
        self._label = f"{file.kind(operator)}, which Vela left on the CPU,"
        self.inputs = file.fed(operator)
        # A custom operator may keep state where the file does not show it.
        self._has_state = file.has_variables(operator) or operator.customOptions is not None
        try:
            model = file.extract([operator], self.inputs, self.outputs)
            self._session = open_tflite(model, stateful=self._has_state, micro_first=True)
        except ModelError as error:
            raise ModelError(f"{self._label} has no kernel here. {error}") from None
        self.runtime = self._session.distribution

    def run(self, inputs: Sequence[Array], count: int, resume: bool) -> list[Array]:
        samples = [[values[number] for values in inputs] for number in range(count)]
        try:
            results = self._session.run_each(samples, apart=self._has_state and not resume)
        except RuntimeError as error:
            raise DeviceError(f"{self._label} fails in {self.runtime}: {error}") from None
        return [np.stack(values) for values in zip(*results, strict=True)]
