"""What the schemas of one request may take. The times are CPU time."""

MOST_CHARACTERS = 1 << 18
MEMORY_BYTES = 128 << 20
COMPILE_SECONDS = 2
# Other sequences wait for each token's mask. One mask may take the first time, and on
# average they may take the second. A usual one takes under a millisecond.
STEP_SECONDS = 0.25
SECONDS_PER_TOKEN = 0.02
