"""Error rates of pronunciations, each a string of space-separated phonemes such as "K AE T"."""

from collections.abc import Sequence


def phoneme_error_rate(outputs: Sequence[str], references: Sequence[str]) -> float:
    """Compute the phoneme error rate.

    Args:
        outputs: The predicted pronunciations.
        references: The true pronunciations, in the same order.

    Returns:
        The total edit distance, divided by the total number of reference phonemes.
    """
    pairs = [(output.split(), reference.split()) for output, reference in zip(outputs, references, strict=True)]
    return sum(_compute_edit_distance(*pair) for pair in pairs) / sum(len(reference) for _, reference in pairs)


def word_error_rate(outputs: Sequence[str], references: Sequence[str]) -> float:
    """Compute the word error rate.

    Args:
        outputs: The predicted pronunciations.
        references: The true pronunciations, in the same order.

    Returns:
        The fraction of outputs that differ from their reference.
    """
    return sum(output != reference for output, reference in zip(outputs, references, strict=True)) / len(references)


def _compute_edit_distance(source: Sequence[str], target: Sequence[str]) -> int:
    previous_row = list(range(len(target) + 1))
    for i, source_symbol in enumerate(source, 1):
        row = [i]
        for j, target_symbol in enumerate(target):
            row.append(min(previous_row[j] + (source_symbol != target_symbol), previous_row[j + 1] + 1, row[j] + 1))
        previous_row = row
    return previous_row[-1]
