"""A loaded model as the transports see it: admission, metrics, and its backend."""
