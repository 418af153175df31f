"""What only Triton's clients ask of a server, for both transports."""
