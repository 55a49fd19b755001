"""The manual's pages, and the fenced blocks in them.

A block's language says how it is tested: see `test_docs.py`. One of three comments may stand on
the line above the fence:

    <!-- example: file NAME -->     it is the file NAME, which the page's other blocks may use
    <!-- example: from PATH -->     it quotes the file PATH of this repository
    <!-- example: run by PATH -->   the test in PATH runs it
"""

import re
import shlex
from dataclasses import dataclass
from textwrap import dedent

from workspaces import CHECKOUT, Workspace

PAGES = {
    str(path.relative_to(CHECKOUT)): path.read_text()
    for path in sorted([*CHECKOUT.glob("*.md"), *CHECKOUT.glob("docs/**/*.md")])
}
FENCE = re.compile(
    r"^(?: *<!-- example: (?P<mark>[^\n]*?) -->\n)?"
    r" *(?P<fence>```+|~~~+)(?P<language>[^\n]*)\n(?P<text>.*?)^ *(?P=fence)$",
    re.M | re.S,
)


@dataclass(frozen=True)
class Block:
    page: str
    line: int
    language: str
    text: str
    mark: str

    def __str__(self):
        return f"{self.page}:{self.line}"

    def marked(self, kind):
        """The file that the block's mark names, if the mark is of this kind."""
        return self.mark.removeprefix(f"{kind} ") if self.mark.startswith(f"{kind} ") else None

    @property
    def command_lines(self):
        lines = self.text.replace("\\\n", " ").splitlines()
        return [line for line in lines if line.strip() and not line.lstrip().startswith("#")]


def blocks_in(page, text):
    return [
        Block(
            page,
            text.count("\n", 0, found.start("fence")) + 1,
            found["language"],
            dedent(found["text"]),
            found["mark"] or "",
        )
        for found in FENCE.finditer(text)
    ]


def blocks(language=None, page=None):
    found = [
        block for name in ([page] if page else PAGES) for block in blocks_in(name, PAGES[name])
    ]
    return [block for block in found if language in (None, block.language)]


def files_of(page):
    """The files that a page tells its reader to write. Blocks with the same name are joined."""
    files = {}
    for block in blocks(page=page):
        if name := block.marked("file"):
            files[name] = files.get(name, "") + block.text
    return files


def commands_in(line):
    """The words of each command on a line, without its variables and redirections."""
    line = re.sub(r"\$\(.*?\)|\$\{?\w+\}?", "1", line)  # values that only a run would know
    lexer = shlex.shlex(line, posix=True, punctuation_chars=True)
    lexer.whitespace_split = True
    commands, words = [[]], iter(lexer)
    for word in words:
        if word in ("&&", "||", "|", ";", "&"):
            commands.append([])
        elif word in (">", ">>", "<"):
            next(words)
        elif commands[-1] or not re.match(r"\w+=", word):
            commands[-1].append(word)
    return [command for command in commands if command]


def follow(page, folder, edit):
    """Do as a tutorial says, in its order. `edit(name, text)` may shrink each of its files."""
    workspace, written, output = Workspace(folder), {}, ""
    for block in blocks(page=page):
        if name := block.marked("file"):
            written[name] = written.get(name, "") + block.text
            (workspace.root / name).write_text(edit(name, written[name]))
        elif block.language == "sh":
            for line in block.command_lines:
                output += workspace.run("bash", "-c", line)
                workspace.root = workspace.root.joinpath(*re.findall(r"\bcd (\S+)", line))
    return workspace, output
