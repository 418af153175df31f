"""`serve`: `mlserver start` for names, folders and files, with the right settings."""
