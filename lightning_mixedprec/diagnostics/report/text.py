"""Tables for a terminal."""

from collections.abc import Collection, Sequence


def printable(text: str) -> str:
    """With control characters spelled out, so that a name cannot steer the terminal."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def table(rows: Sequence[Sequence[str]], right: Collection[int] = ()) -> str:
    """Aligned columns. Those whose index is in `right` hold numbers."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    aligned = [
        [
            cell.rjust(width) if at in right else cell.ljust(width)
            for at, (cell, width) in enumerate(zip(row, widths, strict=True))
        ]
        for row in cells
    ]
    return "\n".join("  ".join(row).rstrip() for row in aligned)


def percent(share: float) -> str:
    return f"{share:.0%}" if share >= 0.0995 or share == 0 else f"{share:.1%}" if share >= 0.0005 else "<0.1%"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def starred(path: str) -> str:
    """With a star for each layer's number, so that like layers share a name."""
    return ".".join("*" if segment.isdigit() else segment for segment in path.split("."))
