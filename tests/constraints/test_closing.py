import json
import random

import jsonschema
import numpy as np
import pytest

from t5x_lite.base.errors import ConstraintError
from t5x_lite.constraints import JsonSchema
from t5x_lite.constraints.runtime import matcher
from tests.constraints.walking import (
    BYTES,
    EOS,
    assert_mask_agrees,
    bpe,
    follows,
    make_start,
    t5,
    walk,
)

PERSON = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "age": {"type": "integer", "minimum": 18}},
    "required": ["name", "age"],
}
ORDER = {
    "type": "object",
    "properties": {
        "note": {"type": "string", "minLength": 5, "maxLength": 30},
        "buyers": {"type": "array", "items": PERSON, "minItems": 1},
        "mail": {"format": "email"},
        "code": {"pattern": "^[A-Z]+-[0-9]+$", "minLength": 6},
        "größe": {"enum": ["東京", "klein"]},
    },
    "required": ["buyers", "code", "größe"],
}
TREE = {"type": "array", "items": {"anyOf": [{"$ref": "#"}, PERSON]}}


def never_closing(vocabulary, rng):
    """Opens all it can, and writes a closing mark or EOS only when nothing else is allowed."""
    texts = vocabulary.token_bytes
    ranks = np.array([len(set(t) & set(b"[{,")) - len(set(t) & set(b'"]}')) for t in texts])
    ranks[vocabulary.eos_id] = -9
    return lambda allowed: rng.choice(allowed[ranks[allowed] == ranks[allowed].max()])


def fewest_tokens(constraint, **options):
    starts = (make_start(limit=limit, **options) for limit in range(1, 200))
    pick = random.Random(0).choice
    return next(s.max_new_tokens for s in starts if walk(constraint, s, pick)[0] is not None)


@pytest.mark.parametrize(
    "schema", [PERSON, ORDER, TREE, {}], ids=["person", "order", "tree", "any"]
)
@pytest.mark.parametrize("get_vocabulary", [t5, bpe, lambda: BYTES], ids=["t5", "bpe", "bytes"])
def test_json_ends_within_any_limit_that_it_can_fit(schema, get_vocabulary):
    rng, constraint, vocabulary = random.Random(0), JsonSchema(schema), get_vocabulary()
    fewest = fewest_tokens(constraint, vocabulary=vocabulary)
    for limit in (fewest, fewest + 1, fewest + 2, fewest + 9, fewest + 90):
        for pick in (rng.choice, never_closing(vocabulary, rng)):
            text, _ = walk(constraint, make_start(vocabulary=vocabulary, limit=limit), pick)
            jsonschema.validate(json.loads(text), schema)


def test_closing_starts_no_earlier_than_it_must_and_is_reported():
    text = '{"name":"Ada Lovelace","age":36}'
    tokens = BYTES.encode(text)
    for limit, fits in [(len(tokens) + 1, True), (len(tokens), False)]:
        cursor = JsonSchema(PERSON).start(make_start(vocabulary=BYTES, limit=limit))
        assert follows(cursor, tokens) == fits
    rambling = never_closing(BYTES, random.Random(0))
    text, cursor = walk(JsonSchema(PERSON), make_start(vocabulary=BYTES, limit=100), rambling)
    assert len(text.encode()) == 99
    assert cursor.forced_close


@pytest.mark.parametrize("limit", [30, 256])
def test_json_that_ends_by_itself_is_not_called_forced(limit):
    script = iter([*t5().encode('{"name": "Ada", "age": 36}'), EOS])
    text, cursor = walk(JsonSchema(PERSON), make_start(limit=limit), lambda _: next(script))
    assert json.loads(text) == {"name": "Ada", "age": 36}
    assert not cursor.forced_close


@pytest.mark.parametrize(
    ("prompt", "options"),
    [
        ("As JSON:", {}),
        ("As JSON:", {"pending": " JSON:"}),
        ('{"name": "東 ', {"through": True}),
        ('{"name": "Ada", "a', {"through": True, "pending": ' "a'}),
    ],
)
def test_json_closes_after_and_through_a_prompt(prompt, options):
    rng, constraint = random.Random(0), JsonSchema(PERSON)
    fewest = fewest_tokens(constraint, prompt=prompt, **options)
    for limit in range(fewest, fewest + 6):
        start = make_start(prompt, limit=limit, **options)
        text, _ = walk(constraint, start, never_closing(t5(), rng))
        jsonschema.validate(json.loads(prompt * start.constrain_prompt + text), PERSON)


def test_the_mask_is_what_allows_says_while_closing():
    rng, cursor = random.Random(0), JsonSchema(PERSON).start(make_start(limit=17))
    for _ in range(17):
        assert_mask_agrees(cursor, 32128)
        token = never_closing(t5(), rng)(matcher.unpack_mask(cursor.mask()))
        cursor.advance(int(token))
    assert token == EOS


def test_checking_and_advancing_compute_no_mask(monkeypatch):
    cursor = JsonSchema(PERSON).start(make_start(limit=20))
    monkeypatch.delattr(matcher._TokenTable, "mask")
    assert follows(cursor, t5().encode('{"name":"Ada","age":36}'))


def test_a_copy_moves_on_its_own():
    cursor = JsonSchema(PERSON).start(make_start(limit=20))
    before, fork = cursor.mask(), cursor.copy()
    for token in t5().encode('{"name":"A'):
        fork.advance(token)
    assert (cursor.mask() == before).all()
    assert (fork.mask() != before).any()


def test_a_limit_that_no_json_fits_is_logged_and_never_reaches_eos(caplog):
    assert walk(JsonSchema(PERSON), make_start(limit=4), random.Random(0).choice)[0] is None
    assert "Raise max_new_tokens" in caplog.text


def test_json_is_refused_by_name_where_braces_have_no_id():
    with pytest.raises(ConstraintError, match=r"'[{}]'"):
        JsonSchema(PERSON).start(make_start(vocabulary=t5(32100)))
