"""A model with its preprocessing, opened from a run or from a backbone's name."""

import importlib.util
import math
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from tfrecords_tools.common import storage
from tfrecords_tools.common.errors import InputError
from tfrecords_tools.common.parallel import map_in_threads
from tfrecords_tools.common.progress import track_progress
from tfrecords_tools.records.reader import WHOLE_IMAGE_CROP, EncodedImage, ImageSet, Records
from tfrecords_tools.sources.file_dataset import ImageFileDataset
from tpu_training import engines
from tpu_training.config import FuseConfig, TrainConfig
from tpu_training.data.image_loader import ImageLoader
from tpu_training.data.loader import BatchLoader
from tpu_training.engines import cache, host
from tpu_training.engines.base import Engine
from tpu_training.formats.embeddings import Embeddings
from tpu_training.formats.items import build_items
from tpu_training.formats.manifests import EmbeddingsManifest, VectorSettings
from tpu_training.formats.rows import allocate_mapped_array
from tpu_training.formats.run import RUN_MANIFEST_FILE, StoredRun, match_training_digests
from tpu_training.inference.litert_runner import MAX_LITERT_MODEL_BYTES, LiteRTRunner
from tpu_training.inference.local_features import PatchMap, extract_local_features, split_patch_maps
from tpu_training.inference.runner import Runner
from tpu_training.models.behaviour import require_unchanged_backbone
from tpu_training.models.preprocessing import ImageSize, Preprocessing
from tpu_training.models.pretrained_checkpoint import open_pretrained_checkpoint
from tpu_training.models.specs import get_backbone_spec, select_cpu_dtype
from tpu_training.search.local_features import LOCAL_FEATURE_BYTES

if TYPE_CHECKING:
    import keras

    from tpu_training.inference.engine_runner import ForwardFunction

Scale = float | Sequence[float]
MIN_CPU_BATCH_SIZE, MAX_CPU_BATCH_SIZE, CPU_PIXELS_PER_BATCH = 32, 256, 2**19


@dataclass
class Embedder:
    config: TrainConfig | FuseConfig
    model_fingerprint: str
    """A name that tells its parameters from any others."""
    preprocessing: Preprocessing | None
    """None for a fusion run, which takes vectors."""
    run: StoredRun | None = None
    parameter_values: dict[str, np.ndarray] | None = None
    """A built-in backbone's are read with its network."""
    has_local_features: bool = False
    """Whether local features come with each vector."""
    checkpoint_bytes: int = 0

    @classmethod
    def open(
        cls, source: storage.PathLike, size: ImageSize | None = None, scale: Scale = 1.0, flip: bool = False
    ) -> "Embedder":
        """`source` is a run's directory, a backbone's name, `timm/NAME` or a checkpoint's directory."""
        if storage.exists(storage.join_path(source, RUN_MANIFEST_FILE)):
            run = source if isinstance(source, StoredRun) else StoredRun.open(source)
            config, (values, model) = run.config, run.load_weights()
            require_unchanged_backbone(run.path, config, run.manifest.signatures)
            value_bytes = sum(value.nbytes for value in values.values())
            opened = cls(config, model, None, run, values, checkpoint_bytes=value_bytes)
        else:
            untrained = open_pretrained_checkpoint(os.fspath(source))
            opened = cls(
                untrained.config,
                untrained.model_fingerprint,
                None,
                parameter_values=untrained.parameter_values,
                checkpoint_bytes=untrained.checkpoint_bytes,
            )
        scales = [scale] if isinstance(scale, int | float) else list(scale)
        if isinstance(opened.config, FuseConfig):
            if size or scales != [1] or flip:
                raise InputError("--size, --scale and --flip do not apply to a fusion run.")
            return opened
        config, backbone = opened.config, get_backbone_spec(opened.config.backbone)
        frame = Preprocessing.from_size(size or config.image_size, config.fit, backbone.size_multiple)
        opened.preprocessing = replace(frame.with_scales(scales), flip=flip)
        opened.preprocessing.require_min_side(backbone.smallest_side, config.backbone)
        return opened

    @property
    def image_config(self) -> TrainConfig:
        if not isinstance(self.config, TrainConfig):
            raise InputError(f"{self.run and self.run.path} is a fusion run: it takes embeddings, not images.")
        return self.config

    @property
    def image_preprocessing(self) -> Preprocessing:
        assert self.image_config and self.preprocessing
        return self.preprocessing

    @property
    def settings(self) -> VectorSettings:
        """What a manifest says of the vectors' origin."""
        return VectorSettings(
            model=self.model_fingerprint,
            run=self.run.path if self.run else self.image_config.backbone,
            local=self.model_fingerprint if self.has_local_features else None,
            **(self.preprocessing.to_manifest() if self.preprocessing else {}),
        )

    def split_outputs(self, outputs: np.ndarray) -> tuple[np.ndarray, list[PatchMap]]:
        """Splits a runner's float32 (N, D) outputs into vectors and, with local features, patch maps."""
        if not np.isfinite(outputs).all():
            raise InputError(f"The model {self.settings.run} gives vectors that are not finite.")
        vectors, patch_maps = split_patch_maps(outputs) if self.has_local_features else (outputs, [])
        return vectors.copy(), patch_maps

    def extract_local_features(self, patch_maps: list[PatchMap], images: Iterable[EncodedImage]) -> np.ndarray:
        """Returns uint8 (N, LOCAL_FEATURE_BYTES)."""
        pairs = list(zip(patch_maps, images, strict=True))
        return np.stack(
            list(map_in_threads(lambda pair: extract_local_features(*pair, self.image_preprocessing), pairs))
        )

    def load_training_digests(self) -> np.ndarray | None:
        return self.run.load_training_digests() if self.run else None

    def load_network(self, dtype: str = "float32") -> "keras.Model":
        """With its parameters. Its vectors are not normalised."""
        from tpu_training.models import networks
        from tpu_training.models.backbones.pretrained import load_pretrained_weights

        if self.run:
            network = networks.build_network(self.config, self.run.input_width, dtype)
        else:
            network = networks.build_pooled_network(self.image_config, dtype)
        if self.parameter_values is None:
            load_pretrained_weights(network, self.image_config.backbone, self.image_config.weights)
        else:
            networks.set_parameter_values(network, self.parameter_values)
        return network

    def make_runner(self, row_count: int, batch_size: int | None = None) -> Runner:
        """Ready for `row_count` images, in batches that are no larger than those need."""
        if self._can_use_litert():
            key = (
                self.model_fingerprint,
                self.image_config.model_dump(),
                vars(self.image_preprocessing),
                self.has_local_features,
            )
            return LiteRTRunner(cache.get_or_compute(key, self._convert_to_litert), row_count)
        engine = engines.get_engine()
        from tpu_training.inference.engine_runner import EngineRunner, put_weights_on_devices, select_dtype_policy

        function, values = self._build_forward_function(select_dtype_policy(self.config, engine))
        rows = math.ceil(min(batch_size or self._choose_batch_size(engine), row_count) / engine.replica_count)
        return EngineRunner(engine, put_weights_on_devices(engine, values), function, rows, self.config)

    def make_loader(self, images: ImageSet, crop: str = WHOLE_IMAGE_CROP) -> BatchLoader:
        return ImageLoader(images, self.image_preprocessing, crop)

    def with_settings(self, settings: VectorSettings) -> "Embedder":
        """This model, treating images as those of the embeddings with these settings were."""
        return replace(
            self,
            preprocessing=self.image_preprocessing.with_manifest(settings.to_dict()),
            has_local_features=bool(settings.local),
        )

    def embed_images(self, images: Records | ImageFileDataset, crop: str, rows: np.ndarray) -> Embeddings:
        """Those `rows` of `images`, without an output directory."""
        count, vector_batches, done = len(rows), [], 0
        local = allocate_mapped_array((count, LOCAL_FEATURE_BYTES if self.has_local_features else 1), np.uint8)
        with track_progress("embed", count) as advance:
            for batch in self.make_runner(count).iter_output_batches(self.make_loader(images, crop), rows):
                vectors, patch_maps = self.split_outputs(batch)
                vector_batches.append(vectors)
                if patch_maps:
                    encoded = images.read_images(rows[done : done + len(batch)], [crop] * len(batch))
                    local[done : done + len(batch)] = self.extract_local_features(patch_maps, encoded)
                done += len(batch)
                advance(len(batch))
        items = build_items(images, crop).select_items(rows)
        items.local_features = np.asarray(local) if self.has_local_features else None
        if items.signatures is not None and (seen := self.load_training_digests()) is not None:
            items.held_out, items.trained = match_training_digests(seen, items.signatures["digest"])
        manifest = EmbeddingsManifest(**self.settings.to_dict(), crop=crop)
        return Embeddings(**vars(items), vectors=np.concatenate(vector_batches), path=images.path, manifest=manifest)

    def _can_use_litert(self) -> bool:
        """A user's own backbone does not, as its code may have changed since it was converted."""
        return (
            isinstance(self.config, TrainConfig)
            and host.is_single_cpu_device()
            and bool(importlib.util.find_spec("ai_edge_litert"))  # It has no build for Intel Macs.
            and get_backbone_spec(self.config.backbone).is_built_in
            and self.checkpoint_bytes <= MAX_LITERT_MODEL_BYTES
            and select_cpu_dtype(self.config) == "float32"
        )

    def _build_forward_function(self, dtype: str) -> tuple["ForwardFunction", dict[str, np.ndarray]]:
        """The forward pass, and the parameters that it takes."""
        from tpu_training.inference.engine_runner import make_embedding_and_patch_function, make_embedding_function
        from tpu_training.models.backbones import find_backbone
        from tpu_training.models.networks import build_network, get_parameter_values

        network = build_network(self.config, self.run.input_width, dtype) if self.run else self.load_network(dtype)
        values = self.parameter_values or get_parameter_values(network)
        if self.has_local_features:
            return make_embedding_and_patch_function(
                network, find_backbone(self.image_config.backbone), self.image_preprocessing
            ), values
        return make_embedding_function(network, self.preprocessing), values

    def _convert_to_litert(self) -> bytes:
        """The same forward pass, for LiteRT."""
        engines.get_engine()  # It keeps TensorFlow off any GPU that it was told to leave alone.
        replicas = engines.import_engine_module().get_current_replicas()
        from keras import ops

        from tpu_training.inference.export import convert_to_litert

        function, values = self._build_forward_function("float32")

        def embed(pixels: Any) -> Any:
            constants = {f"weights/{name}": ops.convert_to_tensor(value) for name, value in values.items()}
            return function(constants, pixels, replicas)

        return convert_to_litert(embed, self.image_preprocessing)

    def _choose_batch_size(self, engine: Engine) -> int:
        if engine.device_kind != "cpu":
            return 2 * self.config.batch_size
        # A call has a fixed cost, so small inputs go in larger batches.
        pixels = self.image_preprocessing.height * self.image_preprocessing.width if self.preprocessing else 1
        return min(MAX_CPU_BATCH_SIZE, max(MIN_CPU_BATCH_SIZE, CPU_PIXELS_PER_BATCH // pixels)) * engine.replica_count
