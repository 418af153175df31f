"""Counts the words in which a transcript differs from the truth."""

import re

# We may have this many more errors than the better peer: a share of the words, and
# a few more for small groups. Another cut or rounding changes about that many.
SPARE_SHARE = 0.03
SPARE_WORDS = 2
DIGITS = "zero one two three four five six seven eight nine ten"


def words_of(text):
    names = {str(number): name for number, name in enumerate(DIGITS.split())}
    words = re.findall(r"\w+", text.lower().replace("'", ""))
    return [names.get(word, word) for word in words]


def word_errors(text, truth):
    """The fewest substitutions, insertions and deletions between the two."""
    heard = words_of(text)
    row = list(range(len(heard) + 1))
    for count, word in enumerate(words_of(truth), 1):
        previous = row
        row = [count]
        for at, other in enumerate(heard):
            substituted = previous[at] + (word != other)
            row.append(min(substituted, previous[at + 1] + 1, row[-1] + 1))
    return row[-1]
