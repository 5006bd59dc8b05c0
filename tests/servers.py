"""Stand-ins on loopback: a web server, and as much of the Hub as its real clients need."""

import base64
import hashlib
import json
import re
import threading
from collections import Counter
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit


@contextmanager
def serving(answer):
    """`answer(method, path, query, body, headers)` gives (status, body, headers). Yields the address."""

    class Handler(BaseHTTPRequestHandler):
        def handle_any(self):
            url, body = urlsplit(self.path), self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, content, headers = answer(self.command, unquote(url.path), parse_qs(url.query), body, self.headers)
            content = content if isinstance(content, bytes) else json.dumps(content).encode()
            self.send_response(status)
            for name, value in ({"Content-Length": len(content)} | headers).items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(b"" if self.command == "HEAD" else content)

        do_GET = do_HEAD = do_POST = handle_any

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def _hash(content):
    return hashlib.sha1(content).hexdigest()


class Hub:
    def __init__(self):
        self.repos, self.private, self.gated = {}, set(), set()
        self.refuses_commits = False
        self.creations = 0  # requests to create a repository
        self.busy = []  # the statuses that the next requests get
        self.limited, self.limit_headers = [], {}  # requests with the first of these in their path get a 429
        self.commits = Counter()  # in each repository's history
        self.revisions = {}  # each commit's files, once it has been named

    def __call__(self, method, path, query, body, headers):
        if self.busy:
            return self.busy.pop(0), {}, {}
        if self.limited and self.limited[0] in path:
            return 429, {}, self.limit_headers
        if path == "/api/repos/create":
            self.creations += 1
            asked = json.loads(body)
            repo = f"{asked['organization']}/{asked['name']}"
            if repo not in self.repos and (asked.get("private") or asked.get("visibility") == "private"):
                self.private.add(repo)
            self.repos.setdefault(repo, {})
            return 200, {"url": f"http://{headers['Host']}/{repo}"}, {}
        found = re.fullmatch(r"(?:/api)?(?:/models|/datasets)?/([^/]+/[^/]+)(?:/([\w-]+)(?:/[^/]+)?/?(.*))?", path)
        if not found or found[1] not in self.repos:
            return 404, {}, {"X-Error-Code": "RepoNotFound"}
        repo, verb, name = found.groups()
        if repo in self.gated:
            return 403, {}, {"X-Error-Code": "GatedRepo"}
        files = next((files for commit, files in self.revisions.items() if commit in path), self.repos[repo])
        commit = _hash(repr(sorted((name, _hash(content)) for name, content in files.items())).encode())
        entries = {n: {"type": "file", "path": n, "size": len(c), "oid": _hash(c)} for n, c in files.items()}
        entries |= {
            n.rpartition("/")[0]: {"type": "directory", "path": n.rpartition("/")[0], "oid": commit}
            for n in files
            if "/" in n
        }
        if verb in (None, "revision"):
            self.revisions[commit] = dict(files)
            siblings = [{"rfilename": name} for name in files]
            return 200, {"id": repo, "sha": commit, "private": repo in self.private, "siblings": siblings}, {}
        if verb == "super-squash":
            self.commits[repo] = 1
            return 200, {}, {}
        if verb == "tree":
            deep = query.get("recursive", [""])[0].lower() == "true"
            inside = [
                e
                for n, e in entries.items()
                if n.rpartition("/")[0] == name or (deep and n.startswith(name) and n != name)
            ]
            return (200, inside, {}) if inside or not name else (404, {}, {"X-Error-Code": "EntryNotFound"})
        if verb == "preupload":
            return (
                200,
                {
                    "files": [
                        {"path": f["path"], "uploadMode": "regular", "shouldIgnore": False}
                        for f in json.loads(body)["files"]
                    ]
                },
                {},
            )
        if verb == "commit":
            if self.refuses_commits:
                return 403, {"error": "over quota"}, {}
            self.commits[repo] += 1
            for line in map(json.loads, body.splitlines()):
                if line["key"] == "file":
                    files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
                elif line["key"] == "deletedFile":
                    del files[line["value"]["path"]]
            return 200, {"commitUrl": f"http://{headers['Host']}/{repo}/commit/{commit}", "commitOid": commit}, {}
        if verb == "paths-info":
            return 200, [entries[n] for n in parse_qs(body.decode())["paths"] if n in entries], {}
        if name not in files:
            return 404, {}, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}
        content, info = files[name], {"X-Repo-Commit": commit, "ETag": f'"{_hash(files[name])}"'}
        if span := re.fullmatch(r"bytes=(\d+)-(\d*)", headers.get("Range", "")):
            return 206, content[int(span[1]) : int(span[2] or len(content)) + 1], info
        return 200, content, info
