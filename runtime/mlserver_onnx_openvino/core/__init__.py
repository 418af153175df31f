"""What every layer shares: errors, tensors, settings, files and logs."""
