"""One file a task. `registry` lists them, and `base` says what a task provides."""
