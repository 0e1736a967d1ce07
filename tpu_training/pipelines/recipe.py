"""Recipes: a whole job, from images to a submission, as one YAML file."""

import os
from collections.abc import Mapping
from importlib import resources
from typing import Annotated, Any, Literal

from pydantic import Field

from tfrecords_tools.common import storage
from tfrecords_tools.common.errors import InputError, make_unknown_name_error
from tfrecords_tools.images.boxes import SUBJECT_CROP, WHOLE_IMAGE_CROP
from tfrecords_tools.sources.external_tfrecords import is_tfrecords
from tfrecords_tools.sources.options import SourceOptions
from tpu_training import config
from tpu_training.config import FuseConfig, PositiveFloat, PositiveInt, Settings, TrainConfig, UnitInterval
from tpu_training.reranking.stages import validate_rerank_method

BUILTIN_RECIPES = ("landmark", "happywhale", "season")


class ImageSetConfig(Settings, SourceOptions):
    """A set's `source`, with every field of `SourceOptions`."""

    source: str
    labels: str | None = None


class EmbedConfig(Settings):
    scale: PositiveFloat | list[PositiveFloat] = 1.0
    """Inference size over training size. Several are averaged."""
    flip: bool = False
    """Average each image with its mirror."""
    local: bool = False
    """Store local features, and match them."""


class SearchConfig(Settings):
    k: PositiveInt = 100
    """Matches a query."""
    rerank: str = "auto"
    """As `search --rerank`."""


class IdentifyConfig(Settings):
    threshold: float | None = None
    """As `identify --threshold`. With neither this nor `new_share`, the most probable answer comes first."""
    new_share: UnitInterval | None = None
    """As `identify --new-share`."""
    centre_weight: UnitInterval = 0.0
    """As `identify --centre-weight`."""
    review: bool = False
    """Also write `answers.csv` and `review.html`, as `identify --sheet` and `--review` do."""
    group: str | None = None
    """As `identify --group`."""
    balance: bool | Literal["auto"] = False
    """Apply `balance` to the submission. `auto` does so only if it raises the score of the held-out images."""
    pseudo_share: UnitInterval = 0.0
    """Above 0, this share of the queries, the surest, joins the training images for a second round."""


class Recipe(Settings):
    task: Literal["retrieval", "identification"] = "retrieval"
    """Whether the job ends in `search` or in `identify`."""
    data: str = "."
    """The directory that the paths in `sets` and `solution` start from."""
    sets: dict[Literal["train", "query", "index", "reference"], ImageSetConfig | None] = {}
    """`source`, and any option of `records` for reading it, for `train`, `query`
    and, in retrieval, `index`. A `reference` set takes `train`'s place as the labelled set or gallery.
    Without a `train` set, the models' backbones are used as they are."""
    max_side: PositiveInt | None = None
    """As `records --max-side`."""
    skip_bad: bool = False
    """As `records --skip-bad`."""
    train: dict[str, Any] = {}
    """Training settings that all models share."""
    models: dict[str, dict[str, Any] | None] = {"model": {}}
    """Each model's own training settings, by name; `null` leaves one out."""
    folds: Annotated[int, Field(ge=2)] | None = None
    """Cross-validation: train every model once for each of so many folds, and join them all."""
    embed: EmbedConfig = EmbedConfig()
    concat_weights: dict[str, PositiveFloat] = {}
    """Each model's weight in the concatenation; 1 unless given."""
    fuse: dict[str, Any] | None = None
    """Settings for the fusion MLP (`{}` for its defaults), which then replaces concatenation."""
    search: SearchConfig = SearchConfig()
    identify: IdentifyConfig = IdentifyConfig()
    solution: str | None = None
    """A solution file to score the submission against."""

    def get_model_settings(self, model: str) -> dict[str, Any]:
        """What was given for a model, once the recipe is loaded. Defaults are left out."""
        return self.models[model] or {}

    @property
    def labelled_set(self) -> str | None:
        """The gallery, or the set whose labels vote in re-ranking."""
        return "reference" if self.sets.get("reference") else "train" if self.sets.get("train") else None

    def get_records_options(self, source: ImageSetConfig) -> dict[str, Any]:
        """The arguments of `records` for one set."""
        options = source.model_dump(exclude_unset=True)
        paths = {name: self.resolve_path(options[name]) for name in ("source", "images", "labels") if options.get(name)}
        boxes = {crop: self.resolve_path(str(path)) for crop, path in (source.boxes or {}).items()}
        shared = {} if is_tfrecords(source.source) else {"max_side": self.max_side, "skip_bad": self.skip_bad}
        return {**options, **paths, "boxes": boxes, **shared}

    def resolve_path(self, name: str) -> str:
        return name if storage.is_remote(name) or name.startswith("tfds:") else storage.join_path(self.data, name)


def load_recipe(recipe: storage.PathLike, overrides: Mapping[str, Any]) -> tuple[Recipe, dict[str, TrainConfig]]:
    """A checked recipe and its models' settings. A training setting among `overrides` applies to every model."""
    given = config.merge_settings(overrides)
    bare = {key: given.pop(key) for key in list(given) if key in TrainConfig.model_fields}
    loaded = config.load_settings(Recipe, config.read_yaml(_resolve_recipe_path(os.fspath(recipe))), given)
    for_all = config.merge_settings(given.get("train") or {}, bare)
    models = {}
    for name, own in loaded.models.items():
        if not name.replace("-", "").replace("_", "").isalnum():
            raise InputError(f"The model name {name!r} names a directory: use letters, digits, - and _.")
        if own is not None:
            try:
                loaded.models[name] = config.merge_settings(
                    loaded.train, own, for_all, given.get("models", {}).get(name) or {}
                )
                models[name] = config.load_settings(TrainConfig, loaded.get_model_settings(name))
            except InputError as error:
                raise InputError(f"Model {name}: {error}") from None
    _validate_recipe(loaded, models)
    return loaded, models


def _validate_recipe(recipe: Recipe, models: dict[str, TrainConfig]) -> None:
    """A mistake in the last step must not wait for the first to finish."""
    if not models:
        raise InputError("The recipe has no models.")
    required = ["query"] + (["index"] if recipe.task == "retrieval" else [] if recipe.labelled_set else ["train"])
    for name in required + ["train"] * bool(recipe.folds or recipe.fuse is not None or recipe.identify.pseudo_share):
        if name not in {name for name, source in recipe.sets.items() if source}:
            raise InputError(f"The recipe needs sets.{name}.source.")
    if recipe.folds and recipe.fuse is not None:
        raise InputError(
            "With folds, some model has trained on every image, so fuse could not be validated. Set only one."
        )
    for name in recipe.concat_weights.keys() - recipe.models.keys():
        raise make_unknown_name_error("model in concat_weights", name, recipe.models)
    for set_name, source in recipe.sets.items():
        for name, model in models.items():
            needed = set(model.crops) if set_name == "train" else {model.main_crop}
            if (
                source
                and (absent := needed - {WHOLE_IMAGE_CROP, SUBJECT_CROP, *(source.boxes or ())})
                and not is_tfrecords(source.source)
            ):
                raise InputError(
                    f"Model {name} uses {min(absent)} crops, so the recipe needs sets.{set_name}.boxes.{min(absent)}."
                )
    if recipe.identify.threshold is not None and recipe.identify.new_share is not None:
        raise InputError("Set identify.threshold or identify.new_share, not both.")
    if recipe.solution and not storage.exists(recipe.resolve_path(recipe.solution)):
        raise InputError(f"solution: {recipe.resolve_path(recipe.solution)}: no such file.")
    config.load_settings(FuseConfig, recipe.fuse or {})
    validate_rerank_method(recipe.search.rerank, has_labels=recipe.labelled_set is not None)


def _resolve_recipe_path(recipe: str) -> str:
    name = storage.get_base_name(recipe).removesuffix(".yaml")
    is_published = name in BUILTIN_RECIPES and os.path.dirname(recipe) in ("", "recipes")
    if is_published and (storage.is_directory(recipe) or not storage.exists(recipe)):
        return str(resources.files(__package__) / "recipes" / f"{name}.yaml")
    return recipe
