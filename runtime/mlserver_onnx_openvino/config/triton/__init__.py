"""A model folder in the form of Triton Inference Server: its `config.pbtxt`."""
