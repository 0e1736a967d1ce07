"""Image retrieval and re-identification on TPUs. Each command-line verb is a function here."""

import importlib
import sys
from types import ModuleType
from typing import Any

from tfrecords_tools.common import messages  # noqa: F401  It sets up the logger, so that a program can adjust it.
from tfrecords_tools.common.errors import InputError
from tpu_training.engines import host

__version__ = "0.2.0"

host.prepare_environment()

_VERBS = (
    "adapt", "balance", "cluster", "concat", "demo", "doctor", "embed", "evaluate", "export", "fuse", "gallery",
    "identify", "index", "pipeline", "records", "report", "score", "search", "sweep", "train",
)  # fmt: skip
# Loaded on first use, so that a light verb never waits for TensorFlow.
_MODULES_BY_EXPORT = {
    **{verb: f"verbs.{verb}" for verb in _VERBS},
    "ArcFace": "models.heads",
    "Backbone": "models.backbones.description",
    "CurricularFace": "models.heads",
    "Embeddings": "formats.embeddings",
    "Gallery": "gallery.lookup",
    "GeM": "models.pooling",
    "GradientAccumulator": "training.accumulation",
    "Objective": "models.objectives",
    "register_backbone": "models.backbones",
    "save_embeddings": "formats.embeddings_writer",
    "Scored": "search.ranking",
    "Run": "verbs.trained_run",
}
_CLASS_NAMES = {"Scored": "Ranking"}
"""Public names that differ from the names of their classes."""
__all__ = ["InputError", *_MODULES_BY_EXPORT]


def __getattr__(name: str) -> Any:
    if name not in _MODULES_BY_EXPORT:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES_BY_EXPORT[name]}"), _CLASS_NAMES.get(name, name))


class _Package(ModuleType):
    def __setattr__(self, name: str, value: Any) -> None:
        # Python binds a subpackage here as it imports it, which would hide the verb of the same name.
        if name not in _VERBS or not isinstance(value, ModuleType):
            super().__setattr__(name, value)


sys.modules[__name__].__class__ = _Package


def __dir__() -> list[str]:
    return __all__
