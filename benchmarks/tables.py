"""Prints results as Markdown."""


def cell(value):
    return "fails" if value is None else value if isinstance(value, str) else f"{value:,.0f}"


def table(columns, rows):
    for row in (columns, ["---"] * len(columns), *rows):
        print("|", " | ".join(map(cell, [*row, *[""] * (len(columns) - len(row))])), "|")
    print(flush=True)
