"""Limits on the schemas of one request. The times are CPU time."""

MAX_CHARACTERS = 1 << 18
MEMORY_BYTES = 128 << 20
COMPILE_SECONDS = 2
# Other sequences wait for each token's mask. One mask may take `STEP_SECONDS`, and the
# average is limited to `SECONDS_PER_TOKEN`. A typical mask takes under a millisecond.
STEP_SECONDS = 0.25
SECONDS_PER_TOKEN = 0.02
