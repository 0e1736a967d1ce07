"""The objectives by the name that `head.kind` gives."""

from collections.abc import Callable

from tfrecords_tools.common.errors import make_unknown_name_error
from tpu_training.models.objectives.base import Objective, TrainingTask
from tpu_training.models.objectives.margin import MarginObjective
from tpu_training.models.objectives.pairs import ContrastiveObjective

OBJECTIVES: dict[str, Callable[[TrainingTask], Objective]] = {
    "curricularface": MarginObjective,
    "arcface": MarginObjective,
    "contrastive": ContrastiveObjective,
}


def register_objective(kind: type[Objective]) -> str:
    """Makes it known to this process, and returns its name."""
    OBJECTIVES[kind.__name__] = kind
    return kind.__name__


def make_objective(task: TrainingTask) -> Objective:
    kind = task.config.head.kind
    if kind not in OBJECTIVES:
        raise make_unknown_name_error("head.kind", kind, OBJECTIVES, "One of your own must be passed as objective=.")
    return OBJECTIVES[kind](task)
