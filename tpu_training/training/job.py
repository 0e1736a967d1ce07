"""What a training run is made of, worked out before any device is used."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol

import numpy as np
import pandas as pd

from tfrecords_tools.common.errors import InputError
from tfrecords_tools.common.labels import normalize_label_spellings
from tfrecords_tools.common.messages import logger
from tpu_training.config import Optimisation, SecondHead
from tpu_training.data.loader import BatchLoader, TrainingLoader, VectorLoader
from tpu_training.data.samplers import sample_class_balanced_epoch, sample_shuffled_epoch
from tpu_training.evaluation.encounters import Encounters
from tpu_training.evaluation.validation import ValidationSet
from tpu_training.formats.items import Items
from tpu_training.formats.manifests import RUN_FORMAT_VERSION
from tpu_training.formats.migrations import has_normalized_labels, is_training_class
from tpu_training.formats.run import StoredRun
from tpu_training.training.teacher import TeacherTargets

if TYPE_CHECKING:
    from tpu_training.models.objectives import Objective

CONTRASTIVE_IMAGES_PER_CLASS, MIN_IMAGES_PER_CLASS = 2, 4


class TrainingInputs(Protocol):
    """Images may grow from one epoch to the next."""

    def make_training_loader(self, epoch: int) -> TrainingLoader: ...

    def make_loader(self, epoch: int) -> BatchLoader:
        """Without augmentation."""

    def close(self) -> None:
        """Frees the disk space of any cached inputs."""


@dataclass
class FixedInputs:
    """`TrainingInputs` that are the same in every epoch, and are not augmented."""

    loader: VectorLoader

    def make_training_loader(self, epoch: int) -> VectorLoader:
        return self.loader

    def make_loader(self, epoch: int) -> VectorLoader:
        return self.loader

    def close(self) -> None:
        pass


@dataclass
class TrainingJob:
    config: Optimisation
    items: Items
    """Those that are `held_out` are kept for validation."""
    encounters: Encounters
    training_digests: np.ndarray
    """What the run will know its images by."""
    inputs: TrainingInputs
    second_head: SecondHead = field(default_factory=SecondHead)
    teacher: TeacherTargets | None = None
    has_mirrored_identities: bool = False
    """The mirror images of class c then form class c + len(class_sizes)."""

    def __post_init__(self) -> None:
        self.training_rows = np.flatnonzero(~self.items.held_out & self.items.get_nonempty_label_mask())
        codes, _ = pd.factorize(np.array(self.items.labels, object)[self.training_rows], sort=True)
        self.labels = np.full(len(self.items), -1, np.int32)
        self.labels[self.training_rows] = codes
        self.class_sizes = np.bincount(codes)
        if len(self.class_sizes) < 2:
            raise InputError("Training needs at least two classes.")
        self.objective_class_sizes = np.tile(self.class_sizes, 2 if self.has_mirrored_identities else 1)
        self.sampled_rows = np.flatnonzero(~self.items.held_out & compute_supervised_mask(self.items, self.teacher))
        self.unlabelled_rows = self.sampled_rows[self.labels[self.sampled_rows] < 0]
        self.second_labels, self.second_class_count = None, 0
        if self.second_head.column:
            cells = pd.Series(self.items.get_column(self.second_head.column, "second_head.column"))
            codes, names = pd.factorize(cells.where(cells != ""), sort=True)
            self.second_labels, self.second_class_count = codes.astype(np.int32), len(names)
        self.validation = ValidationSet(self.items, self.encounters)

    @property
    def effective_batch_size(self) -> int:
        return self.config.batch_size * self.config.accum_steps

    @property
    def steps_per_epoch(self) -> int:
        return -(-len(self.sampled_rows) // self.effective_batch_size)

    @property
    def total_steps(self) -> int:
        return self.steps_per_epoch * self.config.epochs

    @property
    def held_out_ids(self) -> list[str]:
        return [self.items.ids[row] for row in np.flatnonzero(self.items.held_out)]

    def build_objectives(self) -> list["Objective"]:
        from tpu_training.models.objectives import TrainingTask, make_objective
        from tpu_training.models.objectives.distillation import DistillationObjective
        from tpu_training.models.objectives.margin import SecondHeadObjective

        task = TrainingTask(self.config, self.objective_class_sizes, self.total_steps)
        objectives = [make_objective(task)]
        if self.second_labels is not None:
            objectives.append(
                SecondHeadObjective(task, self.second_labels, self.second_class_count, self.second_head.weight)
            )
        if self.teacher:
            objectives.append(DistillationObjective(task, self.teacher.compute_targets, self.teacher.loss_weight))
        return objectives

    def sample_epoch(self, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        """The rows of each update, and which of them are not padding."""
        config = self.config
        per_class = config.images_per_class or (
            CONTRASTIVE_IMAGES_PER_CLASS if config.head.kind == "contrastive" else None
        )
        if per_class:
            # Unlabelled images take their turns in groups of `per_class`.
            groups = self.labels.copy()
            groups[self.unlabelled_rows] = len(self.class_sizes) + np.arange(len(self.unlabelled_rows)) // per_class
            return sample_class_balanced_epoch(
                self.sampled_rows, groups, per_class, self.effective_batch_size, config.seed, epoch
            )
        return sample_shuffled_epoch(self.sampled_rows, self.effective_batch_size, config.seed, epoch)

    def assign_labels(self, order: np.ndarray, epoch: int) -> tuple[np.ndarray, np.ndarray | None]:
        """The labels of `sample_epoch`'s rows and, with mirrored identities, which rows to mirror."""
        labels = self.labels[order]
        if not self.has_mirrored_identities:
            return labels, None
        # An update mirrors all of a class's images or none, so that a contrastive loss keeps its pairs.
        is_mirrored = (labels + np.arange(len(order))[:, None] + epoch) % 2 == 1
        return np.where(is_mirrored, self.get_mirrored_labels(labels), labels), is_mirrored

    def get_mirrored_labels(self, labels: np.ndarray) -> np.ndarray:
        return labels + len(self.class_sizes)

    def sample_rows_per_class(self, sample_size: int) -> np.ndarray:
        """About `sample_size` training rows, or more to cover every class. The classes come in random order."""
        random, class_count = np.random.default_rng(0), len(self.class_sizes)
        rows = random.permutation(self.training_rows)
        rows = rows[self.rank_within_class(rows) < max(MIN_IMAGES_PER_CLASS, -(-sample_size // class_count))]
        return rows[np.argsort(random.permutation(class_count)[self.labels[rows]], kind="stable")]

    def rank_within_class(self, rows: np.ndarray) -> np.ndarray:
        return pd.Series(rows).groupby(self.labels[rows]).cumcount().to_numpy()

    def compute_rows_per_replica(self, replica_count: int) -> int:
        size = self.config.batch_size
        if size % replica_count or size < 2 * replica_count:
            fitting = max(2, round(size / replica_count)) * replica_count
            raise InputError(
                f"batch_size={size} must give each of {replica_count} replicas the same two or more images. Try "
                f"{fitting}."
            )
        return size // replica_count


def compute_supervised_mask(items: Items, teacher: TeacherTargets | None = None) -> np.ndarray:
    """True for the images that have a label, or a vector of the teacher's."""
    return items.get_nonempty_label_mask() | (teacher.has_target if teacher else False)


def clear_placeholder_labels(
    items: Items, where: str, resumed: StoredRun | None = None, has_teacher: bool = False
) -> None:
    """Empties the labels that name no individual, so that those images are neither trained nor validated on."""
    version = resumed.format_version if resumed else RUN_FORMAT_VERSION
    spellings = normalize_label_spellings(items.labels) if has_normalized_labels(version) else items.labels
    class_labels = {label for label in set(items.labels) if is_training_class(label, version)}
    items.labels = [
        spelling or label if label in class_labels else ""
        for label, spelling in zip(items.labels, spellings, strict=True)
    ]
    unlabelled = items.labels.count("")
    if unlabelled == len(items):
        raise InputError(
            f"{where} has no labels. Use class directories, or a table with a label column (see --label-column)."
        )
    if unlabelled:
        usage = "are trained on only where the teacher has their vectors" if has_teacher else "are left out of training"
        logger.warning(f"{unlabelled:,} images have no label, or one such as 'unknown', and {usage}.")
