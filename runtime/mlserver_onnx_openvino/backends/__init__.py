"""What a handle calls: a model in this process, or in others."""
