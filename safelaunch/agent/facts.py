"""Tells the supervisor which model the script really loads, and how it will train it."""


def install() -> None:
    """No hook is registered yet."""
