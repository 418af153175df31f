"""A model's one queue, with a batch policy for rows and one for tokens."""
