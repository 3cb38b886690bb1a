"""The emulator's one exception."""


class Fault(Exception):
    """The kernel did something that a card would trap on or leave undefined, or that the emulator does not know."""
