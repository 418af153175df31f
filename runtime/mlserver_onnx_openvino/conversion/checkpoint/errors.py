"""The error for a checkpoint that another exporter may still understand."""

from ...core.errors import LoadError


class Unsupported(LoadError):
    """The message names the key of the config, or the weight, that is not known."""
