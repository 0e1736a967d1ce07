"""Whether a training set's classes differ from their mirror images, from keypoints and without a network.

Two images of one class match better than one does with the other's mirror image only if the class is asymmetric.
"""

import math
from collections.abc import Sequence

import numpy as np

from tfrecords_tools.common.parallel import map_in_threads
from tfrecords_tools.records.reader import EncodedImage
from tpu_training.data.vectors import l2_normalize
from tpu_training.inference.keypoint_extraction import extract_keypoints
from tpu_training.search.keypoint_index import KEYPOINT_TOLERANCES
from tpu_training.search.keypoints import Keypoints
from tpu_training.search.verification import count_supporting_matches

FOREGROUND_SCORES = np.pad(np.ones((6, 6), np.float32), 1)
"""The middle of the image stands for its subject."""
PAIRS_PER_STAGE, STAGE_COUNT = 16, 4
MIN_Z_SCORE, CONCLUSIVE_Z_SCORE = 1.3, 2.3


def is_asymmetric(images: Sequence[EncodedImage]) -> bool:
    """Consecutive `images` are pairs of one class. The test stops at the first stage that is conclusive."""

    def compute_log_ratio(start: int) -> float:
        first, second = (extract_keypoints(image, FOREGROUND_SCORES) for image in images[start : start + 2])
        direct, mirrored = (_count_support(first, each) for each in (second, second.mirror_horizontally()))
        return float(np.log1p(direct) - np.log1p(mirrored))

    starts, log_ratios, z_score = range(0, len(images), 2), list[float](), 0.0
    for offset in range(0, len(starts), PAIRS_PER_STAGE):
        log_ratios += map_in_threads(compute_log_ratio, starts[offset : offset + PAIRS_PER_STAGE])
        # For symmetric classes, each ratio is as likely to have either sign, so this is about standard normal.
        z_score = sum(log_ratios) / (math.hypot(*log_ratios) or 1)
        if z_score > CONCLUSIVE_Z_SCORE:
            break
    return z_score > MIN_Z_SCORE


def _count_support(first: Keypoints, second: Keypoints) -> int:
    """The number of pairs of mutual nearest neighbours that move the same way."""
    if not len(first.positions) or not len(second.positions):
        return 0
    first_vectors, second_vectors = (l2_normalize(each.unpack_descriptors()) for each in (first, second))
    cosines = first_vectors @ second_vectors.T
    nearest = cosines.argmax(axis=1)
    is_mutual = cosines.argmax(axis=0)[nearest] == np.arange(len(nearest))
    source, target = (np.column_stack([each.positions * each.extent, each.log_sizes]) for each in (first, second))
    return int(count_supporting_matches(source[is_mutual], target[nearest[is_mutual]], KEYPOINT_TOLERANCES).sum())
