"""An image's local features are one row of bytes: its patches, then its keypoints."""

import numpy as np

from tpu_training.formats.rows import select_columns_lazily
from tpu_training.search.keypoints import KEYPOINT_FEATURES_DTYPE
from tpu_training.search.patches import PATCH_FEATURE_BYTES

LOCAL_FEATURE_BYTES = PATCH_FEATURE_BYTES + KEYPOINT_FEATURES_DTYPE.itemsize


def get_patch_features(local_features: np.ndarray) -> np.ndarray:
    return select_columns_lazily(local_features, slice(PATCH_FEATURE_BYTES))


def get_keypoint_features(local_features: np.ndarray) -> np.ndarray | None:
    """None for rows that end after the patches, as those of format version 2 do."""
    has_keypoints = local_features.shape[1] == LOCAL_FEATURE_BYTES
    return select_columns_lazily(local_features, slice(PATCH_FEATURE_BYTES, None)) if has_keypoints else None
