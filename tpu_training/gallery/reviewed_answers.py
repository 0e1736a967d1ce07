"""What a table of decisions says about a season's queries, for `identify --decisions` and `cluster --new-in`."""

import numpy as np

from tfrecords_tools.common import storage
from tfrecords_tools.common.errors import InputError
from tpu_training.data.vectors import l2_normalize
from tpu_training.formats.embeddings import Embeddings
from tpu_training.formats.gallery.log import GalleryLog
from tpu_training.formats.label_codes import encode_labels
from tpu_training.gallery.answer_names import is_automatic_name, require_same_meaning, resolve_answers
from tpu_training.gallery.decisions import DecisionTable
from tpu_training.gallery.names import NameIndex, fold_spelling, is_new_marker
from tpu_training.gallery.provenance import locate_decisions
from tpu_training.identification.candidates import NEW_INDIVIDUAL_CODE, NO_CANDIDATE
from tpu_training.identification.decision import ReviewedAnswers


def read_reviewed_answers(source: storage.PathLike, queries: Embeddings, gallery: Embeddings) -> ReviewedAnswers:
    """Names are resolved as `gallery confirm` does. Every row of `gallery` must have a label."""
    table, history = DecisionTable.read(source), GalleryLog.read(gallery.path)
    state = history.replay_entries()
    names = NameIndex(state, gallery.labels)
    decisions = [
        each
        for each in table.decisions
        if each.is_reviewed and (is_new_marker(each.answer) or names.is_name(each.answer))
    ]
    if not decisions:
        raise InputError(f"{table.path} has no reviewed answer. Put x under `reviewed` in each row that you checked.")
    named = [each for each in decisions if names.is_name(each.answer)]
    # The table may have been confirmed already, so a name that it marks as new may exist by now.
    marked_names = {fold_spelling(each.answer) for each in named if each.is_marked_new}
    resolved = resolve_answers(table, named, names, set(), marked_names)
    require_same_meaning(table, resolved, history, state)

    labels, answer_codes = encode_labels(gallery.labels, [resolved.get(each.answer, "") for each in decisions])
    answers = ReviewedAnswers(
        np.full(len(queries), NO_CANDIDATE), np.full(len(queries), NO_CANDIDATE), np.zeros(len(queries), bool)
    )
    for decision, row, code in zip(decisions, locate_decisions(table, decisions, queries), answer_codes, strict=True):
        assert row is not None
        answers.labels[row], answers.is_representative[row] = NEW_INDIVIDUAL_CODE, not decision.is_unmarked_correction
        if len(rows := np.flatnonzero(labels == code)):
            cosines = l2_normalize(gallery.vectors[rows]) @ queries.vectors[row : row + 1][0]
            answers.labels[row], answers.gallery_rows[row] = code, rows[np.argmax(cosines)]
    return answers


def select_images_called_new(source: storage.PathLike, images: Embeddings) -> Embeddings:
    """Those whose answer is `new_individual`, or a name that some row marks as new."""
    table = DecisionTable.read(source)
    new_names = {fold_spelling(each.answer) for each in table.decisions if each.is_marked_new}
    called_new = [
        each
        for each in table.decisions
        if is_new_marker(each.answer)
        or is_automatic_name(each.answer)
        or each.is_marked_new
        or (each.answer and fold_spelling(each.answer) in new_names)
    ]
    if not called_new:
        raise InputError(f"{table.path} calls no image of {images.path} new.")
    return images.select_rows(np.unique(np.array(locate_decisions(table, called_new, images))))
