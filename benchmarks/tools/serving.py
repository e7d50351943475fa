"""t5x_lite with several callers: behind its HTTP server, or with a job beside a typist."""

import asyncio
import http.client
import json
import socket
import threading
import time

import uvicorn

from benchmarks.protocol import BenchmarkError, Job, Setup
from benchmarks.tools import Answer, Call, from_clients
from benchmarks.tools.ours import Ours
from t5x_lite.server.app import make_app
from t5x_lite.server.options import ServerOptions
from t5x_lite.server.service import Service

PAUSE_SECONDS = 0.1  # Between keystrokes.


class Serving(Ours):
    """The server and its clients share this process, and so its cores and its interpreter lock."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        app = make_app(Service(self.predictor, "model", ServerOptions()), None)
        listener = socket.create_server(("127.0.0.1", 0))
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._port = listener.getsockname()[1]
        server = uvicorn.Server(uvicorn.Config(app, log_level="warning"))
        threading.Thread(target=server.run, args=([listener],), daemon=True).start()

    def prepare(self, job: Job) -> Call:
        if job.background is not None:
            return lambda: asyncio.run(self._type(job))
        options = {k: v for k, v in self._options(job).items() if k != "progress"}

        def ask(row: int) -> list[int]:
            connection = http.client.HTTPConnection("127.0.0.1", self._port)
            body = json.dumps(options | {"inputs": job.inputs[row]})
            connection.request("POST", "/generate", body, {"Content-Type": "application/json"})
            reply = json.load(connection.getresponse())
            connection.close()
            return reply["tokens"]

        return lambda: from_clients(job, ask)

    async def _type(self, job: Job) -> list[Answer]:
        """The last answer's text is the seconds from cancelling the job to an idle engine."""
        predictor, answers = self.predictor, []
        other = predictor.agenerate(job.background or [], num_beams=job.num_beams)
        task = asyncio.create_task(other)
        for row in range(len(job.inputs)):
            await asyncio.sleep(PAUSE_SECONDS)
            began, own = time.monotonic(), job.select([row])
            (result,) = await predictor.agenerate(own.inputs, **self._options(own))
            answers.append(Answer(result.tokens, latency=time.monotonic() - began))
        if job.background and task.done():
            raise BenchmarkError("The job ended before the typing did.")
        began = time.monotonic()
        task.cancel()
        while any(predictor.engine.load):
            await asyncio.sleep(0.001)
        return [*answers[:-1], answers[-1]._replace(text=str(time.monotonic() - began))]
