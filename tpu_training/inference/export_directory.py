"""The directory that `export` writes: its files, and the order in which they appear."""

import os
import tempfile
from pathlib import Path

from tfrecords_tools.common import storage
from tfrecords_tools.common.errors import InputError
from tfrecords_tools.common.outputs import lock_output_directory
from tpu_training.inference.embedder import Embedder

EXPORT_MANIFEST_FILE = "export.json"
EXPORT_FORMATS = {
    "saved-model": ("saved_model", "image bytes → unit vectors"),
    "keras": ("model.keras", "pixels in 0–255 → vectors"),
    "onnx": ("model.onnx", "pixels in 0–255, at any size → unit vectors"),
    "litert": ("model.tflite", "one image's pixels in 0–255, at any size → a unit vector"),
}
"""Each one's file, and what it does."""


def write_exports(embedder: Embedder, out: storage.PathLike, kinds: list[str]) -> None:
    """Adds to `out` each format in `kinds` that it lacks. It refuses a directory that holds another model."""
    metadata = {"model": embedder.model_fingerprint, **embedder.image_preprocessing.to_manifest()}
    manifest = storage.join_path(out, EXPORT_MANIFEST_FILE)
    with lock_output_directory(out, "export"), tempfile.TemporaryDirectory() as scratch:
        if storage.exists(manifest):
            if any(metadata[key] != value for key, value in storage.read_json(manifest).items()):
                raise InputError(f"{out} holds another export, which may be in service. Choose another --out.")
            kinds = [kind for kind in kinds if not storage.exists(storage.join_path(out, EXPORT_FORMATS[kind][0]))]
        from tpu_training.inference.export import write_model
        from tpu_training.inference.export_check import ExportChecker

        network = embedder.load_network()
        checker = ExportChecker(network, embedder.image_preprocessing)
        for kind in kinds:
            path = os.path.join(scratch, EXPORT_FORMATS[kind][0])
            write_model(kind, network, embedder.image_preprocessing, path)
            checker.check_export(kind, path)
        # A server takes saved_model.pb as the sign that the model is complete.
        files = sorted(filter(Path.is_file, Path(scratch).rglob("*")), key=lambda file: file.name == "saved_model.pb")
        for file in files:
            storage.copy_file(file, storage.join_path(out, file.relative_to(scratch).as_posix()))
        storage.write_json(manifest, metadata)
