"""Keeps the search codes of a gallery's prints in its table `codes`.

A row holds the codes of up to 1,024 neighbouring keys, so that a million of them are read in a
thousand pieces. Every change to the prints changes their codes in the same transaction.
"""

import sqlite3
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from fpvit.gallery import layout
from fpvit.matching.search_codes import CODE_BYTES, GROUP, WIDTH, CodeBlock, search_codes

KEYS_A_ROW = 1024
_ROWS_A_BLOCK = 16
_KEY = np.dtype("<i8")


class CodeTable:
    """Runs the queries on the table. `damaged` makes the error for a part of the file."""

    def __init__(self, link: sqlite3.Connection, damaged: Callable[[str], Exception]) -> None:
        self._run, self._damaged = link.execute, damaged

    def blocks(self, after: int = -1) -> Iterator[tuple[int, CodeBlock]]:
        """Yields the codes of the rows that follow `after`, each block with its last row."""
        rows = self._run("SELECT * FROM codes WHERE number > ? ORDER BY number", (after,))
        while some := rows.fetchmany(_ROWS_A_BLOCK):
            parts = zip(*map(self._verified, some), strict=True)
            yield some[-1][0], CodeBlock(*map(np.concatenate, parts))

    def fill(self, read: Callable[[int, int, int], tuple[np.ndarray, np.ndarray]]) -> None:
        """Stores the codes of all the prints. `read` is the gallery's `Store.vectors`."""
        vectors, keys = read(0, KEYS_A_ROW, WIDTH)
        while len(keys):
            self.add(dict(zip(keys.tolist(), vectors, strict=True)))
            vectors, keys = read(int(keys[-1]), KEYS_A_ROW, WIDTH)

    def add(self, vectors: Mapping[int, np.ndarray]) -> None:
        """Stores the codes of new prints by their keys, which are higher than all the others."""
        keys, codes = np.array(list(vectors)), search_codes(np.stack(list(vectors.values())))
        for number in np.unique(numbers := keys // KEYS_A_ROW).tolist():
            new = codes[numbers == number], keys[numbers == number]
            self._write(number, *map(np.concatenate, zip(self._read(number), new, strict=True)))

    def remove(self, keys: Sequence[int]) -> None:
        """Erases the codes of some prints."""
        for number in {key // KEYS_A_ROW for key in keys}:
            codes, own = self._read(number)
            kept = ~np.isin(own, keys)
            self._write(number, codes[kept], own[kept])

    def _read(self, number: int) -> tuple[np.ndarray, np.ndarray]:
        if row := self._run("SELECT * FROM codes WHERE number = ?", (number,)).fetchone():
            return self._verified(row).rows()
        return np.empty((0, CODE_BYTES), np.uint8), np.empty(0, np.int64)

    def _write(self, number: int, codes: np.ndarray, keys: np.ndarray) -> None:
        self._run("DELETE FROM codes WHERE number = ?", (number,))
        if len(keys):
            block = CodeBlock.of(codes, keys)
            content = block.codes.tobytes() + block.keys.astype(_KEY).tobytes()
            values = number, layout.of_blob(number, content), content
            self._run("INSERT INTO codes VALUES (?, ?, ?)", values)

    def _verified(self, row: tuple) -> CodeBlock:
        number, checksum, content = row
        if not isinstance(content, bytes) or layout.of_blob(number, content) != checksum:
            raise self._damaged("its search codes")
        count = len(content) // (CODE_BYTES + _KEY.itemsize)
        codes = np.frombuffer(content, np.uint8, count * CODE_BYTES).reshape(-1, CODE_BYTES, GROUP)
        return CodeBlock(codes, np.frombuffer(content, _KEY, count, codes.size))
