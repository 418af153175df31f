"""Queues requests for a model's instances, and runs them in batches."""
