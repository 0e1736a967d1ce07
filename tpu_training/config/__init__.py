"""Typed settings. Every default is stated here, once; docs/configuration.md is generated from this file."""

import os
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal, TypeVar

import pydantic
import yaml
from pydantic import Field

from tfrecords_tools.common import storage
from tfrecords_tools.common.errors import InputError, make_unknown_name_error
from tfrecords_tools.images.boxes import WHOLE_IMAGE_CROP

MAX_YAML_BYTES = 256 * 2**10
MAX_YAML_VALUES = 100_000

UnitInterval = Annotated[float, Field(ge=0, le=1)]
PositiveInt = Annotated[int, Field(ge=1)]
NonNegativeInt = Annotated[int, Field(ge=0)]
PositiveFloat = Annotated[float, Field(gt=0)]
NonNegativeFloat = Annotated[float, Field(ge=0)]
ImageSide = Annotated[int, Field(ge=16, le=4096)]
ImageSize = ImageSide | Annotated[list[ImageSide], Field(min_length=2, max_length=2)]


class Settings(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(
        extra="forbid", use_attribute_docstrings=True, allow_inf_nan=False, coerce_numbers_to_str=True
    )


class Head(Settings):
    kind: str = "curricularface"
    """The objective: `curricularface`, `arcface`, or `contrastive`, which compares the images of a batch."""
    scale: PositiveFloat = 30.0
    """s, which multiplies the cosines."""
    margin: Annotated[float, Field(ge=0, le=1.5)] = 0.3
    """m, in radians."""
    margin_by_class_size: bool = False
    """Use 0.45·minmax(n^−0.25) + 0.05 for a class of n images, in place of `margin`."""
    sub_centres: PositiveInt = 1
    """Centres a class; the nearest one counts."""
    learning_rate_factor: PositiveFloat = 1.0
    """The centres' learning rate over `learning_rate`."""
    sharded: bool = True
    """Split the centres and their optimizer state across replicas (Partial FC). The result is the same."""
    sample_share: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Share of the classes that each update uses: the batch's own, and random others."""
    margin_warmup_share: UnitInterval = 0.0
    """Share of the run over which the margin grows from 0."""


class SecondHead(Settings):
    column: str | None = None
    """A column of the training table, such as `species`, for a second head to predict."""
    weight: NonNegativeFloat = 0.2
    """Its loss weight."""


class Augment(Settings):
    flip: bool = True
    """Mirror half of the images. That is wrong for text, or where left and right differ."""
    mirrored_identities: bool = False
    """Mirror half of the images, whatever `flip` is, and train those as classes of their own."""
    min_area: Annotated[float, Field(gt=0, le=1)] = 0.35
    """The smallest share of the image that a random crop keeps."""
    stretch: Annotated[float, Field(ge=1)] = 1.33
    """The largest change of aspect ratio."""
    rotation_degrees: Annotated[float, Field(ge=0, le=180)] = 20.0
    """The largest rotation."""
    shear: UnitInterval = 0.15
    """The largest shear."""
    colour: UnitInterval = 0.3
    """The largest change of brightness, contrast and saturation."""
    greyscale: UnitInterval = 0.0
    """The share of the images that lose their colour."""
    custom: str | None = None
    """The name of your own function, which `augmentation=` sets."""


class Validation(Settings):
    share: Annotated[float, Field(ge=0, le=0.5)] | None = None
    """Share of the images held out. Unset: 3%, but 60 images while that is at most 10%. 0 trains on all."""
    max_images: PositiveInt = 10_000
    """The most that are held out, unless `fold` is set."""
    unseen_share: UnitInterval = 0.0
    """Share of the held-out images that come from classes held out whole."""
    group: str | None = None
    """The column of encounters, whose rows stay on one side. Unset: one named `encounter`, `sequence` or the like.
    `none` takes only copies for one encounter."""
    fold: Annotated[int, Field(ge=0)] | None = None
    """For cross-validation: at a share of 1/k, folds 0 to k−1 hold out every image once. Unset: like fold 0, but
    a class keeps a training image. It does not depend on `seed`, so an ensemble shares it."""
    every_epochs: PositiveInt | None = None
    """Epochs between scores, besides the last one's. A score embeds the training set, which can take half an epoch.
    Unset: 5, or 1 for up to 256 images and with `keep_best` or `early_stop_epochs`."""
    keep_best: bool = False
    """Finish with the weights that had the best score, not the last ones."""
    early_stop_epochs: PositiveInt | None = None
    """Finish once so many epochs have brought no better score. It implies `keep_best`."""

    @property
    def selects_best(self) -> bool:
        return self.keep_best or self.early_stop_epochs is not None


class PseudoLabels(Settings):
    records: str | None = None
    """Records of further images to train on."""
    table: str | None = None
    """The ids and labels to take from them, as `identify --confident` writes."""


class Teacher(Settings):
    embeddings: str | None = None
    """Vectors of the training images for the model to imitate, such as an ensemble's. They are joined by id."""
    weight: PositiveFloat = 1.0
    """The weight of the cosine distance to those vectors, in units of `head.scale`."""


class Optimisation(Settings):
    """What training a CNN and training the fusion MLP share."""

    epochs: NonNegativeInt = 10
    """Passes over the training images. With 0, `train` only fits the projection."""
    batch_size: PositiveInt = 64
    """Images in one forward pass, over all replicas. Unless given, `train` takes at least 16 a replica."""
    accum_steps: PositiveInt = 1
    """Forward passes averaged into one update."""
    micro_batches: PositiveInt | None = None
    """Pieces that a forward pass is cut into, to fit in memory. Unset: as few as fit."""
    rematerialise: bool | None = None
    """Compute each block again in the backward pass, for far less memory and a third more time. Unset: if needed."""
    images_per_class: Annotated[int, Field(ge=2)] | None = None
    """Fill each batch with so many images of each of some classes, every class equally often.
    Unset: every image once an epoch, or 2 a class for `contrastive`."""
    seed: Annotated[int, Field(ge=0, lt=2**20)] = 0
    """Decides initial weights, order and augmentation."""
    learning_rate: PositiveFloat = 1.5e-3
    """AdamW's peak rate. It warms up, then decays along a cosine."""
    warmup_share: Annotated[float, Field(ge=0, lt=1)] = 0.1
    """Share of the run spent warming up."""
    weight_decay: NonNegativeFloat = 0.01
    """AdamW's decay, for kernels and centres."""
    clip_norm: PositiveFloat | None = 10.0
    """The largest global gradient norm."""
    ema_momentum: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """Above 0, keep a moving average of weights and batch-norm statistics, and embed with that."""
    head: Head = Head()
    validation: Validation = Validation()
    precision: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """`auto` takes bfloat16 where the device has it, and float16 on a T4 or V100. The head is always float32."""
    checkpoint_steps: PositiveInt = 1000
    """Updates between checkpoints. Each epoch also ends with one."""
    steps_per_call: PositiveInt | None = None
    """Updates in one call to the device. Unset: 1 on a CPU, else up to 8, as far as their inputs fit in 128 MiB."""
    time_limit_hours: PositiveFloat | None = None
    """Save and stop after this long. The same command carries on."""
    epoch_limit: PositiveInt | None = None
    """Score, save and stop after this epoch of `epochs`. With a higher limit or none, the same command carries on."""


class TrainConfig(Optimisation):
    backbone: str = "dinov2-s"
    """A [short name](backbones.md), `timm/NAME`, or a checkpoint's directory. Unset: it follows `weights`."""
    weights: str = "pretrained"
    """`pretrained`, `none`, a Hugging Face name, a timm safetensors file, or another run."""
    image_size: ImageSize = 224
    """Side of the square that images are resized to, or `[HEIGHT,WIDTH]`."""
    fit: Literal["squeeze", "pad"] = "squeeze"
    """`pad` keeps an image's aspect ratio, with grey borders."""
    early_image_sizes: list[ImageSize] = []
    """Sizes to train at before `image_size`; all share the epochs evenly."""
    pooling: str | None = None
    """One that the backbone offers. Unset: the one that it was pretrained for."""
    frozen_blocks: NonNegativeInt = 0
    """So many of the backbone's first blocks, and its stem, are not trained. They cost no backward pass."""
    fixed_batch_norm: bool | None = None
    """Batch norms keep the statistics that they start with, and ignore each batch's. Unset: if blocks are frozen."""
    backbone_rate_factor: NonNegativeFloat = 1.0
    """The last block's learning rate over `learning_rate`."""
    layer_decay: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Each block's learning rate over the next one's."""
    drop_path: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """For transformers and ConvNeXt: the chance that an image skips a branch of the last block."""
    patch_dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """For vision transformers: the share of each image's patches that training omits. See [Results](results.md)."""
    embedding_size: PositiveInt = 512
    """Width of the vectors."""
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """Dropout before the projection."""
    warm_start: bool = True
    """Fit the projection and the class centres to the pretrained features before the first update."""
    refit_projection: bool = True
    """Fit the projection again after the last update, which serves new classes and new conditions better."""
    projection_shrinkage: PositiveFloat = 1.0
    """The larger, the less the fitted projection plays down what varies within a class."""
    projection_least_images: PositiveInt | None = None
    """With fewer images, the projection is not fitted. Unset: twice `embedding_size`."""
    crops: dict[str, NonNegativeFloat] = {}
    """Each crop source's share of the reads; `whole` is the image itself. Unset: the whole image."""
    image_cache_gib: NonNegativeFloat = 16.0
    """Disk space for decoded images, which then are decoded only once. If they need more, none are kept."""
    augment: Augment = Augment()
    second_head: SecondHead = SecondHead()
    pseudo_labels: PseudoLabels = PseudoLabels()
    teacher: Teacher = Teacher()
    features: dict[str, str] = {}
    """For another tool's TFRecords: the names of the `image`, `id` and `label` features, where unusual."""

    @pydantic.field_validator("crops")
    @classmethod
    def _validate_crop_weights(cls, crops: dict[str, float]) -> dict[str, float]:
        if crops and not sum(crops.values()):
            raise ValueError("some source needs a share above 0")
        return crops

    @property
    def has_frozen_batch_norm(self) -> bool:
        return bool(self.frozen_blocks) if self.fixed_batch_norm is None else self.fixed_batch_norm

    @property
    def training_crops(self) -> list[str]:
        return sorted(name for name, weight in self.crops.items() if weight) or [WHOLE_IMAGE_CROP]

    @property
    def main_crop(self) -> str:
        return max(self.crops, key=lambda name: self.crops[name], default=WHOLE_IMAGE_CROP)


class FuseConfig(Optimisation):
    epochs: PositiveInt = 40
    batch_size: PositiveInt = 256
    learning_rate: PositiveFloat = 1e-3
    weight_decay: NonNegativeFloat = 1e-4
    head: Head = Head(kind="arcface")
    embedding_size: PositiveInt = 1024
    """Width of the fused vectors."""
    residual: bool = True
    """Add the MLP to a linear map that is fitted in closed form. `false` trains the MLP alone, as published."""
    input_dropout: Annotated[float, Field(ge=0, lt=1)] = 0.15
    """Dropout on the joined vectors."""
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.5
    """Dropout before the head."""


OPERATIONAL_KEYS = (
    "checkpoint_steps",
    "image_cache_gib",
    "steps_per_call",
    "time_limit_hours",
    "epoch_limit",
    "micro_batches",
    "rematerialise",
    "head.sharded",
    "validation.every_epochs",
)
"""Settings that follow the machine and leave the job the same, and so may change when a run resumes."""

SomeSettings = TypeVar("SomeSettings", bound=Settings)


def load_settings(kind: type[SomeSettings], *layers: Mapping[str, Any]) -> SomeSettings:
    """Settings from layers of nested or dotted keys. Later layers win."""
    defaults = {
        name: field.default.model_dump()
        for name, field in kind.model_fields.items()
        if isinstance(field.default, Settings)
    }
    try:
        return kind.model_validate(merge_settings(defaults, *layers))
    except pydantic.ValidationError as error:
        fault = error.errors()[0]
        path = [str(part) for part in fault["loc"] if part != "constrained-int"]  # A union names its branch.
        if fault["type"] == "extra_forbidden":
            raise _make_unknown_key_error(kind, path, fault["input"]) from None
        given = "" if fault["type"] == "missing" else f"={fault['input']!r:.80}"
        raise InputError(f"{'.'.join(path)}{given}: {fault['msg']}.") from None


def _make_unknown_key_error(kind: type[Settings], path: list[str], value: Any) -> InputError:
    def iter_keys(settings: type[Settings], prefix: str) -> Iterable[str]:
        for name, field in settings.model_fields.items():
            yield prefix + name
            if isinstance(field.default, Settings):
                yield from iter_keys(type(field.default), f"{prefix}{name}.")

    key = next(iter(flatten_settings({".".join(path): value})), ".".join(path))
    in_section = [known for known in iter_keys(kind, "") if known.endswith(f".{key}")]
    return (
        InputError(f"Unknown key {key!r}. Did you mean {in_section[0]!r}?")
        if in_section
        else make_unknown_name_error("key", key, iter_keys(kind, ""))
    )


def merge_settings(*layers: Mapping[str, Any]) -> dict[str, Any]:
    merged: dict[str, Any] = {}
    for layer in layers:
        for key, value in layer.items():
            name, _, rest = str(key).partition(".")
            if rest:
                value = {rest: value}
            if isinstance(value, Mapping):
                earlier = merged.get(name)
                value = merge_settings(earlier if isinstance(earlier, dict) and value else {}, value)
            merged[name] = storage.to_absolute_path(value) if hasattr(value, "__fspath__") else value
    return merged


def flatten_settings(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat = {}
    for key, value in values.items():
        flat.update(
            flatten_settings(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {f"{prefix}{key}": value}
        )
    return flat


def read_yaml(path: storage.PathLike) -> dict[str, Any]:
    if not storage.exists(path) or storage.is_directory(path):
        raise InputError(f"{path}: no such file.")
    if storage.get_file_size(path) > MAX_YAML_BYTES:
        raise InputError(f"{path}: larger than the {MAX_YAML_BYTES // 2**10} KiB limit for YAML.")
    values = parse_yaml(storage.read_bytes(path), os.fspath(path))
    if not isinstance(values, dict | None):
        raise InputError(f"{path}: expected lines of `key: value`.")
    return values or {}


def parse_yaml(text: bytes | str, where: str) -> Any:
    try:
        _check_nodes(yaml.compose(text, yaml.SafeLoader), where)
        return yaml.safe_load(text)
    except InputError:
        raise
    except (yaml.YAMLError, RecursionError, ValueError, LookupError, AttributeError) as error:
        raise InputError(f"{where}: not valid YAML: {' '.join(str(error).split())[:300]}") from None


def _check_nodes(root: yaml.Node | None, where: str) -> None:
    """Aliases can make a small file huge, and YAML lets a repeated key win in silence."""
    waiting, seen = [root], 0
    while waiting:
        node = waiting.pop()
        if isinstance(node, yaml.MappingNode):
            keys = [key.value for key, _ in node.value if isinstance(key, yaml.ScalarNode)]
            if len(set(keys)) < len(keys):
                raise InputError(f"{where}: the key {max(keys, key=keys.count)!r} appears twice.")
            waiting += [part for pair in node.value for part in pair]
        elif isinstance(node, yaml.SequenceNode):
            waiting += node.value
        seen += 1
        if seen + len(waiting) > MAX_YAML_VALUES:
            raise InputError(f"{where}: expands to more than {MAX_YAML_VALUES:,} values.")


def parse_overrides(arguments: Iterable[str]) -> dict[str, Any]:
    """`key=value` arguments. A plain value stays text until its setting's type reads it."""
    return {
        key: parse_yaml(value, key) if value.startswith(("[", "{")) or value == "null" else value
        for key, value in parse_pairs(arguments).items()
    }


def parse_pairs(arguments: Iterable[str]) -> dict[str, str]:
    pairs = {}
    for argument in arguments:
        key, equals, value = argument.partition("=")
        if not key or not equals:
            raise InputError(f"Expected key=value, not {argument!r}.")
        pairs[key] = value
    return pairs
