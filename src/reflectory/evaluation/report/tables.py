"""Tables as Markdown, in which a user's text stays text."""


def markdown(heads: list[str], rows: list[list[str]]) -> str:
    def line(cells: list[str]) -> str:
        plain = (" ".join(c.split()).replace("|", "\\|").replace("<", "&lt;") for c in cells)
        return f"| {' | '.join(plain)} |"

    return "\n".join([line(heads), "|---" * len(heads) + "|", *map(line, rows)])
