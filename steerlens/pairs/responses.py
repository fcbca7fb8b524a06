"""Join a table's prompts to its responses."""

import re
from collections.abc import Collection, Iterable, Sequence

from steerlens.pairs.lists import PROMPT
from steerlens.pairs.table import Cell, Row, Table, column_key

_LETTER_ANSWER = re.compile(r"\s*\([A-Za-z]\)\s*")


def find_prompts(table: Table, rows: Sequence[Row], taken: Collection[int]) -> list[str] | None:
    """Each row's prompt, if a column other than the `taken` ones holds any."""
    used = {column_key(table.columns[index]) for index in taken}
    names = tuple(name for name in PROMPT if name not in used)
    column = table.find(names, "Keep one as the prompt, and rename the others.")
    if column is None or not any(row.cells[column] for row in rows):
        return None
    return [table.cell(row, column).text for row in rows]


def full_texts(prompts: Sequence[str] | None, *sides: list[Cell]) -> list[list[Cell]]:
    """Put each prompt before its responses, unless the file already holds full texts."""
    if prompts is None:
        return list(sides)
    rows = [list(zip(prompts, side, strict=True)) for side in sides]
    if all(_continues(cell.text, prompt) for side in rows for prompt, cell in side):
        return list(sides)
    return [[Cell(cell.place, _join(prompt, cell.text)) for prompt, cell in side] for side in rows]


def unread_suffix(responses: Iterable[str]) -> str:
    """The closing bracket, if it only ever ends answers like "(A)", whose letter is what counts."""
    bracketed = [response for response in responses if response.rstrip().endswith(")")]
    return ")" if bracketed and all(map(_LETTER_ANSWER.fullmatch, bracketed)) else ""


def _continues(text: str, prompt: str) -> bool:
    return text.startswith(prompt) and bool(text[len(prompt) :].strip())


def _join(prompt: str, response: str) -> str:
    if _LETTER_ANSWER.fullmatch(response):
        response = response.rstrip()
    spaced = prompt[-1].isspace() or response[0].isspace()
    return prompt + response if spaced else f"{prompt} {response}"
