"""Reading one file after another into runs of samples."""

from __future__ import annotations

import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path

import numpy as np

from regression.core import phrases
from regression.core.errors import DataError, SettingsError
from regression.core.result import Array
from regression.samples import files, labels, listing, recordings
from regression.samples.arrays import open_array, open_numpy, read_tensor_proto
from regression.samples.conform import Target, arranged, conform, typed
from regression.samples.flat import from_recording, read_raw
from regression.samples.images import open_image
from regression.samples.inputs import Inputs
from regression.samples.options import Options
from regression.samples.preprocessing import Preprocess
from regression.samples.sample_set import Piece, SampleSet
from regression.samples.spool import Spool, Stored

Pieces = dict[str, list[Piece]]


class Reader:
    """Gathers samples file by file, with the class that each one's folder or row gives it."""

    def __init__(self, inputs: Inputs, options: Options, preprocess: Preprocess | None) -> None:
        self._inputs, self._options, self._preprocess = inputs, options, preprocess
        self.pieces: Pieces = defaultdict(list)
        self._files = 0
        # What the report says was read and left out. Each dict is a set that keeps its order.
        self._said: dict[str, dict[str, None]] = {"columns": {}, "arrays": {}, "sound at": {}, "left out": {}}
        self._folders: set[Path] = set()
        self._classes: dict[str, list[str]] = defaultdict(list)
        self._rates: dict[int, Path] = {}
        self._columns: dict[str, tuple[Path, Sequence[str]]] = {}
        self._arrays: dict[tuple[Path, str], str] = {}
        self._spool = Spool()

    def paths(
        self, source: str | Sequence[str], resolve: Callable[[str], Path], not_samples: Collection[Path]
    ) -> list[Path]:
        if not source:
            raise SettingsError("The list of sample files is empty. Name a file, a folder or a glob.")
        stated = {labels.folded(name) for name in self._options.classes or ()}
        paths = []
        for text in [source] if isinstance(source, str) else source:
            found = listing.find(resolve(text), text, not_samples)
            paths += found.files
            self._folders |= {
                folder
                for folder in found.folders
                if found.are_classes or labels.folded(folder.name) in stated
            }
            suffixes = Counter(path.suffix for path in found.left_out)
            for path in found.left_out:
                count = suffixes[path.suffix]
                self._say(
                    "left out", path.name if count <= 2 else f"{count:,} {path.suffix or 'other'} files"
                )
        self._files += len(paths)
        return paths

    def _say(self, what: str, *names: str) -> None:
        self._said[what] |= dict.fromkeys(names)

    def summary(self, count: int) -> str:
        parts = [f"{what} {phrases.first(list(names), 8)}" for what, names in self._said.items() if names]
        return "; ".join(
            [f"{phrases.plural(count, 'sample')} from {phrases.plural(self._files, 'file')}", *parts]
        )

    def read(self, path: Path, target: Target | None) -> None:
        suffix, recording = path.suffix.lower(), None
        if self._preprocess:
            recording = self._recording(path, target) if suffix in files.RECORDINGS else None
            found = self._preprocessed(self._preprocess, path, recording, target)
        elif not target and suffix == ".npz" and isinstance(content := open_numpy(path, self._spool), dict):
            found = self._named(content, path)
        else:
            target = target or self._target_of(path)
            recording = self._recording(path, target) if suffix in files.RECORDINGS else None
            found = {target.name: self._read_for(target, path, recording)}
        for name, piece in found.items():
            files.require_fits(str(path), 0, piece.count)
            if recording and recording.rate and piece.count > 1:
                self._require_stated_rate(path, recording.rate, piece.count)
            self.pieces[name].append(piece)
            if folder := next((each for each in path.parents if each in self._folders), None):
                self._classes[name] += [folder.name] * piece.count
            elif recording and recording.labels:
                self._classes[name] += _window_labels(recording.labels, piece.count, bool(self._preprocess))

    def kept(self, values: Array, path: Path) -> Piece:
        stored = self._spool.keep(values)
        return Piece(len(values), lambda part: np.array(stored()[part]), path)

    def _read_for(self, target: Target, path: Path, recording: recordings.Recording | None) -> Piece:
        suffix = path.suffix.lower()
        if recording:
            values = from_recording(path, recording, target, self._options.raw_dtype)
        elif suffix in files.RAW:
            values = read_raw(path, target, self._options.raw_dtype)
        elif suffix == ".pb":
            values = read_tensor_proto(path)[1]
        elif suffix in files.IMAGES:
            return open_image(path, target, self._options.images, self._spool)
        else:
            return _piece(open_array(path, self._spool, target.name), target, path, str(path))
        return self.kept(conform(values, target, str(path)), path)

    def labels(self, joined: SampleSet, scores: Collection[int], where: str) -> Array | None:
        """Only where every sample has one."""
        names = next((each for name, each in self._classes.items() if len(each) == joined.count), None)
        if names is None:
            if self._classes:
                self._say("left out", "the labels, since only some samples have one")
            return None
        known = {*(folder.name for folder in self._folders), *names}
        try:
            return labels.indices(names, known, self._options.classes, scores, where)
        except DataError as error:
            if not self._folders:
                raise
            raise DataError(
                f'{error} A glob can leave a folder out, as "{where}/[!_]*" does those that start with _.'
            ) from None

    def _recording(self, path: Path, target: Target | None) -> recordings.Recording:
        """The file, held to those that were read before it."""
        name = target.name if target else ""
        recording = recordings.read(path, self._options, None if self._preprocess else target)
        if recording.rate:
            self._rates.setdefault(recording.rate, path)
            self._say("sound at", f"{recording.rate} Hz")
        if len(self._rates) > 1 and not (self._preprocess and self._preprocess.takes_rate):
            listed = " and ".join(f"{file} at {rate} Hz" for rate, file in self._rates.items())
            raise DataError(f"The sounds have different rates: {listed}. Resample them to one.")
        for array in recording.arrays:
            if (other := self._arrays.setdefault((path, array), name)) != name:
                raise DataError(
                    f"{path}: {array} would feed both {other!r} and {name!r}. Name each array after its "
                    "input, or keep each input in a file of its own."
                )
        self._say("columns", *recording.columns)
        self._say("arrays", *recording.arrays)
        self._say("left out", *recording.left_out)
        return recording if self._options.columns else self._in_one_order(path, name, recording)

    def _in_one_order(self, path: Path, name: str, recording: recordings.Recording) -> recordings.Recording:
        """Tables with headings are all read in the order of the first."""
        if len(recording.columns) < 2:
            return recording
        first_path, headings = self._columns.setdefault(name, (path, recording.columns))
        first, names = ([each.casefold() for each in given] for given in (headings, recording.columns))
        if names == first:
            return recording
        if sorted(set(names)) != sorted(first) or len(names) != len(first):
            raise DataError(
                f"{path} has the columns {', '.join(recording.columns)}, and {first_path} has "
                f"{', '.join(headings)}. Give them the same headings, or choose by number in `columns`."
            )
        order = [names.index(each) for each in first]
        return recording._replace(values=recording.values[:, order], columns=headings)

    def _require_stated_rate(self, path: Path, rate: int, count: int) -> None:
        """A clip at three times the model's rate is as long as three samples."""
        # A function does its own cutting.
        if self._options.sample_rate is None and (self._preprocess is None or self._preprocess.is_model):
            raise DataError(
                f"{path}, at {rate} Hz, would be cut into {count} samples. If the model takes that rate, "
                f"state sample_rate = {rate}. Otherwise resample the sound."
            )

    def _preprocessed(
        self,
        preprocess: Preprocess,
        path: Path,
        recording: recordings.Recording | None,
        target: Target | None,
    ) -> dict[str, Piece]:
        wanted = [target.name] if target else self._inputs.required
        where = f"What `preprocess` made of {path}"
        made = preprocess.apply(
            path, recording, self._options, {name: self._inputs.targets[name] for name in wanted}
        )
        if not isinstance(made, Mapping):
            if len(wanted) != 1:
                raise DataError(f"{where} is one array, and the model takes {wanted}. Return a dict by name.")
            made = {wanted[0]: made}
        arrays = self._inputs.conformed(made, where, complete=False)
        return {name: self.kept(values, path) for name, values in arrays.items()}

    def _named(self, content: dict[str, Stored], path: Path) -> dict[str, Piece]:
        inputs = self._inputs
        if inputs.find("labels") is None:
            content.pop("labels", None)
        if list(content) == ["arr_0"] and len(inputs.required) == 1:  # numpy.savez was given no name
            content = {inputs.required[0]: content["arr_0"]}
        return {
            target.name: _piece(content[key], target, path, f"{path}[{key!r}]")
            for key, target in inputs.pair(content, str(path)).items()
        }

    def _target_of(self, path: Path) -> Target:
        """For a file that the case does not tie to one input."""
        inputs = self._inputs
        only = inputs.targets[inputs.required[0]] if len(inputs.required) == 1 else None
        if not (target := inputs.find(path.stem) or only):
            table = ", ".join(f'"{name}" = "..."' for name in inputs.required)
            raise DataError(
                f"{path} holds one array, and the model has the inputs {inputs.required}. Name each file "
                f"after its input, use an .npz with one key each, or give a table: inputs = {{ {table} }}."
            )
        return target


def _window_labels(by_row: Sequence[str], samples: int, is_preprocessed: bool) -> list[str]:
    """A sample of several rows has the label of most of them."""
    if is_preprocessed and samples != len(by_row):
        # Nothing says which rows went into which sample.
        return [by_row[0]] * samples if len(set(by_row)) == 1 else []
    rows = len(by_row) // samples
    return [statistics.mode(by_row[start : start + rows]) for start in range(0, len(by_row), rows)]


def _piece(stored: Stored, target: Target, path: Path, where: str) -> Piece:
    def read(part: slice) -> Array:
        values = np.array(arranged(stored(), target, where)[part], order="C")
        return typed(values, target, where, part.start)

    return Piece(len(arranged(stored(), target, where)), read, path)
