"""A run directory: its settings, its history and its trained weights."""

import io
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np

from tfrecords_tools.common import storage
from tfrecords_tools.common.errors import InputError, format_list
from tfrecords_tools.common.messages import logger
from tfrecords_tools.common.outputs import lock_output_directory, read_manifest
from tfrecords_tools.common.path_like import PathLikeResult
from tfrecords_tools.images.signatures import SIGNATURE_DTYPE
from tpu_training.config import FuseConfig, TrainConfig
from tpu_training.formats import checkpoints
from tpu_training.formats.arrays import save_array
from tpu_training.formats.manifests import RUN_FORMAT_VERSION, RunManifest, TrainingData
from tpu_training.formats.migrations import (
    drop_validation_scores,
    get_result_affecting_settings,
    load_versioned_settings,
)

if TYPE_CHECKING:
    from tfrecords_tools.records.reader import Records

RUN_MANIFEST_FILE, WEIGHTS_FILE, HELD_OUT_IDS_FILE = "run.json", "model.safetensors", "validation.json"
TRAINING_DIGESTS_FILE = "images.npy"
TRAINING_DIGESTS_DTYPE = np.dtype([("digest", SIGNATURE_DTYPE["digest"]), ("is_trained", bool)])
"""A row for each image that the run, or one that it started from, trained or validated on."""


def find_started_run(path: storage.PathLike) -> "StoredRun | None":
    """The run at `path`, if it has trained anything. One that has not binds nothing."""
    if not storage.exists(storage.join_path(path, RUN_MANIFEST_FILE)):
        return None
    stored_run = StoredRun.open(path)
    return stored_run if stored_run.finished or checkpoints.list_checkpoint_steps(stored_run.path) else None


def copy_run_for_resume(earlier: storage.PathLike, out: storage.PathLike) -> None:
    """Copies what `out` needs to carry on a run that cannot be written to, unless `out` has begun."""
    run = find_started_run(earlier)
    if run is None:
        raise InputError(f"{earlier} holds no run with a checkpoint to continue from.")
    if find_started_run(out):
        return
    newest = checkpoints.get_checkpoint_file_names([] if run.finished else checkpoints.list_checkpoint_steps(run.path))
    with lock_output_directory(out, "run"):
        for name in [HELD_OUT_IDS_FILE, TRAINING_DIGESTS_FILE, WEIGHTS_FILE, *newest, RUN_MANIFEST_FILE]:
            if storage.exists(storage.join_path(run.path, name)):
                storage.copy_file(storage.join_path(run.path, name), storage.join_path(out, name))


def resolve_format_version(path: storage.PathLike) -> int:
    """The format version whose defaults hold for training into `path`: a run keeps those that it began with."""
    earlier = find_started_run(path)
    return earlier.format_version if earlier else RUN_FORMAT_VERSION


@dataclass(repr=False)
class StoredRun(PathLikeResult):
    path: str
    manifest: RunManifest
    stop_requested: bool = False
    """Whether a SIGTERM came during this training, even at its last step."""

    @classmethod
    def open(cls, path: storage.PathLike) -> Self:
        return cls(
            storage.to_absolute_path(path),
            RunManifest.from_dict(read_manifest(path, RUN_MANIFEST_FILE, "run", RUN_FORMAT_VERSION)),
        )

    @classmethod
    def open_or_create(cls, path: storage.PathLike, config: TrainConfig | FuseConfig, data: TrainingData) -> Self:
        """The run at `path` if it is this same job, or a new one that is not yet saved."""
        kind: Literal["images", "fusion"] = "fusion" if isinstance(config, FuseConfig) else "images"
        manifest = RunManifest(kind=kind, config=config.model_dump(), data=data, weights=None)
        requested_run = cls(storage.to_absolute_path(path), manifest)
        if not storage.exists(storage.join_path(path, RUN_MANIFEST_FILE)):
            return requested_run
        stored_run = cls.open(path)
        if stored_run.manifest.weights and not storage.verify_checksum(
            storage.join_path(path, WEIGHTS_FILE), stored_run.manifest.weights
        ):
            logger.warning(f"{storage.join_path(path, WEIGHTS_FILE)} is missing or damaged, and will be made again.")
            stored_run.manifest.weights = None
        if not stored_run.finished and not checkpoints.list_checkpoint_steps(stored_run.path):
            return requested_run  # Nothing was trained, so nothing can be mixed or lost.
        before, now = stored_run._get_job_identity(), requested_run._get_job_identity()
        if stored_run.manifest.data.checksums is None:
            now.pop("training vectors", None)
        changes = [
            f"{key}: {before.get(key)!r} → {now.get(key)!r}" for key in before | now if before.get(key) != now.get(key)
        ]
        if changes:
            raise InputError(
                f"{path} was trained with other settings or data. Restore them, or choose another "
                f"--out:{format_list(changes)}"
            )
        return stored_run

    def _get_job_identity(self) -> dict[str, Any]:
        data = self.manifest.data
        vectors = {"training vectors": storage.compute_fingerprint(data.checksums)} if data.checksums else {}
        return {**get_result_affecting_settings(self.config), "training data": data.fingerprint, **vectors}

    @property
    def format_version(self) -> int:
        return self.manifest.format_version

    @property
    def config(self) -> TrainConfig | FuseConfig:
        if self.manifest.kind == "fusion":
            return load_versioned_settings(self.format_version, FuseConfig, self.manifest.config)
        return load_versioned_settings(self.format_version, TrainConfig, self.manifest.config)

    @property
    def image_config(self) -> TrainConfig:
        config = self.config
        if not isinstance(config, TrainConfig):
            raise InputError(f"{self.path} is a fusion run: it takes embeddings, not images.")
        return config

    @property
    def finished(self) -> bool:
        return self.manifest.weights is not None

    @property
    def history(self) -> list[dict[str, Any]]:
        """Loss, learning rate and t along the way, and `validation` (mAP@100) at each epoch's end."""
        return self.manifest.history

    @property
    def comparable_history(self) -> list[dict[str, Any]]:
        """The history, without any validation scores of version 1, which are far too high."""
        return self.history if self.validation else drop_validation_scores(self.history)

    @property
    def validation(self) -> dict[str, Any] | None:
        """How it is validated, and its latest scores. None if it was scored the way of version 1."""
        return self.manifest.validation

    def get_validation_score(self, epoch: int) -> float | None:
        """The score after `epoch`, or the final one if the run finished by then. None if there is none yet."""
        if self.finished and (not self.history or epoch >= self.history[-1]["epoch"]):
            return (self.validation or {}).get("value")
        return next((row["validation"] for row in self.history if row["epoch"] == epoch and "validation" in row), None)

    def held_out(self) -> list[str]:
        """The ids that were kept out of training."""
        return storage.read_json(storage.join_path(self.path, HELD_OUT_IDS_FILE))

    def save_split(self, held_out_ids: list[str], seen: np.ndarray) -> None:
        storage.write_json(storage.join_path(self.path, HELD_OUT_IDS_FILE), held_out_ids)
        save_array(storage.join_path(self.path, TRAINING_DIGESTS_FILE), seen)

    def load_training_digests(self) -> np.ndarray | None:
        """The images that it knows. A run of version 1 knows them only while its records are at hand."""
        if storage.exists(storage.join_path(self.path, TRAINING_DIGESTS_FILE)):
            return np.load(io.BytesIO(storage.read_bytes(storage.join_path(self.path, TRAINING_DIGESTS_FILE))))
        records = self.find_training_records()
        return (
            None
            if records is None
            else self.derive_training_digests(records.items["id"].tolist(), records.items["digest"].tolist())
        )

    def derive_training_digests(self, ids: list[str], digests: Any) -> np.ndarray:
        """`seen`, from the ids and digests of its own training set."""
        held_out = set(self.held_out())
        return make_training_digests(digests, [id_ not in held_out for id_ in ids])

    def find_training_records(self) -> "Records | None":
        """What it trained on, if that is still at hand."""
        from tfrecords_tools.records.reader import Records
        from tfrecords_tools.sources.file_dataset import find_moved_records

        data = self.manifest.data
        try:
            records = Records.open(find_moved_records(data.path, self.path)) if data.path else None
        except InputError:
            return None
        return records if records and records.fingerprint == data.records else None

    def update_manifest(self, **changes: Any) -> None:
        self.manifest = replace(self.manifest, **changes)
        storage.write_json(storage.join_path(self.path, RUN_MANIFEST_FILE), self.manifest.to_dict())

    def save_final_weights(self, values: dict[str, np.ndarray]) -> None:
        self.update_manifest(weights=checkpoints.write_tensors(storage.join_path(self.path, WEIGHTS_FILE), values))

    def load_weights(self) -> tuple[dict[str, np.ndarray], str]:
        """The network's weights, and a name that tells them from any others."""
        if checksum := self.manifest.weights:
            return checkpoints.read_tensors(storage.join_path(self.path, WEIGHTS_FILE), checksum), checksum[:16]
        checkpoint = checkpoints.load_latest_checkpoint(self.path)
        if checkpoint is None:
            raise InputError(f"{self.path} has no checkpoint yet. Run `train` again.")
        logger.warning(f"{self.path} is not finished; using its checkpoint at step {int(checkpoint.state['step']):,}.")
        values = checkpoints.get_inference_weights(checkpoint.state)
        return values, storage.compute_fingerprint(
            [storage.compute_digest(values[name].tobytes()) for name in sorted(values)]
        )

    @property
    def input_width(self) -> int:
        """Of a fusion run's concatenated input vectors, and 0 for a run that takes images."""
        return sum(self.manifest.data.widths or ())

    def __repr__(self) -> str:
        last = self.history[-1] if self.history else {"step": 0}
        parts = [f"{last['step']:,} updates" + ("" if self.finished else ", unfinished: the same command carries on")]
        parts += [f"loss {last['loss']:.3f}"] if "loss" in last else []
        parts += [f"kept update {self.manifest.kept_step:,}"] if self.manifest.kept_step else []
        lines = [f"{self.path}: {', '.join(parts)}"]
        if self.validation is None and "validation" in last:
            lines.append("  Its validation score came from too easy a test. `report` works out a fair one.")
        elif self.validation:
            lines[0] += f", {self.validation['summary']}" if "summary" in self.validation else ""
            lines.append(f"  Validation: {self.validation['description']}.")
        return "\n".join(lines)


def make_training_digests(digests: Any, is_trained: Any) -> np.ndarray:
    seen = np.zeros(len(digests), TRAINING_DIGESTS_DTYPE)
    seen["digest"], seen["is_trained"] = digests, is_trained
    return seen


def match_training_digests(seen: np.ndarray, digests: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Which of these images were held out, and which were trained on.

    `seen` has `TRAINING_DIGESTS_DTYPE`. Both results are boolean masks shaped like `digests`.
    """
    trained = np.isin(digests, seen["digest"][seen["is_trained"]])
    return np.isin(digests, seen["digest"][~seen["is_trained"]]) & ~trained, trained
