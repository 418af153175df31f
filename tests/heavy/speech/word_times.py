"""Compares our times of words with transformers', on recorded speech."""

import difflib

import numpy as np

TOLERANCE = 0.04
FLOOR = 0.95
# On long audio each cuts its own windows, and so hears a word in another context.
LONG_TOLERANCE = 0.2
LONG_FLOOR = 0.9


def differences(reply, reference):
    """The distances between the starts and the ends of the words that both heard."""
    ours = [(word["word"], word["start"], word["end"]) for word in reply["words"]]
    texts = ([word[0].strip() for word in words] for words in (ours, reference))
    blocks = difflib.SequenceMatcher(None, *texts, autojunk=False).get_matching_blocks()
    for own, other, size in blocks:
        for a, b in zip(ours[own : own + size], reference[other:], strict=False):
            yield from (abs(a[1] - b[1]), abs(a[2] - b[2]))


def report(title, replies, references, is_long):
    """Prints a row, and returns what is wrong."""
    found = [
        d for name in replies for d in differences(replies[name], references[name])
    ]
    near, far = (
        np.mean(np.array(found) < t + 1e-6) for t in (TOLERANCE, LONG_TOLERANCE)
    )
    print(f"| {title} | {len(found) // 2} | {near:.1%} | {far:.1%} |", flush=True)
    is_close = far >= LONG_FLOOR if is_long else near >= FLOOR
    return [] if is_close else [f"{title}: the times of words are too far off"]
