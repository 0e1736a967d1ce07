"""The vectors that a distilled model imitates: a teacher's, joined by id and reduced to the student's width."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from tfrecords_tools.common.errors import InputError, format_list
from tpu_training.config import TrainConfig
from tpu_training.data.vectors import fit_principal_basis, l2_normalize
from tpu_training.formats.embeddings import Embeddings
from tpu_training.formats.items import Items

MAX_BASIS_SAMPLE_SIZE = 20_000


@dataclass
class TeacherTargets:
    vectors: np.ndarray
    teacher_rows: np.ndarray
    """The row of `vectors` for each row of the training set, or −1."""
    basis: np.ndarray
    """(teacher's width, embedding_size). Its columns are orthonormal or zero, so it preserves cosines best."""
    loss_weight: float

    @classmethod
    def load(cls, config: TrainConfig, items: Items) -> "TeacherTargets | None":
        if not config.teacher.embeddings:
            return None
        if config.augment.mirrored_identities:
            raise InputError("teacher.embeddings has no vectors of the mirror images of augment.mirrored_identities.")
        teacher = Embeddings.open(config.teacher.embeddings)
        if teacher.manifest.is_out_of_fold:
            raise InputError(f"teacher.embeddings: each fold of {teacher.path} is from another model.")
        teacher_rows = pd.Index(teacher.ids).get_indexer(items.ids)
        is_trained = ~items.held_out & items.get_nonempty_label_mask()
        if missing_ids := [items.ids[row] for row in np.flatnonzero(is_trained & (teacher_rows < 0))]:
            raise InputError(f"teacher.embeddings: {teacher.path} lacks these training ids:{format_list(missing_ids)}")
        used_rows = teacher_rows[~items.held_out & (teacher_rows >= 0)]
        sample = l2_normalize(teacher.vectors[np.sort(used_rows[:: len(used_rows) // MAX_BASIS_SAMPLE_SIZE + 1])])
        return cls(
            teacher.vectors, teacher_rows, fit_principal_basis(sample, config.embedding_size), config.teacher.weight
        )

    @property
    def has_target(self) -> np.ndarray:
        return self.teacher_rows >= 0

    def compute_targets(self, rows: np.ndarray) -> np.ndarray:
        """Unit vectors for rows of the training set, shaped (*rows.shape, embedding_size)."""
        targets = l2_normalize(l2_normalize(self.vectors[self.teacher_rows[rows.ravel()]]) @ self.basis)
        return targets.reshape(*rows.shape, -1)
