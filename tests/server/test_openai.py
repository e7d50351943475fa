"""OpenAI's API, through OpenAI's client, against what its types and their docstrings specify."""

import json
import re
import statistics

import openai
import pytest
from openai.types import completion_create_params
from openai.types.chat import completion_create_params as chat_create_params

from t5x_lite import Result
from t5x_lite.server import openai_log_probs
from t5x_lite.server.openai_replies import StopFilter
from tests.server.calling import call
from tests.server.conftest import KEY

MESSAGES = [{"role": "user", "content": "Hi"}]
TOOL = {"type": "function", "function": {"name": "look_up"}}


def chat(client, server, **fields):
    fields = {"messages": MESSAGES, "max_tokens": 6} | fields
    return client.chat.completions.create(model=server.model, **fields)


def test_logit_bias_forces_and_bans_a_token(server, client, library):
    free = library.generate("Hi", max_new_tokens=6).tokens[0]
    (wanted,) = library.vocabulary.encode("a")[-1:]
    forced = chat(client, server, logit_bias={str(wanted): 100}).choices[0].message.content
    assert forced == library.vocabulary.decode([wanted] * 6)
    banned = library.generate("Hi", max_new_tokens=6, sequence_bias={(free,): -100})
    reply = chat(client, server, logit_bias={str(free): -100}).choices[0].message.content
    assert free not in banned.tokens and reply == banned.completion
    assert call(server, "/generate", {"inputs": "Hi", "logits_processors": ["f"]})[0] == 400


def test_every_optional_field_may_be_null(server):
    routes = [
        ("/v1/chat/completions", chat_create_params, {"messages": MESSAGES}),
        ("/v1/completions", completion_create_params, {"prompt": "Hi"}),
    ]
    for path, types, required in routes:
        nulls = dict.fromkeys(types.CompletionCreateParamsNonStreaming.__annotations__)
        assert len(nulls) > 15 and call(server, path, nulls | required)[0] == 200


@pytest.mark.parametrize(
    "fields",
    [
        {"tool_choice": "auto", "tools": [], "parallel_tool_calls": True},
        {"tool_choice": "none", "tools": [TOOL], "function_call": "auto"},
        {"modalities": ["text"], "reasoning_effort": "none", "verbosity": "medium"},
        {"metadata": {"a": "b"}, "service_tier": "auto", "store": False, "safety_identifier": "a"},
        {"prompt_cache_key": "a", "prompt_cache_retention": "24h", "top_logprobs": 0},
        {"frequency_penalty": 0.0, "presence_penalty": 0, "logit_bias": {}, "stop": [""]},
        {"top_p": 0},
        {"top_p": 0, "temperature": 2, "n": 2, "seed": -1},
        {"temperature": 0, "n": 3, "top_p": 0.5},
        {"max_tokens": 20, "max_completion_tokens": 6},
        {"prediction": {"type": "content", "content": [{"type": "text", "text": "Hi"}]}},
        {"messages": [*MESSAGES, {"role": "assistant", "content": None, "tool_calls": []}]},
    ],
    ids=lambda fields: ",".join(fields),
)
def test_fields_that_change_nothing_give_the_greedy_answer(server, client, library, fields):
    expected = [library.generate("Hi", max_new_tokens=6).completion] * fields.get("n", 1)
    assert [each.message.content for each in chat(client, server, **fields).choices] == expected
    streamed, options = [""] * len(expected), {"include_obfuscation": True}
    for chunk in chat(client, server, **fields, stream=True, stream_options=options):
        streamed[chunk.choices[0].index] += chunk.choices[0].delta.content
    assert streamed == expected


@pytest.mark.parametrize(
    ("fields", "param", "message"),
    [
        ({"top_p": 2}, "top_p", "top_p is 2"),
        ({"top_p": 2, "temperature": 0}, "top_p", "top_p is 2"),
        ({"max_tokens": 0}, "max_tokens", "max_tokens is 0"),
        ({"max_tokens": None, "max_completion_tokens": 0}, "max_completion_tokens", "is 0"),
        ({"max_tokens": 3000}, "max_tokens", "max_tokens is 3,000"),
        ({"n": 3, "extra_body": {"num_beams": 2}}, "n", "n is 3, but num_beams is 2"),
        ({"n": 17, "temperature": 0}, "n", "n is 17"),
        ({"logit_bias": {"99999": 1}}, "logit_bias", "logit_bias. It has the id 99999"),
        ({"tools": [TOOL]}, "tools", "cannot call tools"),
        ({"tool_choice": "required"}, "tool_choice", "'required'"),
        ({"modalities": ["text", "audio"]}, "modalities", "audio"),
        ({"messages": [{"content": "Hi"}]}, "messages", "messages.0.role is required"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]},
            "messages",
            "messages.0.content.0.type",
        ),
        (
            {"messages": [{"role": "user", "content": "a" * 99}]},
            None,
            'the server\'s max_input_tokens, or pass "truncate": true',
        ),
    ],
)
@pytest.mark.parametrize("stream", [False, True])
def test_an_error_names_the_requests_field(server, client, fields, param, message, stream):
    with pytest.raises(openai.BadRequestError) as caught:
        chat(client, server, **fields, stream=stream)
    assert caught.value.param == param and message in caught.value.body["message"]


def test_best_of_and_echo(server, client, library):
    ask = {"model": server.model, "prompt": ["one", "two"], "max_tokens": 6, "seed": 1}
    samples = library.generate(
        ["one", "two"], max_new_tokens=6, num_return_sequences=4, temperature=1.0, seed=1
    )
    best = [max(s.hypotheses, key=lambda r: statistics.fmean(r.token_log_probs)) for s in samples]
    reply = client.completions.create(**ask, best_of=4, echo=True)
    assert [c.text for c in reply.choices] == ["one" + best[0].text, "two" + best[1].text]
    assert reply.usage.completion_tokens == sum(
        len(r.tokens) for s in samples for r in s.hypotheses
    )
    events = call(server, "/v1/completions", ask | {"prompt": "one", "echo": True, "stream": True})
    chunks = map(json.loads, re.findall("^data: ({.*)", events[1], re.M))
    expected = "one" + library.generate("one", max_new_tokens=6).text
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == expected


def test_log_probabilities_have_the_bytes_of_split_characters(server, client):
    fixed = {"max_tokens": 20, "extra_body": {"constraint": {"choices": ["aä€; no"]}}, "stop": ";"}
    content = (
        chat(client, server, logprobs=True, top_logprobs=20, **fixed).choices[0].logprobs.content
    )
    assert [each.bytes for each in content] == [[byte] for byte in "aä€".encode()]
    assert "".join(each.token for each in content) == "aä€"
    others = [each.bytes for step in content for each in step.top_logprobs]
    assert max(map(len, others)) == 1 and max(others) > [127]
    for count in (0, 1):  # The constraint forces tokens that are not among the likeliest.
        reply = client.completions.create(model=server.model, prompt="Hi", logprobs=count, **fixed)
        found = reply.choices[0].logprobs
        tops = zip(found.tokens, found.top_logprobs, strict=True)
        assert [top[token] for token, top in tops] == found.token_logprobs
        assert max(map(len, found.top_logprobs)) == count + 1


def test_a_greedy_token_is_its_own_first_alternative(flan_predictor):
    result = flan_predictor.generate("translate English to German: The house.", top_log_probs=3)
    assert [top[0][0] for top in result.top_log_probs] == result.pieces
    table = openai_log_probs.TokenTable(flan_predictor.vocabulary.token_bytes)
    steps = table.steps(result, len(result.completion))
    assert all(token == top[0] for token, top in steps)
    assert b"".join(token.data for token, _ in steps).decode() == result.completion


def test_an_impossible_alternative_is_still_json():
    top = [[("a", 0.0), ("b", float("-inf"))]]
    result = Result("a", "a", [0], [0.0], 0, 0, "length", pieces=["a"], top_log_probs=top)
    steps = openai_log_probs.TokenTable([b"a", b"b"]).steps(result, 1)
    for write in (openai_log_probs.for_chat, openai_log_probs.for_completions):
        assert "-9999" in json.dumps(write(steps), allow_nan=False)


@pytest.mark.parametrize("size", [1, 2, 5])
def test_a_stop_string_is_never_sent_in_part(size):
    for text, expected in [("a;b;;c;; end", "a;b"), ("a;b;", "a;b;"), ("x en end", "x en")]:
        stops, pieces = StopFilter([";;", " end"]), [text[i:][:size] for i in range(0, 20, size)]
        sent = "".join(stops.add(piece, final=False) for piece in pieces)
        assert sent + stops.add("", final=True) == expected


def test_a_reply_tells_of_each_limit_that_it_met(server, client):
    own = {"min_new_tokens": 6, "truncate": True}
    long = [{"role": "user", "content": "a" * 99}]
    *_, last = chat(client, server, messages=long, extra_body=own, stream=True)
    assert last.choices[0].finish_reason == "length" and last.choices[0].truncated
    body = {"inputs": "a", "min_new_tokens": 6, "max_new_tokens": 6, "stream": True}
    assert '"finish_reason": "length"' in call(server, "/generate", body)[1]


def test_the_client_does_not_repeat_a_request_that_timed_out(server):
    sent = []
    counting = openai.DefaultHttpxClient(event_hooks={"request": [sent.append]})
    with (
        openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEY, http_client=counting) as retrying,
        pytest.raises(openai.APIStatusError, match=r"408.*timeout"),
    ):
        chat(retrying, server, extra_body={"timeout": 1e-9})
    assert retrying.max_retries > 0 and len(sent) == 1


def test_a_text_model_refuses_audio(server, client):
    with pytest.raises(openai.BadRequestError, match="reads text, not audio"):
        client.audio.transcriptions.create(model=server.model, file=("a.wav", bytes(100_000)))
