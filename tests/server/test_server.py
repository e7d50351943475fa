"""The real server on a free local port, driven by OpenAI's client and by plain HTTP."""

import asyncio
import concurrent.futures
import contextlib
import dataclasses
import json
import random
import re
import socket
import time
from typing import Literal

import psutil
import pydantic
import pytest
import uvicorn
from starlette.responses import Response

from t5x_lite import Terms
from t5x_lite.cli import main
from t5x_lite.server import connections
from tests.server.calling import call, is_idle, metric, send, wait_for
from tests.server.conftest import KEY, serving

LONG = {"inputs": ["a"] * 600, "min_new_tokens": 30, "max_new_tokens": 30}


def test_completions_are_the_librarys(server, client, library):
    expected = library.generate(["one", "two"], max_new_tokens=6, top_log_probs=2)
    ask = {"model": server.model, "max_tokens": 6}
    reply = client.completions.create(prompt=["one", "two"], logprobs=2, **ask)
    assert [each.text for each in reply.choices] == [each.completion for each in expected]
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (
        8,
        sum(len(r.tokens) for r in expected),
    )
    found = reply.choices[0].logprobs
    assert found.token_logprobs == pytest.approx(
        expected[0].token_log_probs[: len(found.tokens)], abs=1e-4
    )
    assert reply.choices[0].finish_reason == {"eos": "stop"}.get(
        expected[0].finish_reason, "length"
    )
    assert [each.id for each in client.models.list()] == [server.model]
    with client.completions.with_streaming_response.create(prompt="one", stream=True, **ask) as raw:
        *events, last = filter(None, raw.iter_lines())
    chunks = [json.loads(each.removeprefix("data: ")) for each in events]
    assert "".join(each["choices"][0]["text"] for each in chunks) == expected[0].completion
    assert last == "data: [DONE]"


def test_chat_takes_a_prompt_a_stop_and_samples_streamed_or_not(server, client, library):
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "So"}]
    ask = {"model": server.model, "messages": messages, "max_completion_tokens": 20}
    own = {"constraint": {"choices": ["me words; more"]}}
    reply = client.chat.completions.create(**ask, stop="; m", extra_body=own).choices[0]
    assert (reply.message.content, reply.finish_reason) == ("me words", "stop")
    *chunks, last = client.chat.completions.create(
        **ask, stop=["; m"], extra_body=own, stream=True, stream_options={"include_usage": True}
    )
    assert "".join(each.choices[0].delta.content for each in chunks) == "me words"
    assert len(chunks) > 3 and last.usage.total_tokens == 5 + 11
    samples = client.chat.completions.create(**ask, n=2, seed=3, temperature=0.9, logprobs=True)
    options = {"max_new_tokens": 20, "num_return_sequences": 2, "seed": 3, "temperature": 0.9}
    expected = library.generate("Hi", prompts="So", **options).hypotheses
    assert [each.message.content for each in samples.choices] == [e.completion for e in expected]
    assert (
        "".join(each.token for each in samples.choices[0].logprobs.content)
        == expected[0].completion
    )


def test_pydantic_parses_the_answer(server, client):
    class Answer(pydantic.BaseModel):
        ok: bool
        n: Literal[1, 2]

    messages = [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]
    reply = client.chat.completions.parse(
        model=server.model, messages=messages, response_format=Answer
    )
    assert isinstance(reply.choices[0].message.parsed, Answer)
    history = [*messages, reply.choices[0].message, {"role": "user", "content": "?"}]
    with client.chat.completions.stream(
        model=server.model, messages=history, max_tokens=5
    ) as stream:
        roles = [
            event.snapshot.choices[0].message.role for event in stream if event.type == "chunk"
        ]
    assert roles[-1] == "assistant"


def test_our_own_routes_give_the_librarys_results(server, library):
    body = {"inputs": "one", "prompts": "a", "max_new_tokens": 8, "terms": {"required": ["ok"]}}
    expected = library.generate("one", prompts="a", max_new_tokens=8, terms=Terms(["ok"]))
    status, result = call(server, "/generate", body)
    assert status == 200 and result["tokens"] == expected.tokens
    assert result.keys() == dataclasses.asdict(expected).keys()
    events = re.findall("^data: (.*)", call(server, "/generate", body | {"stream": True})[1], re.M)
    *pieces, whole = map(json.loads, events[:-1])
    assert (
        "".join(each["piece"] for each in pieces)
        == whole["result"]["completion"]
        == expected.completion
    )
    scores = call(server, "/score", {"inputs": "one", "targets": ["x", "y"]})[1]
    ranking = call(server, "/rank", {"inputs": "one", "choices": ["x", "y"], "top_k": 1})[1]
    assert scores == pytest.approx(library.score("one", ["x", "y"]), abs=1e-4)
    assert [each["log_prob"] for each in ranking] == pytest.approx([max(scores)], abs=1e-4)
    schemas = call(server, "/openapi.json")[1]["components"]["schemas"]
    assert {"glossary", "num_beams", "constraint"} <= schemas["GenerateBody"]["properties"].keys()
    assert metric(server, 't5x_lite_tokens_total{kind="generated"}') >= 2 * len(expected.tokens)


CHAT = {"messages": [{"role": "user", "content": "Hi"}]}
REFUSALS = [
    ("/generate", b"{", 400, "JSON object"),
    ("/generate", b"[" * 20_000, 400, "pars|JSON"),
    ("/generate", {"inputs": "a" * 60_000}, 413, "--max-body-bytes"),
    ("/generate", {"inputs": "a" * 99}, 400, "100 tokens; the limit is 32"),
    ("/generate", {"inputs": "\ud800"}, 400, "surrogate|unicode"),
    ("/generate", {"inputs": [999]}, 400, "ids run from"),
    ("/generate", {"inputs": ["a"] * 601}, 400, "--max-inputs"),
    ("/generate", {"inputs": "a", "num_beams": 17, "stream": True}, 400, "--max-beams"),
    ("/generate", {"inputs": "a", "max_new_tokens": [3000]}, 400, "--max-tokens"),
    ("/generate", {"inputs": "a", "num_beams": "2"}, 400, "num_beams"),
    ("/generate", {"inputs": "a", "glossary": "terms.csv"}, 400, "glossary"),
    (
        "/generate",
        {"inputs": "a", "constraint": {"regex": "a" * 30_000}},
        400,
        "--max-grammar-char",
    ),
    ("/generate", {"inputs": "a", "constraint": {"regex": "("}}, 400, "malformed"),
    ("/generate", {"inputs": "a", "constraint": {}}, 400, "exactly one"),
    (
        "/generate",
        {"inputs": "a", "constraint": {"json_schema": {"$ref": "other.json"}}},
        400,
        "other",
    ),
    ("/generate", {"inputs": "a", "constraint": {"span": "a" * 30_000}}, 400, "--max-grammar-char"),
    ("/generate", {"inputs": [], "constraint": [{"regex": "a"}]}, 400, "more values"),
    ("/generate", {"inputs": ["a", None]}, 400, "^inputs.1: .*string"),
    ("/generate", {"inputs": "a", "top_p": 2}, 400, "^top_p is 2"),
    ("/generate", {"inputs": "a", "placeholders": "(?au)x"}, 400, "not a regular expression"),
    ("/generate", {"inputs": "a\n" * 700, "split_sentences": True}, 400, "--max-inputs"),
    ("/generate", {"inputs": [[999]], "min_new_tokens": [None]}, 400, "ids run from"),
    ("/translate", {"inputs": "a"}, 400, "Set target_language"),
    ("/translate", {"inputs": "a\n" * 700, "prefix": ""}, 400, "--max-inputs"),
    ("/translate", {"inputs": "a", "prefix": "", "num_beams": 17}, 400, "--max-beams"),
    ("/rank", {"inputs": ["a"] * 500, "choices": ["a"] * 500}, 400, "times the choices"),
    ("/generate", LONG | {"timeout": 1e-3}, 408, "timeout"),
    ("/v1/completions", {"prompt": "a", "suffix": "b"}, 400, "suffix is not supported"),
    ("/v1/completions", {"prompt": "a", "model": "another"}, 404, "only the model"),
    ("/v1/chat/completions", CHAT | {"presence_penalty": 1}, 400, "presence_penalty"),
    ("/v1/chat/completions", CHAT | {"audio": {}}, 400, "audio is not supported"),
    ("/nowhere", {}, 404, "Not Found"),
]


def test_among_bad_and_dropped_requests_the_good_ones_are_answered(server, library):
    texts = [f"text {number}" for number in range(8)]
    expected = [each.tokens for each in library.generate(texts, max_new_tokens=6)]

    def one(number):
        if number % 6 == 0:
            path, body, status, message = REFUSALS[number // 6 % len(REFUSALS)]
            found, reply = call(server, path, body)
            assert found == status and re.search(message, reply["error"]["message"]), reply
        elif number % 6 == 1:
            body = {"inputs": "a", "min_new_tokens": 30, "stream": number % 12 == 1}
            connection = send(server, "/generate", body)
            time.sleep(random.Random(number).random() / 100)
            connection.close()
        else:
            reply = call(server, "/generate", {"inputs": texts[number % 8], "max_new_tokens": 6})
            assert reply[1]["tokens"] == expected[number % 8]

    with concurrent.futures.ThreadPoolExecutor(8) as threads:
        list(threads.map(one, range(6 * len(REFUSALS))))
    wait_for(lambda: is_idle(server))
    assert 'status="500"' not in call(server, "/metrics")[1]


def test_a_full_queue_gives_429_and_a_dropped_connection_empties_it(server):
    first = send(server, "/generate", LONG)
    wait_for(lambda: metric(server, "t5x_lite_waiting"))
    second = send(server, "/generate", LONG)
    response = second.getresponse()
    steps = metric(server, "t5x_lite_decode_steps_total")
    first.close()
    second.close()
    assert (response.status, response.headers["Retry-After"]) == (429, "1")
    wait_for(lambda: is_idle(server))
    assert metric(server, "t5x_lite_decode_steps_total") - steps < 300 * 30 / 2


def test_only_health_needs_no_key(server):
    assert call(server, "/health", Authorization="")[0] == 200
    for given in ("", "Bearer wrong", f"Basic {KEY}", "Bearer é"):
        assert call(server, "/v1/models", Authorization=given)[0] == 401


def test_a_slow_grammar_is_stopped_and_sigterm_finishes_what_was_accepted(byte_folder):
    with serving(byte_folder, "--max-grammar-seconds=0.01") as server:
        bounded = {
            f"n{n}": {"type": "number", "minimum": -n, "maximum": 1e9 + n} for n in range(250)
        }
        body = {"inputs": "a", "constraint": {"json_schema": {"properties": bounded}}}
        assert "--max-grammar-seconds" in call(server, "/generate", body)[1]["error"]["message"]
        assert call(server, "/health", Host="elsewhere.example")[0] == 403
        connection = send(server, "/generate", LONG)
        wait_for(lambda: metric(server, "t5x_lite_waiting"))
        server.process.terminate()
        assert len(json.load(connection.getresponse())) == 600
        connection.close()
        assert server.process.wait(60) == 0


def test_an_open_address_needs_a_key_and_a_taken_port_is_named(capsys):
    assert main(["serve", "--model=none", "--host=0.0.0.0"]) == 1
    assert "--api-key-file" in capsys.readouterr().err
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["serve", "--model=none", f"--port={taken.getsockname()[1]}"]) == 1
    assert "another --port" in capsys.readouterr().err


def test_a_port_is_taken_before_the_model_has_loaded(capsys):
    with connections.listen("127.0.0.1", 0) as first:
        assert main(["serve", "--model=none", f"--port={first.getsockname()[1]}"]) == 1
    assert "another --port" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        *[(each, "recursive") for each in ("(?R)", "(?0)", "a(b|(?1))", "(?<a>(?&a))", "((?-1))")],
        ("(?P<a>(?P>a))", "recursive"),
        ("(a{999}){999}", "too large"),
        ("(?x)(a{9#\n99}){9#\n99}", "too large"),
        ("(" * 24 + "a" + ")+" * 24, "too large"),
        ("a" * 1001, "characters long"),
        (r"\(?\d{3}\)?|\p{Emoji}|\w{8}-\w{4}-\w{4}-\w{4}-\w{12}|\d{4}-\d{2}-\d{2}", None),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_a_costly_pattern_never_reaches_the_servers_own_process(server, pattern, message):
    status, reply = call(server, "/generate", {"inputs": "a", "placeholders": pattern})
    assert message in reply["error"]["message"] if message else status == 200


@pytest.fixture(scope="module")
def impatient(byte_folder):
    with serving(byte_folder, "--max-idle-seconds=0.5", "--prefix=go: ") as running:
        yield running


GET = b"GET /health HTTP/1.1\r\nHost: localhost\r\n"
TOO_LARGE = b"POST /generate HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99999999\r\n\r\n"


@pytest.mark.parametrize(
    ("start", "trickle"),
    [(b"", b""), (GET, b""), (GET + b"X: ", b"a"), (GET + b"\r\nGET /", b"a"), (TOO_LARGE, b"a")],
    ids=["silent", "unfinished", "trickling", "second request", "refused body"],
)
def test_a_connection_that_stalls_is_closed(impatient, start, trickle):
    with socket.create_connection(("127.0.0.1", impatient.port), timeout=0.01) as connection:
        connection.sendall(start)

        def is_closed():
            try:
                connection.sendall(trickle)
                return connection.recv(4096) == b""
            except OSError as error:
                return isinstance(error, ConnectionError)

        wait_for(is_closed)


def test_a_client_that_never_reads_is_dropped_but_a_slow_answer_is_not(impatient):
    process = psutil.Process(impatient.process.pid)
    with socket.create_connection(("127.0.0.1", impatient.port)) as connection:
        connection.sendall((GET.replace(b"health", b"openapi.json") + b"\r\n") * 1000)
        connection.recv(1)
        own = connection.getsockname()
        wait_for(lambda: all(each.raddr != own for each in process.net_connections()))
    slow = send(impatient, "/generate", b"", **{"Content-Length": "15"})
    time.sleep(1.2)
    slow.send(b'{"inputs": "a"}')
    assert slow.getresponse().status == 200
    slow.close()


def test_when_files_run_short_an_idle_connection_makes_room_for_a_new_one():
    async def app(scope, receive, send):
        await may_answer.wait()
        await Response()(scope, receive, send)

    async def run():
        protocol = connections.http_protocol(idle_seconds=600, open_files=4)
        server = uvicorn.Server(uvicorn.Config(app, http=protocol, lifespan="off", log_config=None))
        listener, clients = connections.listen("127.0.0.1", 0), []
        serving = asyncio.create_task(server.serve([listener]))
        for start in (GET + b"\r\n", GET, GET, GET):
            clients.append(await asyncio.open_connection(*listener.getsockname()))
            clients[-1][1].write(start)
            while not server.server_state.tasks:
                await asyncio.sleep(0.01)
        with contextlib.suppress(ConnectionError):
            assert await clients[1][0].read() == b""
        may_answer.set()
        for _, writer in clients[2:]:
            writer.write(b"\r\n")
        assert all([b" 200 " in await clients[at][0].readline() for at in (0, 2, 3)])
        for _, writer in clients:
            writer.close()
        server.should_exit = True
        await serving

    may_answer = asyncio.Event()
    asyncio.run(asyncio.wait_for(run(), 60))


def test_translate_gives_the_librarys_results_whatever_the_servers_prefix(impatient, library):
    options = {"target_language": "de", "num_beams": 1, "max_new_tokens": 3}
    expected = library.translate(["a\nb\n", "c 🌙"], **options)
    status, results = call(impatient, "/translate", {"inputs": ["a\nb\n", "c 🌙"], **options})
    assert status == 200
    assert [each["text"] for each in results] == [each.text for each in expected]
    log_probs = [each.log_prob for each in expected]
    assert [each["log_prob"] for each in results] == pytest.approx(log_probs, abs=1e-4)


def test_every_route_takes_a_prefix_and_has_the_servers_by_default(impatient):
    def answers(text, **more):
        short = {"max_new_tokens": 3, **more}
        chat = {"messages": [{"role": "user", "content": text}], "logprobs": True}
        return [
            call(impatient, "/generate", {"inputs": text, **short})[1]["log_prob"],
            call(impatient, "/score", {"inputs": text, "targets": "x", **more})[1],
            call(impatient, "/rank", {"inputs": text, "choices": ["x"], **more})[1],
            call(impatient, "/v1/completions", {"prompt": text, **short})[1]["usage"],
            call(impatient, "/v1/chat/completions", chat | short)[1]["choices"],
        ]

    by_hand, bare = answers("go: a", prefix=""), answers("a", prefix="")
    assert answers("a") == answers(": a", prefix="go") == by_hand
    assert all(one != other for one, other in zip(by_hand, bare, strict=True))
