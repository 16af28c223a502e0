"""The golden file: a zip of `golden.json` and `.npy` members, the same bytes for the same content."""

from __future__ import annotations

import io
import json
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from regression.core import files
from regression.core.errors import DataError
from regression.core.result import STAGES, Array, Quantization, Result
from regression.verdict.goldens.output import ARRAYS, Output

FORMAT = 1
FOLDER = "golden"
MANIFEST = "golden.json"


class NewerFormatError(DataError):
    """Written by a later release. It is neither read nor replaced."""


@dataclass(frozen=True)
class StageRecord:
    outputs: Mapping[str, Output]
    snr_db: float | None = None  # against float, of the worst output
    metrics: Mapping[str, float] = field(default_factory=dict)
    task: str | None = None
    answers: Sequence[Array] = ()
    """The task's, for each sample and in a small form."""
    spread: Sequence[int] = ()
    """The samples' numbers, if they are not the first."""

    @property
    def accuracy(self) -> float | None:
        return self.metrics.get("accuracy")

    @property
    def samples(self) -> int:
        return min((len(output.values) for output in self.outputs.values()), default=0)

    @property
    def sample_numbers(self) -> tuple[int, ...]:
        return tuple(self.spread or range(self.samples))


@dataclass(frozen=True)
class Golden:
    """`parameters` are the frozen result of calibration, or None where the build was foreign."""

    hashes: Mapping[str, str]
    versions: Mapping[str, str]
    parameters: Mapping[str, Quantization] | None
    stages: Mapping[str, StageRecord]
    figures: Mapping[str, float] = field(default_factory=dict)
    """Those that tests recorded and the case holds to its golden, by "STAGE NAME"."""

    @property
    def last_stage(self) -> str:
        """The integer stage, where one was recorded."""
        return max(self.stages, key=STAGES.index)

    def result(self, stage: str | None = None) -> Result:
        """The outputs of a stage (default: the last) that are kept whole, up to a gap in the samples."""
        record = self.stages[stage or self.last_stage]
        leading = [row for row, sample in enumerate(record.sample_numbers) if row == sample]
        whole = {name: each.take(leading) for name, each in record.outputs.items() if each.is_whole}
        return Result(
            fixed={name: each.values for name, each in whole.items() if each.quantization},
            floats={name: each.values for name, each in whole.items() if not each.quantization},
            quantization={name: each.quantization for name, each in whole.items() if each.quantization},
            backend="golden",
        )


def path_for(case_folder: Path, name: str) -> Path:
    safe = "".join(each if each.isalnum() or each in "-_." else f"%{ord(each):02X}" for each in name)
    return case_folder / FOLDER / f"{safe}.npz"


def write(golden: Golden, path: Path) -> None:
    store(encode(golden), path)


def encode(golden: Golden) -> bytes:
    members: dict[str, bytes] = {}

    def member(name: str, array: Array) -> str:
        with io.BytesIO() as buffer:
            np.save(buffer, np.ascontiguousarray(array), allow_pickle=False)
            members[f"{name}.npy"] = buffer.getvalue()
        return f"{name}.npy"

    def describe(stage: str, record: StageRecord) -> dict[str, Any]:
        entry: dict[str, Any] = {"accuracy": record.accuracy, "snr_db": record.snr_db, "outputs": []}
        # Members are numbered, since a tensor's name may be anything.
        for position, (name, output) in enumerate(record.outputs.items()):
            arrays = {
                kind: member(f"{stage}/{position}.{kind}", each) for kind, each in output.arrays.items()
            }
            quantization = output.quantization.to_json() if output.quantization else None
            entry["outputs"].append(
                {"name": name, "shape": output.shape, "quantization": quantization, **arrays}
            )
        if record.spread:
            entry["sample_numbers"] = list(record.spread)
        if record.metrics.keys() - {"accuracy"}:
            entry["metrics"] = dict(record.metrics)
        if answers := record.answers:
            entry["task"] = record.task
            entry["answers"] = member(f"{stage}/answers", np.concatenate([one.ravel() for one in answers]))
            shapes = np.array([one.shape for one in answers], "<i8")
            entry["answer_shapes"] = member(f"{stage}/answer_shapes", shapes)
        return entry

    scales = golden.parameters
    manifest = {
        "format": FORMAT,
        "hashes": dict(golden.hashes),
        "versions": dict(golden.versions),
        "parameters": None if scales is None else {name: each.to_json() for name, each in scales.items()},
        "stages": {stage: describe(stage, record) for stage, record in golden.stages.items()},
    }
    if golden.figures:
        manifest["figures"] = dict(golden.figures)
    text = json.dumps(manifest, indent=1, sort_keys=True, allow_nan=False)
    with io.BytesIO() as buffer:
        with zipfile.ZipFile(buffer, "w") as archive:
            for name, content in [(MANIFEST, text.encode()), *sorted(members.items())]:
                info = zipfile.ZipInfo(name)
                info.create_system = 3
                archive.writestr(info, content, zipfile.ZIP_DEFLATED)
        return buffer.getvalue()


def store(content: bytes, path: Path) -> None:
    try:
        files.write_atomically(path, content)
    except OSError as error:
        raise DataError(
            f"The golden {path} cannot be written ({error.strerror}) and was left as it was. "
            "Free the disk or allow writing there, then record again."
        ) from None


def _goldens_in(folder: Path) -> list[Path]:
    return sorted(filter(is_golden, (*folder.glob("*.npz"), *(folder / FOLDER).glob("*.npz"))))


def is_golden(path: Path) -> bool:
    """True for a golden file, and for a folder that has one in it or in its `golden` folder."""
    if path.is_dir():
        return bool(_goldens_in(path))
    try:
        with zipfile.ZipFile(path) as archive:
            return MANIFEST in archive.namelist()
    except (OSError, zipfile.BadZipFile):
        return False


def read(path: Path) -> Golden:
    """A golden file, or the only one in a case's folder."""
    if path.is_dir():
        if len(found := _goldens_in(path)) != 1:
            raise DataError(f"{path} holds {len(found)} goldens. Name one file: {', '.join(map(str, found))}")
        (path,) = found
    try:
        with zipfile.ZipFile(path) as archive:
            manifest = json.loads(archive.read(MANIFEST))
            if manifest["format"] > FORMAT:
                raise NewerFormatError(
                    f"The golden {path} has format {manifest['format']}, "
                    f"and this release reads up to {FORMAT}. Upgrade pytest-npu-regression."
                )
            return _parsed(manifest, archive)
    except (NewerFormatError, MemoryError):
        raise
    except Exception as error:  # The readers of zip, JSON and NumPy raise all kinds on a damaged file.
        raise DataError(
            f"The golden {path} cannot be read ({error}). "
            "Restore it from version control (with `git lfs pull` "
            "if it is kept there), or record it again with --regression-update."
        ) from None


def _parsed(manifest: Mapping[str, Any], archive: zipfile.ZipFile) -> Golden:
    def array(member: str) -> Array:
        return np.asarray(np.load(io.BytesIO(archive.read(member)), allow_pickle=False))

    def answers(record: Mapping[str, Any]) -> list[Array]:
        if "answers" not in record:
            return []
        shapes = array(record["answer_shapes"])
        parts = np.split(array(record["answers"]), np.cumsum(shapes.prod(axis=1))[:-1])
        return [part.reshape(shape) for part, shape in zip(parts, shapes, strict=True)]

    def output(entry: Mapping[str, Any]) -> Output:
        arrays = {kind: array(entry[kind]) for kind in ARRAYS if kind in entry}
        quantization = entry["quantization"] and Quantization.of(entry["quantization"])
        return Output(shape=tuple(entry["shape"]), quantization=quantization, **arrays)

    def stage(record: Mapping[str, Any]) -> StageRecord:
        accuracy = {} if record["accuracy"] is None else {"accuracy": record["accuracy"]}
        return StageRecord(
            {each["name"]: output(each) for each in record["outputs"]},
            record["snr_db"],
            dict(record.get("metrics", accuracy)),
            record.get("task"),
            answers(record),
            tuple(record.get("sample_numbers", ())),
        )

    parameters = manifest["parameters"]
    return Golden(
        dict(manifest["hashes"]),
        dict(manifest["versions"]),
        None if parameters is None else {name: Quantization.of(each) for name, each in parameters.items()},
        {name: stage(record) for name, record in manifest["stages"].items()},
        dict(manifest.get("figures", {})),
    )
