"""Checking every model, its weights and the disk, so that the last step's mistake does not wait for the first."""

import tempfile
from collections.abc import Mapping, Sequence

from tfrecords_tools.common import storage
from tfrecords_tools.common.errors import InputError
from tfrecords_tools.records.reader import Records
from tpu_training.formats.checkpoints import MAX_CHECKPOINT_COUNT
from tpu_training.formats.run import find_started_run
from tpu_training.pipelines.members import EnsembleMember
from tpu_training.pipelines.steps import Verbs
from tpu_training.training.estimate import FLOAT32_BYTES, PARAMETER_COPIES_PER_CHECKPOINT, TrainingEstimate
from tpu_training.training.settings import resolve_train_config


def check_members(
    verbs: Verbs, members: Sequence[EnsembleMember], sets: Mapping[str, Records], embedded: Sequence[str], out: str
) -> None:
    """Members that have begun to train were checked then, and already take their room."""
    checkpoints, widths = [], []
    for member in members:
        if member.run_directory and not find_started_run(member.run_directory):
            try:
                estimate = verbs.train(sets["train"], member.run_directory, dry_run=True, **member.explicit_settings)
            except InputError as error:
                raise InputError(f"Model {member.name}: {error}") from None
            assert isinstance(estimate, TrainingEstimate)
            checkpoints.append(estimate.checkpoint_bytes)
            widths.append(resolve_train_config(member.explicit_settings).embedding_size)
    if not checkpoints:
        return
    vectors = FLOAT32_BYTES * sum(widths) * sum(len(sets[name]) for name in embedded)
    if storage.is_remote(out):  # Only what is in use is copied here: a checkpoint, or the vectors being joined.
        directory, needed = tempfile.gettempdir(), max(*checkpoints, vectors)
    else:  # A finished run keeps a checkpoint and its weights. Vectors are there twice: in parts, and joined.
        kept = sum(checkpoints) * (1 + 1 / PARAMETER_COPIES_PER_CHECKPOINT)
        directory, needed = out, round(kept + max(MAX_CHECKPOINT_COUNT * max(checkpoints), 2 * vectors))
    if needed > (free := storage.get_free_bytes(directory)):
        raise InputError(
            f"The pipeline needs about {needed / 1e9:.1f} GB in {directory}, where {free / 1e9:.1f} GB are free."
        )
