"""A stand-in for the Hugging Face hub on the loopback, with one model."""

import hashlib
import http.server
import json
import threading
from urllib.parse import unquote, urlsplit

NAME = "owner/model"


class Hub(http.server.ThreadingHTTPServer):
    """`state` is "up", "broken" (it answers 503) or "silent" (it never answers)."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits, self.refs, self.requests = {}, {}, []
        self.state, self.stopped = "up", threading.Event()
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def publish(self, ref, files):
        self.refs[ref] = commit = hashlib.sha1(repr(files).encode()).hexdigest()
        self.commits[commit] = files
        return commit

    def stop(self):
        self.stopped.set()
        self.shutdown()
        self.server_close()


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        hub.requests.append(self.path)
        if hub.state == "silent":
            return hub.stopped.wait()
        if hub.state == "broken":
            return self.answer(503)
        _, found, rest = urlsplit(self.path).path.partition(f"/{NAME}")
        if not found:
            return self.answer(404, headers={"X-Error-Code": "RepoNotFound"})
        kind, revision, *path = map(unquote, (rest or "/revision/main")[1:].split("/"))
        if (files := hub.commits.get(commit := hub.refs.get(revision, revision))) is None:
            return self.answer(404, headers={"X-Error-Code": "RevisionNotFound"})
        ids = {name: hashlib.sha1(data).hexdigest() for name, data in files.items()}
        if kind == "resolve":
            return self.answer(200, files[path[0]], {"X-Repo-Commit": commit, "ETag": f'"{ids[path[0]]}"'})
        tree = [{"type": "file", "path": name, "size": len(data), "oid": ids[name]} for name, data in files.items()]
        info = {"id": NAME, "sha": commit, "siblings": [{"rfilename": name} for name in files]}
        self.answer(200, json.dumps(tree if kind == "tree" else info).encode())

    do_HEAD = do_GET

    def answer(self, status, body=b"", headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass
