"""As much of a model hub as vLLM needs, on loopback, with one repository and a folder a commit."""

import contextlib
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

REPOSITORY = "tests/tiny"


@contextlib.contextmanager
def hub(commits, branches):
    """Yields its URL. `branches` may be changed meanwhile."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def do_HEAD(self):
            _, _, rest = urlsplit(self.path).path.partition(REPOSITORY)
            kind, revision, name = [*rest.split("/", 3), "", "", ""][1:4]
            commit = branches.get(revision or "main", revision)
            files = {file.name: file.read_bytes() for file in commits[commit].iterdir()}
            if kind == "resolve":
                body = files.get(name)
            elif kind == "tree":
                body = (
                    None if name else json.dumps([_entry(*file) for file in files.items()]).encode()
                )
            else:
                siblings = [{"rfilename": name} for name in files]
                body = json.dumps({"id": REPOSITORY, "sha": commit, "siblings": siblings}).encode()
            self.send_response(404 if body is None else 200)
            if body is None:
                self.send_header("X-Error-Code", "EntryNotFound")
            body = body or b""
            self.send_header("X-Repo-Commit", commit)
            self.send_header("ETag", f'"{_object_id(body)}"')
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            return body

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def _entry(name, content):
    return {"type": "file", "path": name, "size": len(content), "oid": _object_id(content)}


def _object_id(content):
    return hashlib.sha1(b"blob %d\0%b" % (len(content), content)).hexdigest()
