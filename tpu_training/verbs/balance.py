"""The `balance` verb."""

from dataclasses import dataclass

from tfrecords_tools.common import storage
from tfrecords_tools.common.arguments import check_argument_types
from tfrecords_tools.common.errors import InputError
from tfrecords_tools.common.output_files import OutputFile
from tfrecords_tools.common.path_like import PathLikeResult
from tpu_training.formats.submissions import PREDICTIONS_FILE_KIND, RETRIEVAL_HEADER, Submission, write_submission
from tpu_training.identification.balancing import balance_predictions


@dataclass(repr=False)
class BalanceResult(PathLikeResult):
    path: str
    rows: int
    swapped: int

    def __repr__(self) -> str:
        return f"{self.path}: ranks 1 and 2 swapped in {self.swapped:,} of {self.rows:,} rows"


@check_argument_types
def balance(csv: storage.PathLike, out: storage.PathLike) -> BalanceResult:
    """Promotes a second choice that is first nowhere, over `new_individual` or a label that is first in many rows."""
    output = OutputFile(out, PREDICTIONS_FILE_KIND, [csv])
    submission = Submission.read(csv)
    if submission.header == RETRIEVAL_HEADER:
        raise InputError(f"{csv}: balancing needs an identification submission, with a predictions column.")
    lists = [ranked.split() for ranked in submission.rankings.values()]
    swapped = balance_predictions(lists)
    write_submission(output, submission.header, submission.rankings, lists)
    return BalanceResult(storage.to_absolute_path(out), len(lists), swapped)
