"""Text from requests and peers stays text, in logs and on terminals."""

from rich.filesize import decimal


def printable(text: str) -> str:
    """Spells out line breaks, escape codes and every other character that is not printable."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def rate(bytes_per_second: float) -> str:
    return f"{decimal(round(bytes_per_second))}/s"
