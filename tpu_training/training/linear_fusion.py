"""The start of a fusion network: a linear discriminant of the joined vectors, to which the MLP adds nothing yet.

Models separate the images that they trained on almost perfectly. An MLP alone learns those classes from such vectors,
and loses what tells other images apart.
"""

import itertools

import keras
import numpy as np

from tpu_training.data.vectors import compute_class_means, compute_own_class_means, l2_normalize
from tpu_training.models.blocks import get_named_parameters
from tpu_training.models.networks import EMBEDDING_LAYER_NAME, LINEAR_LAYER_NAME
from tpu_training.models.projection import EPSILON, compute_discriminant_directions
from tpu_training.training.job import TrainingJob

SAMPLE_SIZE, SHRINKAGE = 20_000, 0.3


def initialize_linear_fusion(model: keras.Model, job: TrainingJob) -> np.ndarray:
    """Assigns the weights of `model`, and returns a unit centre for each class."""
    rows, width = job.sample_rows_per_class(SAMPLE_SIZE), model.output_shape[-1]
    loader, blocks = job.inputs.make_loader(0), np.split(rows, range(SAMPLE_SIZE, len(rows), SAMPLE_SIZE))

    def read_vectors(block: np.ndarray) -> np.ndarray:
        return next(loader.iter_batches([block], len(block)))

    vectors = read_vectors(blocks[0])
    variances, directions = compute_discriminant_directions(
        vectors, compute_own_class_means(vectors, job.labels[blocks[0]]), width, SHRINKAGE
    )
    # The outputs get a mean variance of 1, which is the scale of the MLP's batch norm.
    kernel = directions * np.sqrt(width / max(variances.sum(), EPSILON))
    kernel = np.pad(kernel, [(0, 0), (0, width - len(variances))]).astype(np.float32)
    bias, parameters = -vectors.mean(axis=0) @ kernel, get_named_parameters(model)
    parameters[f"{LINEAR_LAYER_NAME}/kernel"].assign(kernel)
    parameters[f"{LINEAR_LAYER_NAME}/bias"].assign(bias)
    parameters[f"{EMBEDDING_LAYER_NAME}/gamma"].assign(np.zeros(width, np.float32))
    all_vectors = itertools.chain([vectors], map(read_vectors, blocks[1:]))
    outputs = np.concatenate([l2_normalize(block @ kernel + bias) for block in all_vectors])
    return l2_normalize(compute_class_means(outputs, job.labels[rows], len(job.class_sizes)))
