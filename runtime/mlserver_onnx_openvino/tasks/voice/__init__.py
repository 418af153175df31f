"""The parts of `text_to_speech`, from a text to the phonemes of its sentences."""
