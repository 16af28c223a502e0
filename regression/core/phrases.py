"""Counts, lists and names, as messages and reports write them."""

from collections.abc import Sequence

from regression.core.masking import masked


def first(texts: Sequence[str], limit: int) -> str:
    return ", ".join(texts[:limit]) + (f" and {len(texts) - limit:,} more" if len(texts) > limit else "")


def plural(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def shortened(text: str, limit: int) -> str:
    """Secrets are masked first, since the half of one that a cut leaves would not be recognised."""
    text = text if len(text) <= limit else masked(text)
    return text if len(text) <= limit else f"{text[: limit - 3]}..."


def short(name: str) -> str:
    """In quotes. A TFLite name can list every operator that was fused, and starts with the most telling."""
    return repr(shortened(name, 60))


def printable(text: str) -> str:
    """A name from a model may hold line breaks or escape sequences."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
