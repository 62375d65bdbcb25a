"""Numbers and names, as people read them."""


def printable(text: object) -> str:
    """Spells out control characters, so that no name can move a cursor or forge a line."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in str(text))


def duration(seconds: float) -> str:
    for unit, size in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{seconds:.0f} s"


def number(value: float) -> str:
    """At least four significant digits, with no suffix."""
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def compact(value: float) -> str:
    """About four significant digits, in few characters."""
    for suffix, size, least in (("B", 1e9, 1e9), ("M", 1e6, 1e6), ("k", 1e3, 1e4)):
        if least <= abs(value) < 1e13:
            return f"{value / size:.4g}{suffix}"
    if abs(value) < 0.1:
        return f"{value:.3g}" if abs(value) >= 0.01 else f"{value:.2g}"
    return f"{value:.4g}"
