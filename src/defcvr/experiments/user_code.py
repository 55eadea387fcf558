"""Finds the source of a user's own classes without importing it, which would import torch."""

import ast
import site
import sysconfig
from collections.abc import Iterable, Iterator
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from defcvr.errors import DefcvrError

_LIBRARIES = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())


def files(targets: Iterable[str]) -> list[Path]:
    """The modules of these import paths and all that they import, less defcvr and libraries."""
    found: list[Path] = []
    pending = [target.replace(":", ".") for target in sorted(targets)]
    while pending:
        for file, package in _modules(pending.pop()):
            if file not in found:
                found.append(file)
                pending += _imports(file, package)
    return found


def code(file: Path) -> str:
    """A module's text without its comments and layout."""
    return ast.unparse(_parsed(file, file.read_bytes()))


def _modules(path: str) -> Iterator[tuple[Path, list[str]]]:
    """The file of each module along an import path such as `a.b.C`, and its package."""
    names = path.split(".")
    if not names[0].isidentifier() or names[0] in ("defcvr", "__main__"):
        return
    spec = find_spec(names[0])  # A name without dots is looked up, and nothing is imported.
    if spec is None or spec.origin in ("built-in", "frozen"):
        return
    for place in spec.submodule_search_locations or [str(spec.origin)]:
        root = Path(place).parent
        if any(map(root.is_relative_to, _LIBRARIES)):
            continue
        for end in range(1, len(names) + 1):
            stem = root.joinpath(*names[:end])
            if (stem / "__init__.py").is_file():
                yield stem / "__init__.py", names[:end]
            elif stem.with_suffix(".py").is_file():
                yield stem.with_suffix(".py"), names[: end - 1]


def _imports(file: Path, package: list[str]) -> Iterator[str]:
    """The absolute path of each name that a module imports."""
    for node in ast.walk(_parsed(file, file.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            parents = package[: len(package) + 1 - node.level] if node.level else []
            for alias in node.names:
                yield ".".join(filter(None, [*parents, node.module, alias.name]))


@cache
def _parsed(file: Path, text: bytes) -> ast.Module:
    try:
        return ast.parse(text)
    except SyntaxError as error:
        raise DefcvrError(
            f"{file} is not valid Python: {error.msg}, line {error.lineno}."
        ) from None
