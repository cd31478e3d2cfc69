"""The one exception for anything that the user can put right."""


class MambaError(ValueError):
    """Bad input or an unfit machine. The message is one line and names the cause."""
