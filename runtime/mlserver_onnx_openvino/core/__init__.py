"""What every layer shares: errors, tensors, requests, logs, threads and processes."""
