"""The routes of text-embeddings-inference, and those that `InferenceClient` calls."""
