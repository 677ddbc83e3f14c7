"""Tables as Markdown for a pull request."""

from dataclasses import replace

from fused.text.escape import escape_html, escape_markdown, markdown_block, plain
from fused.text.tables.layout import Cell, Layout, Table

# GitHub refuses a comment of more than 65,536 characters.
_MOST_FOLDED_ROWS = 250


def to_markdown(layout: Layout) -> str:
    blocks = [f"**{escape_markdown(layout.summary)}**"] if layout.summary else []
    blocks.append("; ".join(map(escape_markdown, layout.heading)))
    for table in layout.tables:
        blocks.append(
            _fold(table.folded, _abridged(table)) if table.folded else table_markdown(table)
        )
        for name in (row[0].text for row in table.rows if row[0].text in layout.details):
            items = (f"  - {escape_markdown(line)}" for line in layout.details[name].lines)
            blocks.append("\n".join([f"- **{escape_markdown(name).strip()}**", *items]))
    blocks += [escape_markdown(f"[{i}] {note}") for i, note in enumerate(layout.footnotes, 1)]
    blocks += [_fold(title, markdown_block(text)) for title, text in layout.tracebacks.items()]
    blocks += [f"<sub>{escape_markdown(note)}</sub>" for note in layout.notes]
    return "\n\n".join(filter(None, blocks)) + "\n"


def _fold(title: str, body: str) -> str:
    return f"<details>\n<summary>{escape_html(plain(title))}</summary>\n\n{body}\n\n</details>"


def _abridged(table: Table) -> str:
    left_out = len(table.rows) - _MOST_FOLDED_ROWS
    shown = table_markdown(replace(table, rows=table.rows[:_MOST_FOLDED_ROWS]))
    return f"{shown}\n\nand {left_out} more" if left_out > 0 else shown


def table_markdown(table: Table) -> str:
    lines = [
        [escape_markdown(header) for header in table.headers],
        [":--" if i in table.words else "--:" for i in range(len(table.headers))],
        *([_cell(cell) for cell in row] for row in table.rows),
    ]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _cell(cell: Cell) -> str:
    text = escape_markdown(cell.text)
    if cell.tone in ("good", "bad"):
        text = f"**{text}**"
    return f"{text} {cell.aside}".strip()
