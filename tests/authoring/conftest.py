import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest

from dataset_builder import llm


@pytest.fixture
def server(monkeypatch):
    """An OpenAI-compatible server on the loopback. `answer(text)` gives a reply, or (status, headers, body)."""
    state = SimpleNamespace(requests=[], answer=None)

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["content-length"])))
            state.requests.append(SimpleNamespace(path=self.path, headers=self.headers, **request))
            reply = state.answer(request["messages"][-1]["content"])
            if isinstance(reply, str):
                reply = 200, {}, json.dumps({"choices": [{"message": {"role": "assistant", "content": reply}}]})
            status, headers, body = reply
            self.send_response(status)
            for name, value in {**headers, "content-length": len(body.encode())}.items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(body.encode())

        def log_message(self, *_):
            pass

    monkeypatch.setattr(llm, "RETRY_SECONDS", (0.01,) * 3)
    monkeypatch.delenv(llm.API_KEY_VARIABLE, raising=False)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as http:
        threading.Thread(target=http.serve_forever, args=(0.01,), daemon=True).start()
        state.url = f"http://127.0.0.1:{http.server_port}/v1"
        state.options = ("--llm", "writer", "--endpoint", state.url)
        state.close = lambda: (http.shutdown(), http.server_close())
        yield state
        http.shutdown()
