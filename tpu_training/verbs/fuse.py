"""The `fuse` verb."""

import time
from typing import Any

from tfrecords_tools.common import storage
from tfrecords_tools.common.arguments import check_argument_types
from tpu_training import engines
from tpu_training.config import FuseConfig
from tpu_training.data.joining import JoinedEmbeddings
from tpu_training.formats.manifests import TrainingData
from tpu_training.formats.migrations import load_versioned_settings
from tpu_training.formats.run import find_started_run, resolve_format_version
from tpu_training.training.planning import plan_fusion_job
from tpu_training.verbs.trained_run import Run


@check_argument_types
def fuse(*embeddings: storage.PathLike, out: storage.PathLike, **settings: Any) -> Run:
    """Trains an MLP on several models' labelled embeddings. `embed` applies it to others from those models."""
    started = time.monotonic()
    config, joined = (
        load_versioned_settings(resolve_format_version(out), FuseConfig, settings),
        JoinedEmbeddings(embeddings),
    )
    data = TrainingData(
        fingerprint=joined.fingerprint,
        checksums=joined.checksums,
        paths=[part.path for part in joined.parts],
        models=joined.models,
        widths=joined.widths,
    )
    run = Run.open_or_create(out, config, data)
    if run.finished:
        return run
    job, engine = plan_fusion_job(joined, config, find_started_run(out)), engines.get_engine()
    from tpu_training.training.fitting import run_training

    run_training(engine, run, job, "float32", started)
    return run
