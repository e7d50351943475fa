"""Calls the server over plain HTTP."""

import http.client
import json
import re
import time

from tests.server.conftest import KEY


def send(server, path, body=None, **headers):
    connection = http.client.HTTPConnection(server.url.removeprefix("http://"), timeout=120)
    data = body if isinstance(body, bytes | None) else json.dumps(body).encode()
    headers = {"Authorization": f"Bearer {KEY}", "Content-Type": "application/json"} | headers
    connection.request("GET" if body is None else "POST", path, data, headers)
    return connection


def call(server, path, body=None, **headers):
    connection = send(server, path, body, **headers)
    with connection.getresponse() as response:
        text = response.read().decode()
    connection.close()
    return response.status, json.loads(text) if "json" in response.headers["Content-Type"] else text


def metric(server, name):
    return float(re.search(rf"^{re.escape(name)} (\S+)", call(server, "/metrics")[1], re.M)[1])


def wait_for(condition):
    for _ in range(3000):
        if condition():
            return
        time.sleep(0.01)
    raise AssertionError("It never came true.")


def is_idle(server):
    return not any(metric(server, f"t5x_lite_{name}") for name in ("waiting", "running", "slots"))
