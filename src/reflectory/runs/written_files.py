"""Telling from a user's source which of the files that it names it can only read."""

import ast
import re
from collections.abc import Collection, Iterable, Sequence

DATA_SUFFIXES = (".json", ".jsonl", ".yaml", ".yml", ".toml", ".csv", ".tsv", ".txt", ".md")
_WRITES = re.compile(r"write_\w+|(safe_)?dump|save\w*|to_(csv|json)|\w*FileHandler|basicConfig")
_READS = re.compile(r"read_\w+|open")


def identifier(node: ast.AST) -> str:
    """The name of a variable, an attribute or an import. It is empty for any other node."""
    match node:
        case ast.Name(name) | ast.Attribute(attr=name) | ast.alias(name):
            return name
    return ""


def only_reads(names: Collection[str], constants: Iterable[object]) -> bool:
    """For code whose source is not at hand, by the names and the constants that it uses."""
    opens_to_write = "open" in names and any(map(_is_mode_of_writing, constants))
    writes = opens_to_write or any(map(_WRITES.fullmatch, names))
    return not writes and any(map(_READS.fullmatch, names))


def unwritten_texts(nodes: Sequence[ast.AST]) -> set[object]:
    """All the constants of code that writes nothing, and else those that only serve to read."""
    constants = [node for node in nodes if isinstance(node, ast.Constant)]
    calls = [node for node in nodes if isinstance(node, ast.Call)]
    if not any(_WRITES.fullmatch(identifier(node)) or _opens_to_write(node) for node in nodes):
        return {constant.value for constant in constants}
    reads = (c for c in calls if _READS.fullmatch(identifier(c.func)) and not _opens_to_write(c))
    reading = {part for call in reads for part in ast.walk(call)}
    uses = (n for n in nodes if isinstance(getattr(n, "ctx", None), ast.Load) and n not in reading)
    read_by = set(map(identifier, reading)) - set(map(identifier, uses))
    for node in nodes:
        match node:  # as in `TABLE = "words.json"`
            case ast.Assign([ast.Name(name)], value) if name in read_by:
                reading.update(ast.walk(value))
    others = {constant.value for constant in constants if constant not in reading}
    return {constant.value for constant in constants if constant.value not in others}


def _opens_to_write(node: ast.AST) -> bool:
    if not isinstance(node, ast.Call) or identifier(node.func) != "open":
        return False
    modes = [given.value for given in node.keywords if given.arg == "mode"] + node.args[1:2]
    if any(not isinstance(mode, ast.Constant) for mode in modes):
        return True  # for all that the source says
    return any(_is_mode_of_writing(getattr(part, "value", None)) for part in ast.walk(node))


def _is_mode_of_writing(text: object) -> bool:
    return isinstance(text, str) and set(text) <= set("rwaxbt+") and bool(set(text) & set("wax+"))
