"""The `export` verb."""

import importlib.util
import os
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tfrecords_tools.common import storage
from tfrecords_tools.common.arguments import check_argument_types
from tfrecords_tools.common.errors import InputError, make_unknown_name_error
from tpu_training.inference.embedder import Embedder, Scale
from tpu_training.inference.export_directory import EXPORT_FORMATS, write_exports
from tpu_training.models.preprocessing import ImageSize
from tpu_training.verbs.importing import registered_references

DEFAULT_FORMATS = ("saved-model", "keras")


@dataclass(repr=False)
class ExportResult:
    paths: dict[str, str]
    """By format."""

    @property
    def saved_model(self) -> str:
        return self.paths["saved-model"]

    @property
    def keras_file(self) -> str:
        return self.paths["keras"]

    def __repr__(self) -> str:
        return "\n".join(f"{path}: {EXPORT_FORMATS[kind][1]}" for kind, path in self.paths.items())


@check_argument_types
def export(
    run: storage.PathLike,
    out: storage.PathLike,
    scale: Scale = 1.0,
    flip: bool = False,
    size: ImageSize | None = None,
    format: str | Sequence[str] = (),
) -> ExportResult:
    """Writes a SavedModel and a .keras file, and each further `format`. The rest is as in `embed`."""
    kinds = list(dict.fromkeys([*DEFAULT_FORMATS, *([format] if isinstance(format, str) else format)]))
    for kind in set(kinds) - EXPORT_FORMATS.keys():
        raise make_unknown_name_error("format", kind, EXPORT_FORMATS)
    if os.environ.get("KERAS_BACKEND") == "tensorflow":
        write_exports(Embedder.open(run, size, scale, flip), out, kinds)
    elif not importlib.util.find_spec("tensorflow"):
        raise InputError("`export` needs TensorFlow. Install tensorflow-cpu; it leaves JAX and the TPU as they are.")
    else:
        options = {
            "out": os.fspath(out),
            "scale": _format_number_list(scale),
            **({"size": _format_number_list(size)} if size else {}),
        }
        words = [f"--{name}={value}" for name, value in options.items()] + [f"--format={kind}" for kind in kinds]
        words += [f"--register={reference}" for reference in registered_references]
        _export_in_tensorflow_subprocess([os.fspath(run), *words, *["--flip"] * flip])
    return ExportResult({kind: storage.join_path(out, EXPORT_FORMATS[kind][0]) for kind in kinds})


def _export_in_tensorflow_subprocess(words: list[str]) -> None:
    """A process has one Keras backend, so this takes another process."""
    environment = {**os.environ, "KERAS_BACKEND": "tensorflow", "TPU_TRAINING_DEVICE": "cpu"}
    command = [sys.executable, "-m", "tpu_training.run", "export", *words]
    child = subprocess.run(command, env=environment, capture_output=True, text=True)
    if child.returncode:
        raise InputError(child.stderr.strip().removeprefix("Error: "))


def _format_number_list(numbers: Any) -> str:
    return ",".join(map(str, numbers)) if isinstance(numbers, Sequence) else str(numbers)
