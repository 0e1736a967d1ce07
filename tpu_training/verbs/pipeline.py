"""The `pipeline` verb."""

from typing import Any

import tpu_training
from tfrecords_tools.common import storage
from tfrecords_tools.common.arguments import check_argument_types
from tpu_training.pipelines.pipeline import Outcome, run_recipe
from tpu_training.pipelines.recipe import load_recipe
from tpu_training.pipelines.steps import Verbs


@check_argument_types
def pipeline(
    recipe: storage.PathLike, out: storage.PathLike, continue_from: storage.PathLike | None = None, **settings: Any
) -> Outcome:
    """Runs a recipe: a YAML file, `landmark`, `happywhale` or `season`. A step is redone only if its inputs changed.

    Args:
        continue_from: An earlier, read-only `out` of this job, whose runs are carried on.
        settings: Overrides for the recipe. A training setting applies to every model.
    """
    verbs = Verbs(*(getattr(tpu_training, name) for name in Verbs._fields))
    return run_recipe(verbs, load_recipe(recipe, settings)[0], out, continue_from)
