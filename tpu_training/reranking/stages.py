"""Re-ranking stages: scored candidates in, scored candidates out. They chain, as in `expansion+local`."""

import importlib
from collections.abc import Callable, Sequence

from tfrecords_tools.common.errors import InputError, make_unknown_name_error
from tpu_training.reranking.task import SearchTask
from tpu_training.search.ranking import Ranking

RerankStage = Callable[[SearchTask, Ranking], Ranking]
RerankMethod = str | RerankStage | Sequence[str | RerankStage]

MIN_RERANK_CANDIDATES = 100
"""The minimum candidate count of the stages, so that a ranking with a small k is a prefix of a longer one."""
# Imported on use: plain kNN should not wait for SciPy.
_MODULES_BY_METHOD = {
    "auto": "auto",
    "soft-label": "soft_labels",
    "label-term": "soft_labels",
    "expansion": "expansion",
    "diffusion": "diffusion",
    "local": "local",
}
RERANK_METHODS = ("none", *_MODULES_BY_METHOD)
_METHODS_REQUIRING_LABELS = ("soft-label", "label-term")


def parse_stages(method: RerankMethod) -> list[str | RerankStage]:
    stages = method.split("+") if isinstance(method, str) else [method] if callable(method) else method
    return [stage for stage in stages if stage != "none"]


def format_method_name(method: RerankMethod) -> str:
    names = [stage if isinstance(stage, str) else getattr(stage, "__name__", "stage") for stage in parse_stages(method)]
    return "+".join(names) or "none"


def can_use_labels(method: RerankMethod) -> bool:
    return any(
        callable(stage) or stage in ("auto", "local", *_METHODS_REQUIRING_LABELS) for stage in parse_stages(method)
    )


def validate_rerank_method(method: RerankMethod, has_labels: bool = True) -> None:
    for stage in parse_stages(method):
        if isinstance(stage, str) and stage not in RERANK_METHODS:
            raise make_unknown_name_error("rerank method", stage, RERANK_METHODS)
        if stage in _METHODS_REQUIRING_LABELS and not has_labels:
            raise InputError(f"--rerank {stage} needs labelled embeddings: pass --train.")


def search_and_rerank(task: SearchTask, method: RerankMethod, k: int) -> Ranking:
    """Returns each query's best `k` index rows after the stages of `method`."""
    stages = parse_stages(method)
    return apply_stages(task, stages, task.search_knn(max(k, MIN_RERANK_CANDIDATES) if stages else k)).truncate(k)


def apply_stages(task: SearchTask, method: RerankMethod, ranking: Ranking) -> Ranking:
    for stage in parse_stages(method):
        if isinstance(stage, str):
            module = importlib.import_module(f"{__package__}.{_MODULES_BY_METHOD[stage]}")
            ranking = getattr(module, "rerank_" + stage.replace("-", "_"))(task, ranking)
        else:
            ranking = stage(task, ranking)
    return ranking
