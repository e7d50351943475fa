"""Writes expressions in Lark's notation, which is what llguidance reads."""

import collections
import json

from t5x_lite.constraints.compiler import expressions as ex

# Each request compiles its grammar afresh, in a time that grows with the number of rules.
_MOST_INLINED_LEVELS = 8


def write_lark(root: ex.Node, live: set[ex.Node]) -> str:
    """Writes the grammar, without the branches that are not `live`.

    llguidance's lexer is greedy and never backs up, which would change the language. So outside
    a `Lexeme`, every terminal is a single character.
    """
    return _Writer(root, live).text()


class _Writer:
    def __init__(self, root: ex.Node, live: set[ex.Node]) -> None:
        self._root, self._live = root, live
        self._uses = collections.Counter(c for node in ex.bottom_up(root) for c in node.children)
        self._uses[root] += 1
        self._names: dict[tuple[ex.Node, bool], str] = {}
        self._queue: list[tuple[ex.Node, bool]] = []

    def text(self) -> str:
        root, lines = self._root, []
        if isinstance(root, ex.Ignoring):
            if root.other in self._live:
                lines.append(f"%ignore {self._mention(ex.Lexeme(root.other), False, 0)}")
            root = root.body
        lines.append(f"start: {self._mention(root, False, 0)}")
        for named in self._queue:
            lines.append(f"{self._names[named]}: {self._body(*named, 0)}")
        return "\n".join(lines)

    def _mention(self, node: ex.Node, in_lexeme: bool, depth: int) -> str:
        if isinstance(node, ex.Lexeme):
            node, in_lexeme = node.body, True
        elif isinstance(node, ex.Text) and len(node.text) == 1:
            return _quoted(node.text)
        elif self._uses[node] == 1 and depth < _MOST_INLINED_LEVELS:
            return f"({self._body(node, in_lexeme, depth + 1)})"
        if (node, in_lexeme) not in self._names:
            self._names[node, in_lexeme] = f"{'T' if in_lexeme else 'r'}{len(self._names)}"
            self._queue.append((node, in_lexeme))
        return self._names[node, in_lexeme]

    def _body(self, node: ex.Node, in_lexeme: bool, depth: int) -> str:
        if isinstance(node, ex.Text):
            return _quoted(node.text) if in_lexeme else " ".join(map(_quoted, node.text)) or '""'
        if isinstance(node, ex.Characters):
            spans = (rf"\x{{{low:x}}}-\x{{{high:x}}}" for low, high in node.ranges)
            return f"/[{''.join(spans)}]/"
        children = [child for child in node.children if child in self._live]
        if not children or (isinstance(node, ex.Repeat) and node.high == 0):
            return '""'
        # Parentheses use llguidance's stack, so they are written only where they are needed.
        parts = [
            self._body(child, in_lexeme, depth)
            if self._uses[child] == 1 and ex.binds_tighter(child, node)
            else self._mention(child, in_lexeme, depth)
            for child in children
        ]
        if isinstance(node, ex.Repeat | ex.Sized):
            counts = f"{{{node.low},{'' if node.high is None else node.high}}}"
            is_sized = isinstance(node, ex.Sized)
            return f"{parts[0]} & /(?s:.){counts}/" if is_sized else parts[0] + counts
        if isinstance(node, ex.Without):
            return " & ~".join(parts)
        return (" | " if isinstance(node, ex.Choice) else " ").join(parts)


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")
