"""A real HTTP server on loopback, in a thread, that can misbehave."""

import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

ANSWER = {"choices": [{"message": {"content": "Hello."}, "finish_reason": "stop"}]}
WORD = b'data: {"choices": [{"delta": {"content": "word "}}]}\n\n'
END = b'data: {"choices": [{"delta": {}, "finish_reason": "stop"}]}\n\ndata: [DONE]\n\n'


class Handler(BaseHTTPRequestHandler):
    """Plays the server's next step, which is a function of the handler, or else answers well."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        self.server.connections += 1
        with suppress(ConnectionError):
            super().handle()
        self.server.hung_up.release()

    def do_POST(self):
        self.body = self.rfile.read(int(self.headers.get("content-length", 0)))
        self.server.seen.append((self.path, self.headers, self.body))
        if self.server.steps:
            self.server.steps.pop(0)(self)
        elif b'"stream":true' in self.body:
            self.chunks(WORD, WORD, END, b"")
        else:
            self.reply(200, json.dumps(ANSWER).encode())

    do_GET = do_POST

    def reply(self, status, body=b"{}", **headers):
        self.send_response(status)
        for name, value in {"content_length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        self.wfile.write(body)

    def chunks(self, *chunks):
        self.send_response(200)
        self.send_header("transfer-encoding", "chunked")
        self.end_headers()
        for chunk in chunks:
            self.wfile.write(b"%x\r\n%s\r\n" % (len(chunk), chunk))

    def log_message(self, *args):
        pass


def status(code, body=b"{}", **headers):
    return lambda handler: handler.reply(code, body, **headers)


def then_silence(*chunks):
    """With no chunks, not even headers are sent. The server then waits for the client to go."""
    return lambda handler: handler.chunks(*chunks) if chunks else None


def then_hang_up(*chunks):
    def step(handler):
        then_silence(*chunks)(handler)
        handler.close_connection = True

    return step


class Server(ThreadingHTTPServer):
    request_queue_size = 128


@contextmanager
def serving(tls=None):
    with Server(("127.0.0.1", 0), Handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        server.steps, server.seen, server.connections = [], [], 0
        server.hung_up = threading.Semaphore(0)
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.005], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
