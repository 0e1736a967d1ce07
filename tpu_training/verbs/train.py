"""The `train` verb."""

import os
import time
from collections.abc import Sequence
from typing import Any

from tfrecords_tools.common import storage
from tfrecords_tools.common.arguments import check_argument_types
from tfrecords_tools.common.errors import InputError
from tfrecords_tools.common.outputs import lock_output_directory
from tfrecords_tools.records.reader import Records
from tfrecords_tools.sources.external_tfrecords import index_tfrecords, is_tfrecords
from tpu_training import config as configuration
from tpu_training import engines
from tpu_training.config import TrainConfig
from tpu_training.data.augment import Augmentation
from tpu_training.data.pseudo import add_pseudo_labelled_images
from tpu_training.formats import run as run_folder
from tpu_training.formats.manifests import TrainingData
from tpu_training.formats.run import StoredRun, find_started_run, resolve_format_version
from tpu_training.models.behaviour import require_unchanged_parts
from tpu_training.training.custom_parts import measure_custom_parts
from tpu_training.training.data_defaults import derive_data_defaults
from tpu_training.training.estimate import TrainingEstimate, estimate_training
from tpu_training.training.initialization import load_initial_weights
from tpu_training.training.planning import compute_training_fingerprint, plan_training_job
from tpu_training.training.settings import resolve_train_config
from tpu_training.verbs.trained_run import Run

MIN_ROWS_PER_REPLICA = 16
"""Fewer make batch norm noisy, and leave a TPU core idle."""


@check_argument_types
def train(
    records: storage.PathLike,
    out: storage.PathLike,
    config: storage.PathLike | None = None,
    dry_run: bool = False,
    continue_from: storage.PathLike | None = None,
    *,
    crop: str | None = None,
    objective: Any = None,
    augmentation: Augmentation | None = None,
    callbacks: Sequence[Any] = (),
    **settings: Any,
) -> Run | TrainingEstimate:
    """Trains an embedding model into the run directory `out`, or resumes it.

    Args:
        records: Records, or a pattern of another tool's TFRecords.
        config: A YAML file of settings.
        dry_run: Whether to return the plan and its memory estimate, without training.
        continue_from: An earlier, read-only directory of this run.
        crop: The one crop source to train on, such as "subject". The setting `crops` mixes several.
        objective: A subclass of `Objective`.
        augmentation: Maps uint8 (height, width, 3) pixels and a NumPy generator to pixels of that shape and dtype.
        callbacks: Each is called with every point of the training curves, and every validation score.
            If one returns True, the run finishes.
        settings: They override `config`; docs/configuration.md lists them. `backbone` may also be a `Backbone`.
    """
    started = time.monotonic()
    for callback in callbacks:
        if not callable(callback):
            raise InputError(
                f"A callback is a function of one dictionary, not a {type(callback).__name__}. "
                "For early stopping, set validation.early_stop_epochs, or return True from a function."
            )
    from_file = configuration.read_yaml(config) if config else {}
    given = configuration.merge_settings(
        from_file, settings, _register_custom_components(settings.get("backbone"), objective, augmentation)
    )
    if crop:
        if given.get("crops"):
            raise InputError("Pass --crop or the setting crops, not both.")
        given["crops"] = {crop: 1}
    labelled = _open_records(records, out, configuration.load_settings(TrainConfig, given), dry_run)
    if continue_from and not dry_run:
        engines.run_on_chief(lambda: run_folder.copy_run_for_resume(continue_from, out))
    chosen, resumed = resolve_train_config(given, resolve_format_version(out)), find_started_run(out)
    if chosen.augment.custom and not augmentation:
        raise InputError(
            f"augment.custom={chosen.augment.custom} names a function of your own. Pass it as augmentation=."
        )
    images = add_pseudo_labelled_images(labelled, chosen.pseudo_labels)
    data_defaults = resumed.manifest.data_defaults if resumed else derive_data_defaults(images, chosen, given)
    chosen = resolve_train_config(configuration.merge_settings(data_defaults, given), resolve_format_version(out))
    if "batch_size" not in given:
        chosen.batch_size = _get_default_batch_size(resumed, chosen.batch_size)
    job = plan_training_job(images, chosen, resumed, augmentation)
    data = TrainingData(
        fingerprint=compute_training_fingerprint(images, chosen),
        records=labelled.fingerprint,
        path=storage.to_absolute_path(labelled.path),
    )
    run = Run.open_or_create(out, chosen, data)
    run.manifest.data_defaults = data_defaults
    signatures = measure_custom_parts(chosen, job, augmentation)
    require_unchanged_parts(run.path, run.manifest.signatures, signatures)
    run.manifest.signatures = {key: signature for key, signature in signatures.items() if signature}
    if run.finished and not dry_run:
        return run
    engine = engines.get_engine()
    from tpu_training.inference.engine_runner import select_dtype_policy
    from tpu_training.models.networks import build_network
    from tpu_training.training.fitting import run_training

    dtype = select_dtype_policy(chosen, engine)
    if not dry_run:
        run_training(engine, run, job, dtype, started, callbacks)
        return run
    model = build_network(run.config, run.input_width, dtype)
    load_initial_weights(model, chosen)
    return estimate_training(engine, model, job, dtype)


def _register_custom_components(backbone: Any, objective: Any, augmentation: Augmentation | None) -> dict[str, str]:
    """A run stores only their names, so that opening it never runs any code."""
    names = {}
    if hasattr(backbone, "blocks"):
        from tpu_training.models.backbones import register_backbone

        names["backbone"] = register_backbone(backbone)
    if objective:
        from tpu_training.models.objectives import register_objective

        names["head.kind"] = register_objective(objective)
    if augmentation:
        names["augment.custom"] = getattr(augmentation, "__name__", type(augmentation).__name__)
    return names


def _get_default_batch_size(resumed: StoredRun | None, least: int) -> int:
    """A resumed run keeps its own, whatever devices it has now."""
    return (
        resumed.config.batch_size if resumed else max(least, MIN_ROWS_PER_REPLICA * engines.get_engine().replica_count)
    )


def _open_records(records: storage.PathLike, out: storage.PathLike, config: TrainConfig, dry_run: bool) -> Records:
    if isinstance(records, Records):
        return records
    if not is_tfrecords(records):
        return Records.open(records)
    index = storage.join_path(storage.get_temporary_directory() if dry_run else out, "records")
    if dry_run:
        return index_tfrecords(os.fspath(records), index, config.features)

    def index_into_run() -> None:
        with lock_output_directory(out, "run"):
            index_tfrecords(os.fspath(records), index, config.features)

    engines.run_on_chief(index_into_run)
    return Records.open(index)
