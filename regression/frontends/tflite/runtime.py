"""A whole TFLite file in LiteRT."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from regression.core import versions
from regression.core.errors import ModelError
from regression.core.result import Array
from regression.core.runtimes.tflite import TfliteSession, open_tflite
from regression.core.worker import HangError
from regression.frontends.description import FloatRuntime, Shapes
from regression.frontends.limits import check_tensors
from regression.frontends.tflite import custom, softmax
from regression.frontends.tflite.file import TfliteFile, integers


def computed(file: TfliteFile) -> list[int]:
    """The tensors that operators write, in order, where NumPy can hold them."""
    made = (index for operator in file.operators for index in integers(operator.outputs))
    return [index for index in made if file.tensor(index).dtype.kind != "O"]


def is_quantized(file: TfliteFile) -> bool:
    """Whether activations are quantised. Integer weights alone leave a float model."""
    return any(file.tensor(index).quantization for index in (*file.inputs, *computed(file)))


def has_state(file: TfliteFile) -> bool:
    kinds = {file.kind(operator) for subgraph in file.subgraphs for operator in subgraph.operators}
    return "VAR_HANDLE" in kinds or any(tensor.isVariable for tensor in file.tensors)


class TfliteRuntime(FloatRuntime):
    """A file whose Softmax can abort runs first with that in float, to see whether this sample is safe."""

    def __init__(self, file: TfliteFile, *, reference: bool, threads: int = 1) -> None:
        self._file = file
        self._tensors = {
            index: file.tensor(index) for index in (*file.inputs, *computed(file), *file.outputs)
        }
        self.quantization = {
            each.name: each.quantization for each in self._tensors.values() if each.quantization
        }
        self._softmaxes = [each for each in file.operators if reference and softmax.can_abort(file, each)]
        self._stateful, self._is_behind = has_state(file), False
        opened = functools.partial(open_tflite, reference=reference, stateful=self._stateful, threads=threads)
        with self._naming_the_file():
            self._session = self._safe = opened(file.whole())
            if self._softmaxes:
                safe = [
                    each for operator in file.operators for each in softmax.without_aborts(file, operator)
                ]
                self._safe = opened(file.whole(safe))
        self.name, self.distribution = self._session.name, self._session.distribution
        self.version = versions.of(self._session.distribution) or "unknown"

    def reset(self) -> None:
        self._session.reset()
        self._safe.reset()
        self._is_behind = False

    def run(self, sample: Mapping[str, Array], every_tensor: bool = False) -> dict[str, Array]:
        with self._naming_the_file():
            session = self._invoked(self._inputs(sample))
            wanted = list(self._tensors) if every_tensor else self._file.outputs
            return self._named(wanted, session.tensors(wanted))

    def run_each(
        self, samples: Sequence[Mapping[str, Array]], every_tensor: bool = False
    ) -> list[dict[str, Array]]:
        if not (every_tensor or self._softmaxes):
            with self._naming_the_file():
                results = self._session.run_each([self._inputs(each) for each in samples], apart=True)
            return [self._named(self._file.outputs, each) for each in results]
        found = []
        for sample in samples:
            self.reset()
            found.append(self.run(sample, every_tensor))
        return found

    def _inputs(self, sample: Mapping[str, Array]) -> list[Array]:
        return [sample[self._file.names[index]] for index in self._file.inputs]

    @contextlib.contextmanager
    def _naming_the_file(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            raise ModelError(f"{self.name} cannot run {self._file.path}: {error}") from None
        except ModelError as error:
            raise type(error)(f"{self._file.path}: {error}{custom.advice(self._file, str(error))}") from None

    def _invoked(self, inputs: list[Array]) -> TfliteSession:
        """The session that holds this sample's tensors."""
        if self._softmaxes:
            self._safe.run(inputs)
            codes = self._safe.tensors([each.inputs[0] for each in self._softmaxes])
            fed = zip(self._softmaxes, codes, strict=True)
            if self._is_behind or any(softmax.would_abort(self._file, *each) for each in fed):
                # The file's own variables now lack a sample.
                self._is_behind = self._stateful
                return self._safe
        self._session.run(inputs)
        return self._session

    def _named(self, indices: Sequence[int], tensors: Sequence[Array]) -> dict[str, Array]:
        pairs = zip(indices, tensors, strict=True)
        return {self._file.names[index]: self._shaped(index, values) for index, values in pairs}

    def _shaped(self, index: int, values: Array) -> Array:
        """LiteRT works out shapes afresh. TFLite Micro takes the file's, which may group axes otherwise."""
        stored = self._tensors[index]
        as_stored = stored.shape and stored.size == values.size and not self._file.resized
        return values.reshape(stored.shape) if as_stored else values


def _trial_sample(file: TfliteFile) -> dict[str, Array]:
    """Seeded noise for real inputs, and ones for plain integers, which may be indices or divisors."""
    random = np.random.default_rng(0)
    sample = {}
    for tensor in map(file.tensor, file.inputs):
        if tensor.dtype.kind == "f":
            values: Array = random.uniform(0, 1, tensor.shape)
        elif tensor.quantization:
            values = random.integers(np.iinfo(tensor.dtype).min, np.iinfo(tensor.dtype).max, tensor.shape)
        else:
            values = np.ones(tensor.shape)
        sample[tensor.name] = np.asarray(values, tensor.dtype)
    return sample


def settle_shapes(file: TfliteFile, shapes: Shapes) -> dict[str, Array]:
    """Give every tensor its shape for these inputs, by a trial run whose tensors are returned.

    A file stores 1 for each dynamic dimension, and nothing for the outputs of some custom operators. Where
    the inputs are as stored and no runtime takes the file, the stored shapes stand, as in TFLite Micro.
    """
    file.resize(shapes)
    check_tensors(file.path, {file.names[n]: file.tensor(n).shape for n in (*file.inputs, *computed(file))})
    try:
        traced = TfliteRuntime(file, reference=False).run(_trial_sample(file), every_tensor=True)
    except ModelError as error:
        if file.resized or isinstance(error, HangError):
            raise
        return {}
    for index in computed(file):
        file.tensors[index].shape = list(traced[file.names[index]].shape)
    return traced
