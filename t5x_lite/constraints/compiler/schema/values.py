"""Translates a JSON Schema into a grammar. Every text of the grammar is valid under the schema."""

from collections.abc import Callable, Sequence
from typing import Any

from t5x_lite.base.errors import ConstraintError
from t5x_lite.constraints.compiler import expressions as ex
from t5x_lite.constraints.compiler.frames import may_overlap
from t5x_lite.constraints.compiler.schema import syntax
from t5x_lite.constraints.compiler.schema.document import (
    MAX_NESTING,
    Schema,
    SchemaDocument,
    too_deep,
)
from t5x_lite.constraints.compiler.schema.keywords import has_match, pattern_node, unsupported
from t5x_lite.constraints.compiler.schema.logic import TYPE_KEYWORDS, Case, Derived, Logic
from t5x_lite.constraints.compiler.schema.numbers import number_node
from t5x_lite.constraints.compiler.schema.strings import (
    string_literal,
    string_node,
    string_other_than,
)

MAX_COUNTED = 32

_SCALAR = Derived(type=["string", "number", "boolean", "null"])


def translate(text: str) -> ex.Node:
    """Compiles the schema whose JSON is `text` to a grammar."""
    try:
        document = SchemaDocument(text)
        values = _Values(document)
        root = values.node([document.root])
    except RecursionError:
        raise too_deep() from None
    live = ex.satisfiable(root)
    if root not in live:
        ex.refuse_needed_gap(root)
        raise ConstraintError(
            f"No JSON can be written for the JSON Schema: {values.obstacle(live)}."
        )
    return root


class _Values:
    def __init__(self, document: SchemaDocument) -> None:
        self._document, self._logic = document, Logic(document)
        # The schemas are kept with their rule, so that their ids are not reused.
        self._rules: dict[frozenset[int], tuple[ex.Rule, Sequence[Schema]]] = {}
        self._required: list[tuple[str, ex.Node]] = []
        self._numbers: set[ex.Node] = set()
        self._depth, self._path = 0, ["$"]

    def node(self, schemas: Sequence[Schema]) -> ex.Node:
        """The values that satisfy all of `schemas`."""
        return self._attempt(self._rule, schemas)

    def _attempt(self, make: Callable[..., ex.Node], *arguments: Any) -> ex.Node:
        """Calls `make`, and returns a `Gap` if that part cannot be enforced."""
        depth, path = self._depth, self._path
        try:
            return make(*arguments)
        except ex.Unenforceable as refusal:
            self._depth, self._path = depth, path
            return ex.Gap(f"{refusal} It is at {'.'.join(path)}." if path[1:] else str(refusal))

    def _rule(self, schemas: Sequence[Schema]) -> ex.Node:
        schemas = [self._logic.follow(schema) for schema in schemas]
        schemas = [schema for schema in schemas if schema not in (True, {})]
        if any(schema is False for schema in schemas):
            return ex.NOTHING
        key = frozenset(map(id, schemas))
        if key not in self._rules:
            rule = ex.Rule(ex.NOTHING)
            self._rules[key] = rule, schemas
            self._depth += 1
            if self._depth > MAX_NESTING:
                raise too_deep()
            cases = self._logic.cases(schemas)
            rule.body = ex.Choice(*[self._attempt(self._case, case, schemas) for case in cases])
            self._depth -= 1
        return self._rules[key][0]

    def obstacle(self, live: set[ex.Node]) -> str:
        """The likeliest reason why no value is possible."""
        if self._logic.negating:
            keywords = " and ".join(map(repr, self._logic.negating))
            return f"{keywords} cannot be met, or not in a way that can be enforced while decoding"
        for name, value in self._required:
            if value not in live:
                return f"{name!r} is 'required', but its keywords allow no value"
        root = self._document.root
        return f"its keywords allow no value ({', '.join(root) if root else 'false'})"

    def _case(self, case: Case, schemas: Sequence[Schema]) -> ex.Node:
        if case.refusal:
            raise case.refusal
        if case.listed is not None:
            return syntax.literals(self._valid(case.listed, schemas))
        types = case.types
        if not case.declared("type"):
            # {"properties": ...} accepts 7 and "x" too, but nobody means that.
            meant = {
                kind for kind, words in TYPE_KEYWORDS.items() if any(map(case.declared, words))
            }
            types = (types & meant) or types
        ways = []
        excluded = {type(value) for value in case.excluded}
        if "object" in types and dict not in excluded:
            ways.append(self._attempt(self._object, case))
        if "array" in types and list not in excluded:
            ways.append(self._attempt(self._array, case))
        if "string" in types:
            ways.append(ex.Lexeme(self._attempt(self._string, case)))
        if types & {"number", "integer"}:
            number = self._attempt(lambda: number_node(case, integer="number" not in types))
            self._document.count_step(0 if number in self._numbers else len(ex.bottom_up(number)))
            self._numbers.add(number)
            ways.append(ex.Lexeme(number))
        words = [True, False] * ("boolean" in types) + [None] * ("null" in types)
        if words := [word for word in words if not any(word is v for v in case.excluded)]:
            ways.append(syntax.literals(words))
        return ex.Choice(*ways)

    def _string(self, case: Case) -> ex.Node:
        if "application/json" not in case.all("contentMediaType") or case.all("contentEncoding"):
            return string_node(case)
        content = case.all("contentSchema")
        for schemas in (content, [*content, _SCALAR]):
            nodes = ex.bottom_up(embedded := self.node(schemas))
            if gaps := [node for node in nodes if isinstance(node, ex.Gap)]:
                return gaps[0]
            is_plain = not ex.is_recursive(embedded) and ex.Sized not in map(type, nodes)
            if is_plain and embedded in ex.satisfiable(embedded):
                return string_node(case, embedded)
        raise unsupported("contentSchema", "if it is recursive, or bounds the length of a pattern")

    def _valid(self, values: list[Any], schemas: Sequence[Schema]) -> list[Any]:
        schemas = [schema for schema in schemas if schema is not True]
        only = schemas[0] if len(schemas) == 1 and schemas[0] else {}
        if only.get("enum") is values and "$ref" not in only:
            # Looking each value up in its own list would take quadratic time.
            schemas = [{key: value for key, value in schemas[0].items() if key != "enum"}]
        return [value for value in values if self._document.is_valid(value, schemas)]

    def _object(self, case: Case) -> ex.Node:
        required = dict.fromkeys(name for names in case.all("required") for name in names)
        # An object with `properties` takes no other keys unless its schema says so.
        others = case.declared("additionalProperties")
        is_map = any(map(case.declared, ("propertyNames", "minProperties")))
        is_closed = any(case.declared("properties")) or (case.declared("properties") and not is_map)
        is_open = not is_closed or any(schema is not False for schema in others)
        if not is_open and required.keys() - case.names:
            return ex.NOTHING
        members, is_required = [], []
        low, high = case.counts("Properties")
        listed = self._listed_keys(case) if is_open and low > 1 else None
        path = self._path
        for name in case.names | required | (listed or {}):
            allowed = self._document.is_valid(name, case.all("propertyNames"))
            self._path = [*path, name]
            value = self.node(_property_schemas(case, name)) if allowed else ex.NOTHING
            self._path = path
            if name in required:
                self._required.append((name, value))
            if value is not ex.NOTHING or name in required:
                members.append(syntax.member(string_literal(name), value))
                is_required.append(name in required)
        if listed is None and (other := self._other_member(case, is_open)):
            room = None if high is None else max(high - len(members), 1)
            members.append(syntax.listing(other, 1, room))
            is_required.append(False)
            if low > len(members):
                raise unsupported(
                    "minProperties", "on more than one key that the schema does not name"
                )
        if low > max(sum(is_required), 1) or (high is not None and high < len(members)):
            _check_counted("minProperties" if low > 1 else "maxProperties", len(members))
        return syntax.Selection(members, is_required).bracketed("{}", low, high)

    def _listed_keys(self, case: Case) -> dict[str, None] | None:
        """Returns the keys that `propertyNames` lists, if any, so that they can be counted."""
        ways = self._logic.cases(case.all("propertyNames"))
        if any(way.listed is None for way in ways):
            return None
        return dict.fromkeys(v for way in ways for v in way.listed or () if isinstance(v, str))

    def _other_member(self, case: Case, is_open: bool) -> ex.Node | None:
        """A member whose key is not named in the schema."""
        names = {name for known in case.all("properties") + case.all("required") for name in known}
        name_schemas = case.all("propertyNames")
        if case.all("patternProperties"):
            patterns = dict.fromkeys(
                p for known in case.declared("patternProperties") for p in known
            )
            ways = [self._attempt(self._pattern_member, case, p, names) for p in patterns]
            return ex.Choice(*ways) if ways else None
        value = self.node(case.all("additionalProperties")) if is_open else ex.NOTHING
        if value is ex.NOTHING:
            return None
        return syntax.member(ex.MadeUpKey(self._keys(name_schemas, names)), value)

    def _pattern_member(self, case: Case, pattern: str, names: set[str]) -> ex.Node:
        """Returns a `patternProperties` member, whose value is valid for any key that matches."""
        schemas = [
            s for n in sorted(names) if has_match(pattern, n) for s in _property_schemas(case, n)
        ]
        for part in case.parts:
            known = part.get("patternProperties", {})
            for other, schema in known.items():
                self._document.count_step()
                if other == pattern or may_overlap(pattern_node(pattern), pattern_node(other)):
                    schemas.append(schema)
            if pattern not in known:
                schemas.append(part.get("additionalProperties", True))
        keys = self._keys([{"pattern": pattern}, *case.all("propertyNames")], set())
        return syntax.member(ex.MadeUpKey(keys), self.node(schemas))

    def _keys(self, schemas: list[Schema], taken: set[str]) -> ex.Node:
        if not schemas:
            return string_other_than(taken)
        cases = self._logic.cases(schemas)
        return ex.Choice(*(self._attempt(self._key, case, schemas, taken) for case in cases))

    def _key(self, case: Case, schemas: list[Schema], taken: set[str]) -> ex.Node:
        if case.refusal:
            raise case.refusal
        if case.listed is not None:
            valid = [v for v in self._valid(case.listed, schemas) if isinstance(v, str)]
            return ex.Choice(*(string_literal(name) for name in valid if name not in taken))
        if "string" not in case.types:
            return ex.NOTHING
        clashing = self._valid(sorted(taken), schemas)
        return self._string(Case(case.parts, (*case.excluded, *clashing)))

    def _array(self, case: Case) -> ex.Node:
        low, high = case.counts("Items")
        if high is not None and high < low:
            return ex.NOTHING
        ex.check_limits(ex.Repeat(ex.EMPTY, low), "The JSON Schema")
        layouts = [self._layout(part) for part in case.parts]
        rest = [tail for _, tail in layouts if tail is not None]
        length = max((len(head) for head, _ in layouts), default=0)
        if length and not rest:  # As with objects: a tuple takes no more unless it says so.
            high = max(low, length if high is None else min(high, length))
        if any(case.all("uniqueItems")) and (high is None or high > 1):
            return self._distinct(rest, low, high, is_tuple=length > 0)
        content = None
        if high is None or high > length:
            content = syntax.listing(self.node(rest), low - length, high and high - length)
        for index in reversed(range(length if high is None else min(length, high))):
            schemas = (head[index] if index < len(head) else tail for head, tail in layouts)
            item = self.node([schema for schema in schemas if schema is not None])
            more = ex.Sequence(syntax.COMMA, content) if content else ex.EMPTY
            content = ex.Sequence(item, ex.optional(more) if index + 1 >= low else more)
        return syntax.bracketed("[]", content, may_be_empty=low == 0)

    def _layout(self, part: Schema) -> tuple[list[Schema], Schema | None]:
        """The schemas of an array's first items, and that of the others."""
        if isinstance(part.get("items"), list):
            return part["items"], part.get("additionalItems")
        has_prefix = "prefixItems" in self._document.keywords
        return part.get("prefixItems", []) if has_prefix else [], part.get("items")

    def _distinct(
        self, schemas: list[Schema], low: int, high: int | None, is_tuple: bool
    ) -> ex.Node:
        """Returns an array of distinct listed values, in the order of the list."""
        cases = self._logic.cases(schemas)
        if is_tuple or any(case.listed is None for case in cases):
            raise unsupported("uniqueItems", "unless the items come from an enum")
        values: list[Any] = []
        for value in (v for case in cases for v in self._valid(case.listed or [], schemas)):
            values += [] if value in values else [value]
        if low > 1 or (high is not None and high < len(values)):
            _check_counted("uniqueItems", len(values))
        items = [syntax.literals([value]) for value in values]
        return syntax.Selection(items, [False] * len(items)).bracketed("[]", low, high)


def _check_counted(keyword: str, count: int) -> None:
    if count > MAX_COUNTED:
        raise unsupported(keyword, f"with a bounded count of more than {MAX_COUNTED} candidates")


def _property_schemas(case: Case, name: str) -> list[Schema]:
    schemas = []
    for part in case.parts:
        own = [s for p, s in part.get("patternProperties", {}).items() if has_match(p, name)]
        own += [part["properties"][name]] if name in part.get("properties", {}) else []
        schemas += own or [part.get("additionalProperties", True)]
    return schemas
