"""`pull`: from a name on the Hugging Face hub to a folder that serves."""
