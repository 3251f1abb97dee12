"""An OpenAI server on loopback with known delays, which misbehaves when a prompt tells it to.

`FAIL 503 2` gets that status twice, `CUT 1` one cut stream, `ABORT 1` one aborted request, `SILENT` no reply, and
`DIE` ends the server. `THINK` gets reasoning with `Q:` in it, which `QUIETLY` hides, and `SHORT` two tokens.
"""

import argparse
import asyncio
import collections
import contextlib
import json
import os
import re
import socket
import subprocess
import sys
import time
import urllib.request

STUBBORN = "import signal, time; signal.signal(signal.SIGTERM, signal.SIG_IGN); time.sleep(300)"


class Server:
    def __init__(self, options):
        self.options = options
        self.tries = collections.Counter()
        self.requests = []
        self.running = self.most_running = 0

    async def connection(self, reader, writer):
        with contextlib.suppress(asyncio.IncompleteReadError, ConnectionError), contextlib.closing(writer):
            while True:
                head = (await reader.readuntil(b"\r\n\r\n")).decode()
                length = re.search(r"content-length: (\d+)", head, re.IGNORECASE)
                body = json.loads(await reader.readexactly(int(length[1]))) if length else None
                await self.route(head, body, writer)

    async def route(self, head, body, writer):
        path, options = head.split()[1], self.options
        if path == "/seen":
            return whole(writer, 200, {"requests": self.requests, "most_running": self.most_running})
        if body is None:
            return whole(writer, 200 if path == "/v1/models" else 404, {"data": [{"owned_by": options.owner}]})
        seen = {"path": path, "body": body, "at": time.perf_counter()}
        self.requests.append(seen)
        prompt = body.get("prompt") or body["messages"][-1]["content"]
        self.tries[prompt] += 1
        if options.api_key and f"Bearer {options.api_key}" not in head:
            return whole(writer, 401, {"error": head})
        if options.strict and "ignore_eos" in body:
            return whole(writer, 422, {"detail": "Unexpected fields in the request: {'ignore_eos'}"})
        if options.diffusion and "seed" in body:
            return whole(writer, 400, {"message": "The min_p and seed parameters are not for diffusion models."})
        if "ECHO" in prompt:
            return whole(writer, 400, {"head": head, "body": body})
        if (fault := re.search(r"FAIL (\d+) (\d+)", prompt)) and self.tries[prompt] <= int(fault[2]):
            return whole(writer, int(fault[1]), {"error": "scripted"})
        if len(prompt.split()) >= options.context:
            return whole(writer, 400, {"message": f"This model's maximum context length is {options.context} tokens."})
        if "DIE" in prompt:
            print("out of device memory", flush=True)
            os._exit(7)
        if "SILENT" in prompt:
            await asyncio.sleep(300)
        self.running += 1
        self.most_running = max(self.most_running, self.running)
        try:
            await self.answer(prompt, seen, writer)
        finally:
            self.running -= 1

    async def answer(self, prompt, seen, writer):
        options, body = self.options, seen["body"]
        words = ["####", " 1", *[" é"] * body["max_tokens"]][: 2 if "SHORT" in prompt else body["max_tokens"]]
        usage = {"prompt_tokens": len(prompt.split()), "completion_tokens": len(words)}

        def choice(text, reason=None):
            content = {"delta": {"content": text}} if "messages" in body else {"text": text}
            return {"choices": [content | {"finish_reason": reason}]}

        def send(data):
            event = f"data: {data if isinstance(data, str) else json.dumps(data, ensure_ascii=False)}\n\n".encode()
            writer.write(b"%x\r\n%s\r\n" % (len(event), event))

        if not body["stream"]:
            return whole(writer, 200, choice("".join(words), "stop") | {"usage": usage, "nfe": 3})
        writer.write(b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n")
        cut = re.search(r"CUT (\d+)", prompt)
        if (abort := re.search(r"ABORT (\d+)", prompt)) and self.tries[prompt] <= int(abort[1]):
            send(choice("", "abort"))
            send("[DONE]")
            return writer.write(b"0\r\n\r\n")
        if "messages" in body:
            send({"choices": [{"delta": {"role": "assistant", "content": ""}}]})
        if "THINK" in prompt:
            if "QUIETLY" not in prompt:
                send({"choices": [{"delta": {"reasoning_content": "After "}}]})
                words.insert(0, "\n\n")
            if "Q:" in body.get("stop", ()):
                send(choice("", "stop"))
                return writer.write(b"0\r\n\r\n")
        for index, word in enumerate(words):
            await asyncio.sleep(seen["at"] + options.first_s + index * options.token_s - time.perf_counter())
            send(choice(word))
            seen.setdefault("first_at", time.perf_counter())
        if not (cut and self.tries[prompt] <= int(cut[1])):
            send(choice("", "length"))
            if body.get("stream_options"):
                send({"choices": [], "usage": usage})
            if not options.strict:
                send("[DONE]")
        writer.write(b"0\r\n\r\n")
        seen["last_at"] = time.perf_counter()


def whole(writer, status, content):
    data = json.dumps(content).encode()
    writer.write(
        b"HTTP/1.1 %d X\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n%s" % (status, len(data), data)
    )


async def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--port", type=int, required=True)
    parser.add_argument("--first-s", type=float, default=0.0)
    parser.add_argument("--token-s", type=float, default=0.0)
    parser.add_argument("--context", type=int, default=10**6)
    parser.add_argument("--api-key")
    parser.add_argument("--owner", default="tests")
    parser.add_argument("--strict", action="store_true", help="like transformers serve: no ignore_eos, no [DONE]")
    parser.add_argument("--diffusion", action="store_true", help="like vLLM's diffusion mode: no seed")
    parser.add_argument("--pids", help="start a stubborn child in another session, and write both ids to this file")
    options, _ = parser.parse_known_args()
    print("arguments:", json.dumps(sys.argv[1:]), "token:", os.getenv("HF_TOKEN"), "mode:", os.getenv("MODE"))
    if options.pids:
        child = subprocess.Popen([sys.executable, "-c", STUBBORN], start_new_session=True)
        with open(options.pids, "w") as file:
            file.write(f"{os.getpid()} {child.pid}")
    server = await asyncio.start_server(Server(options).connection, "127.0.0.1", options.port, backlog=2048)
    await server.serve_forever()


COMMAND = [sys.executable, __file__]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def seen_by(url):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(url.removesuffix("/v1") + "/seen") as response:
        return json.load(response)


@contextlib.contextmanager
def running(*arguments):
    """The base_url of a server that is already running."""
    port = free_port()
    process = subprocess.Popen([*COMMAND, "--port", str(port), *map(str, arguments)], stdout=subprocess.DEVNULL)
    try:
        while process.poll() is None:
            with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                break
            time.sleep(0.02)
        yield f"http://127.0.0.1:{port}/v1"
    finally:
        process.kill()
        process.wait()


if __name__ == "__main__":
    asyncio.run(main())
