"""Names for the moments between durable steps."""


def reach(name: str) -> None:
    """Do nothing. The crash tests replace this function, and kill the process at each call in turn."""
