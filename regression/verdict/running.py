"""Running a plan, one stage after the other and each in batches. Whatever one does, the next still runs."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import math
import time
from collections.abc import Callable, Sequence

import numpy as np

from regression.core.compare import Values
from regression.core.entry import Status
from regression.core.errors import NotApplicableError, RegressionError, SettingsError, StageSkippedError
from regression.core.progress import progress
from regression.core.result import Array, Result, Tensors, TensorSpec
from regression.core.trace import Trace, take
from regression.model import contract, counters
from regression.model.model import OpenStage
from regression.samples.spool import Spool
from regression.verdict import spread
from regression.verdict.findings import describe
from regression.verdict.goldens import changes
from regression.verdict.model_case import ModelCase
from regression.verdict.planning import Plan, require_checkable
from regression.verdict.runs import CaseRun, StageRun, StageStop, StoredOutput, split, without_gaps
from regression.verdict.time_limit import TimeLimitExceeded

BATCH_BYTES = 32 << 20
"""Of a batch's inputs and outputs, as float32."""
_DUMPED_ELEMENTS = 1 << 24
# The first of these that the build has runs too, selected or not.
_REFERENCES = {"fixed": ("float",), "csim": ("fixed", "float"), "hardware": ("fixed", "csim", "float")}


def run(case: ModelCase, plan: Plan, entering: Callable[[str], object] = lambda stage: None) -> CaseRun:
    """`entering` is told each stage before it runs."""
    runner = _CaseRunner(case, plan, entering)
    try:
        require_checkable(case)
        drift = _recalibrate(case) if case.options.recalibrate else None
    except (NotApplicableError, StageSkippedError):
        raise
    except (Exception, TimeLimitExceeded) as error:
        stops = dict.fromkeys(plan.stages, StageStop("error", describe(error), error))
        return CaseRun(stops=stops, load_error=error, build_error=case.workspace.failure)
    for stage in plan.stages:
        runner.run_with_reference(stage)
    return dataclasses.replace(runner.so_far(), drift=drift)


def _recalibrate(case: ModelCase) -> list[str] | None:
    """Before the stages, so that a refresh can replace frozen parameters that have drifted."""
    model = case.model
    if model.frozen is None:
        return None
    fresh = model.derived().build.parameters or {}
    drift = changes.parameter_drift(model.frozen, fresh, model.calibration_method)
    if drift and case.options.update:
        model.frozen = None
        case.workspace.discard_build()  # an earlier test of this case may have made one
    return drift


class _CaseRunner:
    def __init__(self, case: ModelCase, plan: Plan, entering: Callable[[str], object]) -> None:
        self._case, self._plan, self._entering = case, plan, entering
        self._stages: dict[str, StageRun] = {}
        self._stops: dict[str, StageStop] = {}
        self._out_of_time = False
        self._opened: OpenStage | None = None
        self._may_be_carried = bool(case.settings.task) and "csim" in plan.stages
        self._own_count: int | None = None

    def so_far(self) -> CaseRun:
        workspace = self._case.workspace
        return CaseRun(
            self._stages, self._stops, workspace.built, workspace.failure, out_of_time=self._out_of_time
        )

    def run_with_reference(self, stage: str) -> None:
        if self._plan.samples is None and not (stage == "hardware" and "csim" in self._stages):
            for reference in _REFERENCES.get(stage, ()):
                if reference != "csim" or reference in self._case.settings.stages:
                    self._attempt(reference)
                if self.so_far().status(reference) in ("ran", "error"):
                    break
        self._attempt(stage)
        if stage == "csim" and self._own_count and "fixed" in self._stages and not self._out_of_time:
            self._complete_fixed(self._stages["fixed"], self._stages.get("csim"))

    def _complete_fixed(self, fixed: StageRun, csim: StageRun | None) -> None:
        """With the outputs of `csim` if the two are equal so far, or else by a run of its own."""
        if csim and _are_equal(fixed, csim):
            self._stages["fixed"] = dataclasses.replace(
                fixed, samples=csim.samples, outputs=csim.outputs, own_count=fixed.count
            )
        else:
            self._may_be_carried = False
            del self._stages["fixed"]
            self._attempt("fixed")

    def _attempt(self, stage: str) -> None:
        if stage in self._stages or stage in self._stops:
            return
        if self._out_of_time:
            self._stops[stage] = StageStop("skipped", "the case ran out of time")
            return
        self._entering(stage)
        start, self._opened = time.perf_counter(), None

        def stop(status: Status, reason: str, error: BaseException) -> None:
            by_hook = self._opened is not None and self._opened.is_with_hooks
            self._stops[stage] = StageStop(status, reason, error, time.perf_counter() - start, by_hook)

        try:
            self._stages[stage] = dataclasses.replace(self._run(stage), seconds=time.perf_counter() - start)
        except NotApplicableError as error:
            stop("not-applicable", str(error), error)
        except StageSkippedError as error:
            stop("skipped", str(error), error)
        except (Exception, TimeLimitExceeded) as error:
            stop("error", describe(error), error)
            self._out_of_time = isinstance(error, TimeLimitExceeded)

    def _run(self, stage: str) -> StageRun:
        case, plan = self._case, self._plan
        with case.model.open(stage) as self._opened:
            runner = _StageRunner(case, stage, self._opened)
            if plan.samples is not None:
                return runner.outputs(plan.samples)
            if stage == "float":
                # Float layers are shown beside those of an integer stage, and never judged alone.
                return runner.run_float(layers=list(plan.stages) != ["float"])
            found = runner.run_integer(self._count(stage), self.so_far().before(stage))
            if case.settings.edge_samples and runner.gave_own_dump and not found.summary.origin.recording:
                found = dataclasses.replace(found, edge_dump=runner.dump(self._edge_samples))
        if stage == "hardware" and case.stated_device and found.summary.origin.recording:
            raise SettingsError(
                f"it replays a recording, so nothing ran on {case.stated_device}. Name no device for "
                "this case (`devices = []`, and no --regression-device or REGRESSION_DEVICE)."
            )
        return found

    def _count(self, stage: str) -> int | None:
        """None leaves it to the board."""
        limit = self._case.sample_limit(stage)
        if limit is None and self._limits_measures(stage):
            return self._case.count
        if stage == "fixed" and self._may_be_carried:
            self._own_count = spread.own_samples(self._case)
            return self._own_count or limit
        return limit

    def _limits_measures(self, stage: str) -> bool:
        reference = self.so_far().reference_of(stage)
        tolerances = [self._case.limits.tolerance(stage, reference.stage if reference else None)]
        if self._case.golden.path and (reference is None or reference.stage == "float"):
            tolerances.append(self._case.limits.tolerance("golden"))
        settings = self._case.settings
        if settings.task and reference and reference.stage == "float":
            return True
        is_measured = bool(settings.task or settings.metrics or self._case.has_labels)
        return any(tolerance.needs_labels or (is_measured and tolerance.metrics) for tolerance in tolerances)

    @functools.cached_property
    def _edge_samples(self) -> Tensors:
        from regression.verdict import edges

        case = self._case
        return edges.generate(case.model, case.samples.inputs.columns, case.settings.edge_samples)


def _are_equal(fixed: StageRun, csim: StageRun) -> bool:
    return not (fixed.unusable or csim.unusable) and all(
        np.array_equal(ours.real(), theirs.real())
        for name in fixed.outputs
        for ours, theirs in zip(fixed.chunks(name), csim.chunks(name, fixed.samples), strict=True)
    )


class _StageRunner:
    """Feeds one open stage."""

    def __init__(self, case: ModelCase, stage: str, opened: OpenStage) -> None:
        self._case, self._stage, self._opened = case, stage, opened
        # An open stage that is asked twice about the very same inputs runs its backend once.
        self._take = functools.lru_cache(maxsize=1)(case.samples.take)
        self._first_dump: Trace | None = None
        self.gave_own_dump = False

    def run_float(self, *, layers: bool) -> StageRun:
        found = self.outputs(range(self._case.sample_limit("float") or 0))
        if not layers:
            return found
        try:
            return dataclasses.replace(found, dump=self.dump(self._take(found.samples[: spread.LEADING])))
        except RegressionError as error:  # A runtime that cannot give its layers fails nothing.
            return dataclasses.replace(found, no_dump=str(error))

    def run_integer(self, count: int | None, earlier: Sequence[StageRun]) -> StageRun:
        """With no `count`, an emulator runs as many samples as it can afford, and anything else runs all."""
        found = None
        if count is None or (self._stage != "fixed" and spread.LEADING < count < self._case.count):
            found = self._run_spread(count, earlier)
        if found is None:
            samples = range(count or self._case.count)
            layered = min(len(samples), self._layer_count())
            # A toolchain may build differently to show layers, so then the outputs get a run of their own.
            in_one_run = layered == len(samples) or (self._layers_are_free() and self._takes_batches)
            in_one_run &= layered <= self._dump_size()
            found = self.outputs(samples, dumping=layered if in_one_run else 0)
        return self._with_layers(found)

    def _with_layers(self, found: StageRun) -> StageRun:
        leading = len(without_gaps(found.samples)[0]) if found.samples else 0
        layered = min(leading, self._layer_count(by_hook=found.summary.origin.backend is None))
        size, dump = self._dump_size(), self._first_dump
        later = [range(start, min(start + size, layered)) for start in range(size, layered, size)]
        in_parts = later and self._takes_batches and found.summary.samples is None
        if dump is None or len(dump.samples) != layered:
            dump = self.dump(self._take(range(size if in_parts else layered)))
        self.gave_own_dump = dump.result.backend == found.summary.backend
        if not self.gave_own_dump:
            # A plugin left the dump to the built-in stage, whose layers say nothing about the plugin's.
            return dataclasses.replace(found, dump=Trace(dump.inputs, found.result(dump.samples)))
        if in_parts:
            spool = Spool()
            parts = [spool.keep_object(self.dump(self._take(part), part.start)) for part in later]
        else:
            parts = [functools.partial(dump.part, part) for part in later]
        return dataclasses.replace(found, dump=dump, later_dumps=parts)

    def _run_spread(self, stated: int | None, earlier: Sequence[StageRun]) -> StageRun | None:
        """None for a real board with no limit. Only a result says what the stage is, so two are tried."""
        case, first = self._case, tuple(range(spread.LEADING))
        self._first_dump = self.dump(self._take(first))
        trial = self._first_dump.result
        if stated is None and not trial.emulated:
            return None
        count = stated or max(earlier[0].count if earlier else case.count, len(first))
        is_recording = trial.origin.recording or trial.samples is not None  # It costs nothing.
        if stated is None and not is_recording:
            count = min(count, spread.affordable(case, trial))
        if is_recording or self._is_reference_of_a_recording() or case.model.streaming:
            samples: Sequence[int] = range(count)
        else:
            # Layers are compared on the first samples, which by default are at most half.
            layered = min(self._layer_count(), count if case.settings.layer_samples else count // 2)
            samples = tuple(spread.chosen(case, self._stage, count, max(layered, len(first)), earlier))
        backend = contract.backend(trial.origin.backend)
        if not self._takes_batches:
            batches = [samples]
        elif backend is None or backend.open is None:  # Each call may start a program or flash a board.
            batches = split(samples, self._batch_size())
        else:
            # An open backend has its answer to the first samples in hand, and numbers a batch from its start.
            parts = [first, *without_gaps(samples[len(first) :])]
            if case.model.has_infer_plugins:
                parts = without_gaps(samples)
            batches = [batch for part in parts for batch in split(part, self._batch_size())]
        found = self._in_batches(samples, batches, dumping=False)
        return found if stated or found.summary.emulated else None

    def _is_reference_of_a_recording(self) -> bool:
        """A recording has only the first samples, so a spread would leave most of them uncompared."""
        if self._stage != "csim" or "hardware" not in self._case.settings.stages:
            return False
        backend = contract.backend(self._case.model.backend("hardware"))
        return bool(backend and backend.recording)

    def outputs(self, samples: Sequence[int], dumping: int = 0) -> StageRun:
        """The first `dumping` samples are a batch of their own, whose run gives their layers too."""
        size = self._batch_size() if self._takes_batches else len(samples)
        batches = [samples[:dumping]] if dumping else []
        batches += split(samples[dumping:], size)
        return self._in_batches(samples, batches, dumping=bool(dumping))

    def _in_batches(self, samples: Sequence[int], batches: list[Sequence[int]], *, dumping: bool) -> StageRun:
        collector = _Collector(self._stage, self._case.model.outputs)
        with progress(self._stage, len(samples)) as advance:
            for batch in batches:
                inputs, start = self._take(batch), batch[0] if collector.samples else 0
                with_layers = dumping and start == 0
                result = self._opened.run(
                    inputs, 0, start, backend_level=self._dump_level if with_layers else 0
                )
                by_hook = result.origin.backend is None
                covered = batch[: result.samples]
                if len(batches) > 1 and self._needs_one_call(result, covers_batch=covered == batch):
                    return self._in_batches(samples, [samples], dumping=False)
                collector.add(covered, result)
                if with_layers and not by_hook:
                    self._first_dump = self.dump(inputs)
                advance(len(batch))
                if len(covered) < len(batch):
                    break
        return collector.finish()

    def _needs_one_call(self, result: Result, *, covers_batch: bool) -> bool:
        backend = contract.backend(result.origin.backend)
        if backend is None and result.samples is not None and covers_batch:
            return True  # A hook that replays a recording starts it again, whatever batch it is asked for.
        # A function counts for its own call alone, and a budget on a total is meant for all samples.
        budgeted = self._case.limits.budgets(self._stage).keys() & result.counters.keys()
        return (backend is None or backend.open is None) and any(map(counters.may_be_a_total, budgeted))

    def dump(self, inputs: Tensors, start: int = 0) -> Trace:
        result = self._opened.run(inputs, self._dump_level, start, layer_floats=False)
        return Trace(take(inputs, range(result.samples)) if result.samples else inputs, result, start)

    @property
    def _dump_level(self) -> int:
        if self._stage == "hardware" and self._case.settings.layer_samples == 0:
            return 0  # The other stages still dump theirs, so that the result can say what was left out.
        built = self._case.workspace.built
        return 2 if built is None or self._stage == "float" or self._stage in built.dumps else 0

    @property
    def _takes_batches(self) -> bool:
        return self._case.model.takes_batches(self._stage)

    def _batch_size(self) -> int:
        return max(1, BATCH_BYTES // (4 * self._case.port_elements))

    def _layers_are_free(self) -> bool:
        model = self._case.model
        backends = [contract.backend(model.backend(stage)) for stage in ("fixed", "csim", self._stage)]
        return all(backend and backend.free_layers for backend in backends) and model.build.graph is not None

    def _layer_count(self, *, by_hook: bool = False) -> int:
        """Dumps are nearly free in our own reference and simulator, so memory alone limits those."""
        stated = self._case.settings.layer_samples
        if stated is not None:
            return self._case.count if stated == "all" else max(stated, 1)
        return self._dump_size() if self._layers_are_free() and not by_hook else spread.LEADING

    def _dump_size(self) -> int:
        """How many samples' layers are held at once. It is the same in all stages, so their dumps pair up."""
        model = self._case.model
        if not (self._case.settings.layer_samples or self._layers_are_free()):
            return spread.LEADING

        def elements() -> int:
            with contextlib.suppress(RegressionError):  # A compiled model shows no graph.
                return (model.graph if self._layers_are_free() else model.source_graph).elements
            return self._case.port_elements

        return max(spread.LEADING, _DUMPED_ELEMENTS // model.workspace.once("dumped elements", elements))


class _Collector:
    """Checks each batch of a stage's outputs, and spools it."""

    def __init__(self, stage: str, specs: Sequence[TensorSpec]) -> None:
        self._stage, self._specs = stage, specs
        self.samples: list[int] = []
        spool = Spool()
        self._outputs = {spec.name: StoredOutput(spec.shape, spool) for spec in specs}
        self._malformed: dict[str, str] = {}
        self._nans: dict[str, tuple[int, str]] = {}  # how many, and where the first is
        self._summary = Result(floats={})

    def add(self, samples: Sequence[int], result: Result) -> None:
        if not samples and self.samples:  # A recording ended with the batch before.
            return
        self.samples += samples
        self._summary = copy.copy(result)
        self._summary.fixed, self._summary.floats, self._summary.derived = {}, {}, {}
        for spec in self._specs:
            values = Values.of(result, spec.name)
            if reason := _why_malformed(values, spec, len(samples), list(result.fixed | result.floats)):
                self._malformed.setdefault(spec.name, reason)
            if spec.name not in self._malformed:
                self._count_nans(spec.name, np.asarray(values.stored), samples)
                self._outputs[spec.name].add(values)

    def _count_nans(self, name: str, stored: Array, samples: Sequence[int]) -> None:
        if stored.dtype.kind == "f" and (found := np.argwhere(np.isnan(stored))).size:
            count, first = self._nans.get(
                name, (0, f"sample {samples[found[0][0]]} at {found[0][1:].tolist()}")
            )
            self._nans[name] = count + len(found), first

    def finish(self) -> StageRun:
        unusable = dict(self._malformed)
        for name, (count, first) in self._nans.items():
            total = len(self.samples) * math.prod(self._outputs[name].shape)
            unusable.setdefault(name, f"{count} of {total} elements are NaN; the first is {first}.")
        return StageRun(self._stage, tuple(self.samples), self._outputs, unusable, self._summary)


def _why_malformed(values: Values, spec: TensorSpec, count: int, others: list[str]) -> str | None:
    stored = values.stored
    if stored is None:
        return f"it is missing from the result, which has {', '.join(map(repr, others[:8])) or 'nothing'}."
    if stored.shape != (count, *spec.shape):
        reordered = sorted(stored.shape) == sorted((count, *spec.shape))
        hint = " It looks transposed: give it in the model file's axis order." if reordered else ""
        return f"its shape is {list(stored.shape)}, expected {[count, *spec.shape]} (samples first).{hint}"
    if stored.dtype.kind not in "biuf":
        return f"its dtype is {stored.dtype}, expected numbers."
    are_bare_codes = values.codes is not None and not values.is_quantized and stored.dtype.kind != "f"
    if are_bare_codes and spec.dtype.kind == "f":
        return "it has integer codes and no scale. Give `quantization` in the Result or the Build."
    return None
