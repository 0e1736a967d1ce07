"""The stored form of an image's keypoints: their positions, their sizes and upright RootSIFT descriptors."""

from typing import NamedTuple

import numpy as np

from tpu_training.formats.rows import select_columns_lazily

KEYPOINTS_PER_IMAGE = 1000
SIFT_GRID_SIDE, SIFT_ORIENTATION_COUNT = 4, 8
STORED_SIFT_CELLS = [1, 2, 4, 5, 6, 7, 8, 9, 10, 11, 13, 14]
"""SIFT's 4 × 4 cells without the corners, which it weights least."""
DESCRIPTOR_WIDTH = len(STORED_SIFT_CELLS) * SIFT_ORIENTATION_COUNT
DESCRIPTOR_SCALE, MAX_DESCRIPTOR_LEVEL = 60, 15
"""Each value of a unit RootSIFT vector is scaled and rounded to four bits."""
POSITION_SCALE, EXTENT_SCALE, LOG_SIZE_SCALE = 2**16 - 1, 2**9, 32

KEYPOINT_FEATURES_DTYPE = np.dtype(
    [
        ("count", "<u2"),
        ("extent", "<u2", 2),
        ("positions", "<u2", (KEYPOINTS_PER_IMAGE, 2)),
        ("log_sizes", "u1", KEYPOINTS_PER_IMAGE),
        ("descriptors", "u1", (KEYPOINTS_PER_IMAGE, DESCRIPTOR_WIDTH // 2)),
    ]
)
"""One image's bytes. All zeros is an image without keypoints."""


class Keypoints(NamedTuple):
    """Strongest first. The unit of length is the square root of the subject's area."""

    extent: np.ndarray
    """The image's height and width."""
    positions: np.ndarray
    """(N, 2) y and x, as fractions of the image's sides."""
    log_sizes: np.ndarray
    """(N,) the natural logarithm of each diameter, plus a constant that all images share."""
    packed_descriptors: np.ndarray
    """uint8 (N, DESCRIPTOR_WIDTH / 2)."""
    quarter_turns: int = 0
    """By how many the stored image has been rotated anticlockwise."""

    @classmethod
    def from_bytes(cls, features: np.ndarray) -> "Keypoints":
        (stored,) = np.ascontiguousarray(features).ravel().view(KEYPOINT_FEATURES_DTYPE)
        used = slice(stored["count"])
        return cls(
            stored["extent"] / np.float32(EXTENT_SCALE),
            stored["positions"][used] / np.float32(POSITION_SCALE),
            stored["log_sizes"][used] / np.float32(LOG_SIZE_SCALE),
            stored["descriptors"][used],
        )

    def to_bytes(self) -> np.ndarray:
        stored, used = np.zeros(1, KEYPOINT_FEATURES_DTYPE), np.s_[0, : len(self.positions)]
        stored["count"] = len(self.positions)
        stored["extent"] = np.rint(self.extent * EXTENT_SCALE).clip(1, np.iinfo(np.uint16).max)
        stored["positions"][used] = np.rint(self.positions.clip(0, 1) * POSITION_SCALE)
        stored["log_sizes"][used] = np.rint(self.log_sizes * LOG_SIZE_SCALE).clip(0, np.iinfo(np.uint8).max)
        stored["descriptors"][used] = self.packed_descriptors
        return stored.view(np.uint8)

    def select_strongest(self, count: int) -> "Keypoints":
        return self._replace(
            positions=self.positions[:count],
            log_sizes=self.log_sizes[:count],
            packed_descriptors=self.packed_descriptors[:count],
        )

    def unpack_descriptors(self) -> np.ndarray:
        """Returns uint8 (N, DESCRIPTOR_WIDTH)."""
        return np.hstack([self.packed_descriptors >> 4, self.packed_descriptors & MAX_DESCRIPTOR_LEVEL])

    def rotate_anticlockwise(self, quarter_turns: int) -> "Keypoints":
        """The keypoints of `np.rot90(image, quarter_turns)`. A quarter turn only permutes a descriptor's values."""
        grid = np.rot90(self._unpack_grid(), quarter_turns, (1, 2))
        grid = np.roll(grid, quarter_turns * SIFT_ORIENTATION_COUNT // 4, axis=3)
        return Keypoints(
            np.roll(self.extent, quarter_turns),
            rotate_positions(self.positions, quarter_turns),
            self.log_sizes,
            _pack_levels(_select_stored_cells(grid)),
            self.quarter_turns + quarter_turns,
        )

    def mirror_horizontally(self) -> "Keypoints":
        """The keypoints of `np.fliplr(image)`, in which a gradient's angle θ becomes π − θ."""
        orientations = SIFT_ORIENTATION_COUNT // 2 - np.arange(SIFT_ORIENTATION_COUNT)
        grid = self._unpack_grid()[:, :, ::-1, orientations]
        positions = np.abs(self.positions - np.array([0, 1], np.float32))
        return self._replace(positions=positions, packed_descriptors=_pack_levels(_select_stored_cells(grid)))

    def _unpack_grid(self) -> np.ndarray:
        """The descriptors as (N, cell row, cell column, orientation)."""
        cells = np.zeros((len(self.positions), SIFT_GRID_SIDE**2, SIFT_ORIENTATION_COUNT), np.uint8)
        cells[:, STORED_SIFT_CELLS] = self.unpack_descriptors().reshape(cells[:, STORED_SIFT_CELLS].shape)
        return cells.reshape(-1, SIFT_GRID_SIDE, SIFT_GRID_SIDE, SIFT_ORIENTATION_COUNT)


def rotate_positions(positions: np.ndarray, quarter_turns: int) -> np.ndarray:
    """Anticlockwise, as (N, 2) fractions of an image's height and width."""
    for _ in range(quarter_turns % 4):
        positions = np.stack([1 - positions[:, 1], positions[:, 0]], axis=1)
    return positions


def read_keypoint_counts(features: np.ndarray) -> np.ndarray:
    """From each image's bytes, without reading the rest of them."""
    count_dtype = KEYPOINT_FEATURES_DTYPE["count"]
    counts = np.ascontiguousarray(select_columns_lazily(features, slice(count_dtype.itemsize))[:]).view(count_dtype)
    return counts[:, 0].clip(0, KEYPOINTS_PER_IMAGE).astype(np.int64)


def pack_sift_descriptors(descriptors: np.ndarray) -> np.ndarray:
    """From OpenCV's (N, 128) descriptors to `Keypoints.packed_descriptors`."""
    values = _select_stored_cells(descriptors)
    root_sift = np.sqrt(values / values.sum(axis=1, keepdims=True).clip(1))
    return _pack_levels(np.rint(root_sift * DESCRIPTOR_SCALE).clip(0, MAX_DESCRIPTOR_LEVEL).astype(np.uint8))


def _select_stored_cells(descriptors: np.ndarray) -> np.ndarray:
    cells = descriptors.reshape(-1, SIFT_GRID_SIDE**2, SIFT_ORIENTATION_COUNT)
    return cells[:, STORED_SIFT_CELLS].reshape(-1, DESCRIPTOR_WIDTH)


def _pack_levels(levels: np.ndarray) -> np.ndarray:
    high, low = np.hsplit(levels, 2)
    return high << 4 | low
