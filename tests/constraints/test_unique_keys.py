import json
import random

import jsonschema
import pytest

from t5x_lite.base.errors import ConstraintError
from t5x_lite.constraints import JsonSchema
from t5x_lite.constraints.runtime.matcher import unpack_mask
from tests.constraints.walking import (
    BYTES,
    accepts,
    assert_mask_agrees,
    follows,
    make_start,
    t5,
    walk,
)

MAP = {"type": "object", "additionalProperties": {"const": 1}}
MAPS = {
    "any keys": MAP,
    "listed keys": MAP | {"propertyNames": {"enum": ["a", "b"]}},
    "counted keys": MAP | {"propertyNames": {"enum": ["a", "b", "c"]}, "minProperties": 2},
    "few keys": MAP | {"propertyNames": {"pattern": "^(a|ab|é)$"}},
    "short keys": MAP | {"propertyNames": {"maxLength": 1}},
    "nested": {"type": "object", "additionalProperties": {"items": MAP, "maxItems": 1}},
    "named too": {
        "properties": {"a": {"const": 1}},
        "patternProperties": {"^[ab]$": {"const": 1}},
        "minProperties": 2,
    },
}


def without_repeats(pairs):
    assert len(dict(pairs)) == len(pairs), pairs
    return dict(pairs)


def repeating(vocabulary, rng):
    """Prefers tokens that make many short keys, most of them alike."""
    keen = {n for n, t in enumerate(vocabulary.token_bytes) if t and set(t) <= set(b'a",:1')}
    return lambda allowed: rng.choice(sorted(keen.intersection(allowed.tolist())) or allowed)


@pytest.mark.parametrize("name", MAPS)
@pytest.mark.parametrize("get_vocabulary", [t5, lambda: BYTES], ids=["t5", "bytes"])
def test_a_map_has_no_key_twice_and_still_ends_within_any_limit(name, get_vocabulary):
    rng, vocabulary, sizes = random.Random(0), get_vocabulary(), []
    for limit in range(15, 40, 2):
        start = make_start(vocabulary=vocabulary, limit=limit)
        text, _ = walk(JsonSchema(MAPS[name]), start, repeating(vocabulary, rng))
        value = json.loads(text, object_pairs_hook=without_repeats)
        jsonschema.validate(value, MAPS[name])
        sizes.append(len(value))
    assert max(sizes) > 1


def test_keys_are_compared_by_meaning_and_only_within_their_object():
    anything = JsonSchema({})
    for text in [r'{"a":{"a":1},"b":[{"a":1},"a","a"],"ab":"a"}', r'{"a\"":",\"\\","a\\":1,"":1}']:
        assert accepts(anything, text), text
    for text in [
        r'{"a":{},"ab":1,"a\u0062":1}',
        r'{"aé":[],"a\u00E9":1}',
        r'[{"a/":1,"b":1,"a\/":1}]',
    ]:
        assert not accepts(anything, text), text


def test_the_prompts_keys_count():
    start = make_start('{"one":1, "on', through=True, pending=' "on')
    cursor = JsonSchema(MAP).start(start)
    assert follows(cursor, t5().encode('"only":1}'))
    assert not follows(cursor, t5().encode('"one":1}'))
    with pytest.raises(ConstraintError, match="same key twice"):
        JsonSchema(MAP).start(make_start('{"a":1,"a":', through=True))


@pytest.mark.parametrize(
    "prompt", ['{"a":1,"ab":1', '{"a":1,"ab":1,', '{"ab":1,"a', '{"é":1,"a":1,"']
)
def test_the_mask_is_what_allows_says_when_keys_run_out(prompt):
    cursor = JsonSchema(MAPS["few keys"]).start(make_start(prompt, through=True))
    assert_mask_agrees(cursor, 32128)
    assert len(unpack_mask(cursor.mask()))
