"""Markdown that more than one page needs."""


def table(headings: tuple[str, ...], rows: list[tuple[str, ...]]) -> str:
    lines = [" | ".join(cell.replace("|", r"\|") for cell in row) for row in (headings, *rows)]
    heading, *body = (f"| {line} |" for line in lines)
    return "\n".join([heading, "|---" * len(headings) + "|", *body])
