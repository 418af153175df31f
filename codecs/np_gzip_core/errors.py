"""Why a payload was refused."""


class FormatError(ValueError):
    """The payload is not what its description says."""


class LimitError(FormatError):
    """The payload would decode to more than the size limit."""
