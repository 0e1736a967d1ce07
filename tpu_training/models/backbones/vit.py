"""Vision transformers: plain ViT, DINOv2, and the image towers of CLIP and SigLIP."""

import dataclasses
import math
import re
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from tpu_training.engines.quiet_keras import ops
from tpu_training.engines.replicas import Tensor
from tpu_training.models.backbones.description import (
    CENTRED_PIXEL_STATISTICS,
    IMAGENET_PIXEL_STATISTICS,
    Backbone,
    BlockFunction,
    BuildOptions,
    PoolingSpec,
)
from tpu_training.models.layers import register_serializable
from tpu_training.models.resizing import resize_feature_maps
from tpu_training.models.transformer_layers import (
    NamedWeightsLayer,
    apply_gelu,
    apply_quick_gelu,
    apply_tanh_gelu,
    compute_attention,
    split_heads,
)

CLIP_PIXEL_STATISTICS = ((0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711))
DINOV2_IMAGE_SIZE, REGISTER_TOKEN_COUNT = 518, 4
TANH_GELU_ARCHITECTURES = (
    "vit_base_patch32_siglip_256",
    "vit_large_patch16_siglip_512",
    "vit_so400m_patch16_siglip_256",
    "vit_so400m_patch16_siglip_384",
    "vit_so400m_patch16_siglip_512",
)
"""timm builds these with GELU's tanh approximation."""


class VitDimensions(NamedTuple):
    width: int
    depth: int
    head_count: int
    mlp_width: int


_VARIANTS = {
    "tiny": VitDimensions(192, 12, 3, 768),
    "small": VitDimensions(384, 12, 6, 1536),
    "base": VitDimensions(768, 12, 12, 3072),
    "large": VitDimensions(1024, 24, 16, 4096),
    "so400m": VitDimensions(1152, 27, 16, 4304),
}
_ARCHITECTURE_PATTERN = re.compile(
    rf"vit_(?P<size>{'|'.join(_VARIANTS)})_patch(?P<patch>\d+)_"
    r"(?:(?P<registers>reg4_)?(?P<dinov2>dinov2)|(?P<kind>clip_|clip_quickgelu_|siglip_|)(?P<side>\d+))"
)


@register_serializable
class VitTokens(NamedWeightsLayer):
    """Pixels → the class token, any registers, and a token for each patch, with their positions added."""

    def __init__(
        self, width: int, patch: int, grid: int, extra_tokens: int, is_clip: bool, epsilon: float, **kwargs: Any
    ) -> None:
        super().__init__("", epsilon, **kwargs)
        self.width, self.patch, self.grid, self.extra_tokens, self.is_clip = width, patch, grid, extra_tokens, is_clip
        self.has_class_position_embedding = extra_tokens == 1  # With registers, timm has folded it into the token.

    def build(self, input_shape: tuple[Any, ...]) -> None:
        self.add_linear(
            "patch_embed.proj", self.patch, self.patch, input_shape[-1], self.width, use_bias=not self.is_clip
        )
        self.add_named_weight("pos_embed", (1, self.has_class_position_embedding + self.grid**2, self.width))
        if self.extra_tokens:
            self.add_named_weight("cls_token", (1, 1, self.width))
        if self.extra_tokens > 1:
            self.add_named_weight("reg_token", (1, self.extra_tokens - 1, self.width))
        if self.is_clip:
            self.add_layer_norm("norm_pre", self.width)

    def call(self, pixels: Tensor) -> Tensor:
        patches, positions = self.embed_patches("patch_embed.proj", pixels), self.get_weight_tensor("pos_embed")
        _, rows, columns, _ = patches.shape
        on_grid = ops.reshape(
            positions[:, int(self.has_class_position_embedding) :], (1, self.grid, self.grid, self.width)
        )
        patches = ops.cast(patches, "float32") + resize_feature_maps(on_grid, rows, columns, Image.Resampling.BICUBIC)
        tokens = ops.reshape(patches, (-1, rows * columns, self.width))
        extras = [self.get_weight_tensor(name) for name in ("cls_token", "reg_token") if name in self.parts]
        if self.has_class_position_embedding:
            extras = [extras[0] + positions[:, :1]]
        for_each_image = ops.zeros_like(tokens[:, :1])
        tokens = ops.concatenate([*(extra + for_each_image for extra in extras), tokens], axis=1)
        return self.apply_layer_norm("norm_pre", tokens, "float32") if self.is_clip else tokens

    def compute_output_shape(self, input_shape: tuple[Any, ...]) -> tuple[Any, ...]:
        _, height, width, _ = input_shape
        return input_shape[0], height and self.extra_tokens + (height // self.patch) * (width // self.patch), self.width

    def convert_timm_tensor(self, name: str, tensor: np.ndarray) -> np.ndarray:
        """A checkpoint may have been trained at another size than its architecture's."""
        if name != "pos_embed":
            return super().convert_timm_tensor(name, tensor)
        of_class, of_patches = np.split(tensor.astype(np.float32), [int(self.has_class_position_embedding)], axis=1)
        side = math.isqrt(of_patches.shape[1])
        on_grid = resize_feature_maps(
            of_patches.reshape(1, side, side, -1), self.grid, self.grid, Image.Resampling.BICUBIC
        )
        return np.concatenate([of_class, np.reshape(on_grid, (1, self.grid**2, -1))], axis=1)


@register_serializable
class VitBlock(NamedWeightsLayer):
    def __init__(
        self,
        prefix: str,
        heads: int,
        hidden: int,
        has_layer_scale: bool,
        is_quick: bool,
        is_tanh: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(prefix, **kwargs)
        self.heads, self.hidden, self.has_layer_scale = heads, hidden, has_layer_scale
        self.activation = apply_quick_gelu if is_quick else apply_tanh_gelu if is_tanh else apply_gelu

    def build(self, input_shape: tuple[Any, ...]) -> None:
        width = input_shape[-1]
        self.add_layer_norm("norm1", width)
        self.add_linear("attn.qkv", width, 3 * width)
        self.add_linear("attn.proj", width, width)
        self.add_layer_norm("norm2", width)
        self.add_mlp("mlp", width, self.hidden)
        for name in ("ls1.gamma", "ls2.gamma") if self.has_layer_scale else ():
            self.add_named_weight(name, (width,), "ones")

    def call(self, x: Tensor, training: bool = False) -> Tensor:
        mixed = compute_attention(
            *split_heads(self.apply_linear("attn.qkv", self.apply_layer_norm("norm1", x)), 3, self.heads)
        )
        x = self.apply_residual(x, self.apply_linear("attn.proj", mixed), training, "ls1.gamma")
        hidden = self.apply_mlp("mlp", self.apply_layer_norm("norm2", x), self.activation)
        return self.apply_residual(x, hidden, training, "ls2.gamma")

    def get_saved_activation_shapes(self, output_shape: tuple[int, ...]) -> list[tuple[int, ...]]:
        batch, tokens, _ = output_shape
        return [output_shape] * 12 + [(batch, tokens, self.hidden)] * 3 + [(batch, self.heads * tokens, tokens)] * 2


@register_serializable
class TokenPooling(NamedWeightsLayer):
    """The class token of the last of some blocks. Of several, also the mean of each one's patches."""

    def __init__(self, extra_tokens: int, epsilon: float, **kwargs: Any) -> None:
        super().__init__("", epsilon, **{**kwargs, "dtype": "float32"})
        self.extra_tokens = extra_tokens

    def build(self, input_shape: Any) -> None:
        self.add_layer_norm(
            "norm", self.compute_output_shape(input_shape)[-1] // self._count_pooled_vectors(input_shape)
        )

    def call(self, tokens: Any) -> Tensor:
        if not isinstance(tokens, list):
            return self.apply_layer_norm("norm", tokens[:, 0])
        normed = [self.apply_layer_norm("norm", each) for each in tokens]
        means = [ops.mean(each[:, self.extra_tokens :], axis=1) for each in normed]
        return ops.concatenate([normed[-1][:, 0], *means], axis=1)

    def compute_output_shape(self, input_shape: Any) -> tuple[Any, ...]:
        last = input_shape[-1] if self._count_pooled_vectors(input_shape) > 1 else input_shape
        return last[0], last[-1] * self._count_pooled_vectors(input_shape)

    @staticmethod
    def _count_pooled_vectors(input_shape: Any) -> int:
        return 1 if isinstance(input_shape[-1], int) else len(input_shape) + 1


@register_serializable
class AttentionPooling(NamedWeightsLayer):
    """SigLIP's: one learnt query attends to all the patches."""

    def __init__(self, heads: int, hidden: int, is_tanh: bool = False, **kwargs: Any) -> None:
        super().__init__("", **{**kwargs, "dtype": "float32"})
        self.heads, self.hidden, self.activation = heads, hidden, apply_tanh_gelu if is_tanh else apply_gelu

    def build(self, input_shape: tuple[Any, ...]) -> None:
        width = input_shape[-1]
        self.add_layer_norm("norm", width)
        self.add_named_weight("attn_pool.latent", (1, 1, width))
        for name, parts in (("q", 1), ("kv", 2), ("proj", 1)):
            self.add_linear(f"attn_pool.{name}", width, parts * width)
        self.add_layer_norm("attn_pool.norm", width)
        self.add_mlp("attn_pool.mlp", width, self.hidden)

    def call(self, tokens: Tensor) -> Tensor:
        latent = self.get_weight_tensor("attn_pool.latent") + ops.zeros_like(tokens[:, :1])
        query = split_heads(self.apply_linear("attn_pool.q", latent), 1, self.heads)
        keys_and_values = split_heads(
            self.apply_linear("attn_pool.kv", self.apply_layer_norm("norm", tokens)), 2, self.heads
        )
        pooled = self.apply_linear("attn_pool.proj", compute_attention(*query, *keys_and_values))[:, 0]
        return pooled + self.apply_mlp(
            "attn_pool.mlp", self.apply_layer_norm("attn_pool.norm", pooled), self.activation
        )

    def compute_output_shape(self, input_shape: tuple[Any, ...]) -> tuple[Any, ...]:
        return input_shape[0], input_shape[-1]


def parse_vit_architecture(architecture: str) -> Backbone | None:
    parsed = _ARCHITECTURE_PATTERN.fullmatch(architecture)
    if not parsed:
        return None
    size, patch, kind = _VARIANTS[parsed["size"]], int(parsed["patch"]), parsed["kind"] or ""
    is_dinov2, is_clip, is_siglip = bool(parsed["dinov2"]), kind.startswith("clip"), kind == "siglip_"
    is_tanh = architecture in TANH_GELU_ARCHITECTURES
    extra_tokens = 0 if is_siglip else 1 + REGISTER_TOKEN_COUNT * bool(parsed["registers"])
    grid, epsilon = int(parsed["side"] or DINOV2_IMAGE_SIZE) // patch, 1e-5 if is_clip else 1e-6

    def iter_blocks(build: BuildOptions) -> Iterator[BlockFunction]:
        yield VitTokens(size.width, patch, grid, extra_tokens, is_clip, epsilon, name="tokens", dtype=build.dtype)
        for number in range(size.depth):
            name, drop_path = f"blocks.{number}", build.compute_drop_path_rate(number, size.depth)
            shape = size.head_count, size.mlp_width, is_dinov2, "quickgelu" in kind, is_tanh
            yield VitBlock(name, *shape, epsilon=epsilon, drop_path=drop_path, name=name, dtype=build.dtype)

    if is_siglip:
        poolings = {"attention": PoolingSpec(partial(AttentionPooling, size.head_count, size.mlp_width, is_tanh))}
    else:
        by_tokens, middle = partial(TokenPooling, extra_tokens, epsilon), (size.depth // 2, size.depth * 3 // 4)
        poolings = {"token": PoolingSpec(by_tokens), "layers": PoolingSpec(by_tokens, (*middle, -1))}
    return Backbone(
        architecture,
        iter_blocks,
        poolings,
        IMAGENET_PIXEL_STATISTICS if is_dinov2 else CLIP_PIXEL_STATISTICS if is_clip else CENTRED_PIXEL_STATISTICS,
        architecture,
        size_multiple=patch,
        not_decayed=("pos_embed", "cls_token", "reg_token", "latent"),
        extra_tokens=extra_tokens,
        is_mostly_matrix_products=True,
        settings={
            "pooling": list(poolings)[-1],
            "batch_size": 32,
            "backbone_rate_factor": 0.15,
            "layer_decay": 0.9,
            "frozen_blocks": size.depth * 2 // 3,
            "projection_shrinkage": 0.2,
            "projection_least_images": 32,
        },
    )


_DEFAULT_CHECKPOINTS = {
    "dinov2-s": "vit_small_patch14_reg4_dinov2.lvd142m",
    "dinov2-b": "vit_base_patch14_reg4_dinov2.lvd142m",
    "dinov2-l": "vit_large_patch14_reg4_dinov2.lvd142m",
    "vit-s": "vit_small_patch16_224.augreg_in21k",
    "vit-b": "vit_base_patch16_224.augreg_in21k",
    "clip-b": "vit_base_patch16_clip_224.laion2b",
    "siglip-b": "vit_base_patch16_siglip_224.webli",
}
BACKBONES = [
    dataclasses.replace(backbone, name=name, hub_name=f"timm/{checkpoint}")
    for name, checkpoint in _DEFAULT_CHECKPOINTS.items()
    if (backbone := parse_vit_architecture(checkpoint.partition(".")[0]))
]
