"""The parts of tools/chaos.py."""


class Violation(Exception):
    """The trainer broke one of its promises."""


def require(holds: object, complaint: str) -> None:
    if not holds:
        raise Violation(complaint)
