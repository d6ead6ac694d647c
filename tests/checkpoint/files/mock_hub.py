"""As much of the Hugging Face hub's HTTP interface as its client needs for a download."""

import hashlib
import json
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

MODEL = "someone/tiny"


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits, self.references, self.requests = {}, {}, []
        #: "gated", "down" (status 503) or "silent" (the connection is dropped).
        self.state = None

    def push(self, files, reference="main"):
        commit = hashlib.sha1(repr(files).encode()).hexdigest()
        self.commits[commit], self.references[reference] = files, commit
        return commit


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        hub.requests.append(path)
        if hub.state == "silent":
            return None
        if hub.state == "down":
            return self.reply(503)
        if f"/{MODEL}" not in path:
            return self.reply(401, {"X-Error-Code": "RepoNotFound"})
        parts = [unquote(part) for part in path.partition(MODEL)[2].split("/")[1:]]
        action, revision, *name = parts or ("revision", "main")
        commit = hub.references.get(revision, revision)
        if commit not in hub.commits:
            return self.reply(404, {"X-Error-Code": "RevisionNotFound"})
        files = hub.commits[commit]
        if action == "revision":
            info = {"id": MODEL, "sha": commit, "siblings": [{"rfilename": n} for n in files]}
            return self.reply(200, body=json.dumps(info).encode())
        if action == "tree":
            tree = [
                {"type": "file", "path": n, "size": len(data), "oid": digest(data)}
                for n, data in files.items()
            ]
            return self.reply(200, body=json.dumps(tree).encode())
        if hub.state == "gated":
            return self.reply(401, {"X-Error-Code": "GatedRepo"})
        data = files["/".join(name)]
        return self.reply(200, {"X-Repo-Commit": commit, "ETag": f'"{digest(data)}"'}, data)

    def do_HEAD(self):
        self.do_GET()

    def reply(self, status, headers=None, body=b""):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def digest(data):
    return hashlib.sha1(data).hexdigest()
