"""Fitting the projection to the backbone's pooled features in closed form, before and after training.

Before, because a random head spends the first epochs sending noise into a pretrained backbone. After,
because the trained projection keeps only what tells the training classes apart.
"""

from dataclasses import dataclass, replace

import keras
import numpy as np
from keras import ops

from tfrecords_tools.common.errors import InputError
from tfrecords_tools.common.messages import logger
from tfrecords_tools.common.progress import track_progress
from tpu_training.config import TrainConfig
from tpu_training.data.vectors import compute_class_means, compute_own_class_means, l2_normalize
from tpu_training.engines.base import Arrays, Engine
from tpu_training.engines.replicas import Replicas, Tensor, Tensors
from tpu_training.evaluation.validation import ValidationScore
from tpu_training.formats.checkpoints import get_inference_weights
from tpu_training.inference.engine_runner import EngineRunner, put_weights_on_devices
from tpu_training.models.blocks import get_named_parameters
from tpu_training.models.networks import POOLING_LAYER_NAME, call_stateless, get_parameter_values
from tpu_training.models.projection import Projection
from tpu_training.training.job import MIN_IMAGES_PER_CLASS, TrainingJob

TARGET_SAMPLE_SIZE, MAX_SAMPLE_SIZE = 2048, 50_000
WARM_START_SAMPLE_SIZE = 1024
"""Training corrects the first fit, so that takes fewer."""
MAX_VALIDATION_SCORE_DROP = 0.03
"""Refitting gains up to this much more on unseen classes than on the seen ones that validation mostly holds."""


@dataclass
class ProjectionFitter:
    engine: Engine
    model: keras.Model
    job: TrainingJob
    config: TrainConfig
    rows_per_replica: int

    def __post_init__(self) -> None:
        config, job = self.config, self.job
        self._pooled_network = keras.Model(self.model.input, self.model.get_layer(POOLING_LAYER_NAME).output)
        self._sample_rows = job.sample_rows_per_class(TARGET_SAMPLE_SIZE if config.epochs else MAX_SAMPLE_SIZE)
        feature_count = self._pooled_network.output_shape[-1]
        self._min_image_count = config.projection_least_images or 2 * config.embedding_size
        has_enough = len(self._sample_rows) >= self._min_image_count
        self._can_fit = config.embedding_size <= feature_count and (has_enough or not config.epochs)
        self.should_refit = self._can_fit and (config.refit_projection or not config.epochs)
        if not config.epochs and not self._can_fit:
            raise InputError(f"With epochs=0, embedding_size can be at most {feature_count}, the backbone's width.")

    def run_warm_start(self, fit_projection: bool) -> np.ndarray:
        """Returns a unit centre for each class."""
        rows, values = self._select_warm_start_rows(), get_parameter_values(self.model)
        unlabelled_rows = np.random.default_rng(0).permutation(self.job.unlabelled_rows)[:TARGET_SAMPLE_SIZE]
        # With each batch's own statistics, as the first updates will see it.
        all_rows, fitted = np.concatenate([unlabelled_rows, rows]), slice(MAX_SAMPLE_SIZE)
        all_features = self._extract_features(values, 0, all_rows, training=True)
        features, labels = self._append_mirror_images(all_features[len(unlabelled_rows) :], values, 0, rows, True)
        if teacher := self.job.teacher:
            projection = self._assign_projection(
                Projection.fit_regression(all_features[fitted], teacher.compute_targets(all_rows[fitted]))
            )
        elif fit_projection and self._can_fit:
            projection = self._assign_projection(self._fit_projection(features[fitted], labels[fitted]))
        else:
            projection = Projection.from_parameter_values(values).with_feature_statistics(features[fitted])
        class_count = len(self.job.objective_class_sizes)
        return l2_normalize(compute_class_means(l2_normalize(projection(features)), labels, class_count))

    def refit_projection(self, values: Arrays) -> tuple[Arrays, ValidationScore | None]:
        """The parameters to keep, and their validation score."""
        rows, validation = self._sample_rows[:MAX_SAMPLE_SIZE], self.job.validation
        epoch = self.config.epochs - 1
        features = self._extract_features(values, epoch, np.concatenate([rows, validation.rows]), training=False)
        refitted = self._fit_projection(*self._append_mirror_images(features[: len(rows)], values, epoch, rows, False))
        scored = features[len(rows) :]
        after = validation.score_vectors(refitted(scored)) if validation.can_score else None
        if after and self.config.epochs:
            before = validation.score_vectors(Projection.from_parameter_values(values)(scored))
            keeps = after.value >= before.value - MAX_VALIDATION_SCORE_DROP
            logger.info(f"With the trained projection: {before}")
            logger.info(f"With the projection refitted: {after}. The {'refitted' if keeps else 'trained'} one is kept.")
            if not keeps:
                return values, before
        return values | refitted.to_parameter_values(), after

    def _assign_projection(self, projection: Projection) -> Projection:
        for name, value in projection.to_parameter_values().items():
            get_named_parameters(self.model)[name].assign(value)
        return projection

    def _select_warm_start_rows(self) -> np.ndarray:
        """As few of each class in the sample as make up the images that it takes."""
        ranks = self.job.rank_within_class(self._sample_rows)
        last_rank = np.sort(ranks)[: max(WARM_START_SAMPLE_SIZE, self._min_image_count)][-1]
        return self._sample_rows[ranks <= max(last_rank, MIN_IMAGES_PER_CLASS - 1)]

    def _fit_projection(self, features: np.ndarray, labels: np.ndarray) -> Projection:
        means = compute_own_class_means(features, labels)
        return Projection.fit_discriminant(
            features, means, self.config.embedding_size, self.config.projection_shrinkage
        )

    def _append_mirror_images(
        self, features: np.ndarray, values: Arrays, epoch: int, rows: np.ndarray, training: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        """The `features` and labels of `rows`, followed by those of their mirrored identities if the job has any."""
        labels = self.job.labels[rows]
        if not self.job.has_mirrored_identities:
            return features, labels
        mirrored = self._extract_features(values, epoch, rows, training, is_mirrored=True)
        return np.concatenate([features, mirrored]), np.concatenate([labels, self.job.get_mirrored_labels(labels)])

    def _extract_features(
        self, values: Arrays, epoch: int, rows: np.ndarray, training: bool, is_mirrored: bool = False
    ) -> np.ndarray:
        def compute_pooled_features(tensors: Tensors, inputs: Tensor, replicas: Replicas) -> Tensor:
            inputs = ops.flip(inputs, axis=2) if is_mirrored else inputs
            seed = ops.zeros((2,), "int32") if training else None
            kernels = replace(replicas.kernels, rematerialise=None)
            return call_stateless(self._pooled_network, get_inference_weights(tensors), inputs, seed, kernels)[0]

        state = put_weights_on_devices(
            self.engine, {name: values[name] for name in get_named_parameters(self._pooled_network)}
        )
        forward = EngineRunner(self.engine, state, compute_pooled_features, self.rows_per_replica, self.config)
        distinct, back = np.unique(rows, return_inverse=True)  # The records' own order mixes the classes.
        features, done = np.empty((len(distinct), self._pooled_network.output_shape[-1]), np.float32), 0
        with track_progress("fitting the projection", len(distinct)) as advance:
            for batch in forward.iter_output_batches(self.job.inputs.make_loader(epoch), distinct):
                features[done : done + len(batch)] = batch
                done += len(batch)
                advance(len(batch))
        return features[back]
