"""The `score` verb."""

from tfrecords_tools.common.arguments import check_argument_types
from tfrecords_tools.common.tables import TableSource
from tpu_training.evaluation.solutions import Score, score_submission


@check_argument_types
def score(submission: TableSource, solution: TableSource) -> Score:
    """mAP@100 of a retrieval submission or MAP@5 of an identification one, over all rows not ignored."""
    return score_submission(submission, solution)
