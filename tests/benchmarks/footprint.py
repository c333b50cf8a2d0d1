"""Counts the source lines of fpvit, and the files and functions that one comparison runs.

    python tests/benchmarks/footprint.py

It measures whichever fpvit Python imports, so PYTHONPATH can point it at another checkout.
"""

import ast
import contextlib
import inspect
import io
import runpy
import sys
import tokenize
from pathlib import Path

import fpvit

ROOT = Path(fpvit.__file__).parents[1]
FOLDERS = [ROOT / name for name in ("fpvit", "configs", "data_prep")]
PRINTS = Path(__file__).parents[1] / "released/data/prints"


def code_lines(text):
    """Counts the lines that hold more than a docstring, a comment or white space."""
    lines = set()
    for token in tokenize.generate_tokens(io.StringIO(text).readline):
        if token.type != tokenize.COMMENT and token.string.strip():
            lines.update(range(token.start[0], token.end[0] + 1))
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.Expr) and isinstance(getattr(node.value, "value", None), str):
            lines.difference_update(range(node.lineno, node.end_lineno + 1))
    return len(lines)


def functions_run_by_compare():
    """Returns the file and name of each function of fpvit that `fpvit compare A B` calls.

    Module and class bodies, lambdas and comprehensions do not count.
    """
    called = set()
    sys.argv = ["fpvit", "compare", str(PRINTS / "000001_1.png"), str(PRINTS / "000001_2.png")]
    sys.setprofile(lambda frame, event, _: called.add(frame.f_code) if event == "call" else None)
    with contextlib.suppress(SystemExit), contextlib.redirect_stdout(sys.stderr):
        runpy.run_module("fpvit", run_name="__main__")
    sys.setprofile(None)
    return {
        (Path(code.co_filename).relative_to(ROOT), code.co_qualname)
        for code in called
        if any(map(Path(code.co_filename).is_relative_to, FOLDERS))
        and code.co_flags & inspect.CO_OPTIMIZED
        and not code.co_name.startswith("<")
    }


def main():
    for folder in FOLDERS:
        texts = [file.read_text() for file in folder.rglob("*") if file.suffix in (".py", ".pyi")]
        lines, code = sum(len(text.splitlines()) for text in texts), sum(map(code_lines, texts))
        print(f"{folder.name}: {len(texts)} files, {lines:,} lines, {code:,} of them code")
    functions = functions_run_by_compare()
    # Building the parser calls one function of every command, whichever command is run.
    library = {(file, name) for file, name in functions if "cli" not in file.parts}
    for label, found in (("compare", functions), ("compare, outside fpvit/cli", library)):
        print(f"{label}: {len(found)} functions in {len({file for file, _ in found})} files")


if __name__ == "__main__":
    main()
