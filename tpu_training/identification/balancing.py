"""Class balancing, as published for Happywhale."""

from collections import Counter

from tfrecords_tools.common.labels import is_new_individual

MAX_TOP1_COUNT = 10


def balance_predictions(lists: list[list[str]]) -> int:
    """Swaps ranks 1 and 2 in place, and returns in how many lists. The counts are those from before any swap."""
    firsts, swapped = Counter(labels[0] for labels in lists if labels), 0
    for labels in lists:
        promotable = len(labels) > 1 and not is_new_individual(labels[1]) and not firsts[labels[1]]
        if promotable and (is_new_individual(labels[0]) or firsts[labels[0]] - 1 > MAX_TOP1_COUNT):
            labels[:2] = labels[1], labels[0]
            swapped += 1
    return swapped
