"""As much of the Hugging Face Hub's HTTP protocol as reading a dataset or a model and pushing one take, on loopback."""

import base64
import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


class Hub(ThreadingHTTPServer):
    """`repos` holds each repository's commits, oldest first, as their files by name."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos, self.private, self.blobs, self.requests = {}, {}, {}, []
        self.token, self.role, self.refuses_commits = "hf_for_tests", "write", False
        # For a repository's name, the statuses that its next requests get.
        self.troubles, self.bytes_sent = {}, 0

    def commit(self, repo, files):
        self.repos.setdefault(repo, []).append(files)

    def at(self, repo, revision):
        commits = {
            hashlib.sha1(repr((n, files)).encode()).hexdigest(): files for n, files in enumerate(self.repos[repo])
        }
        sha = list(commits)[-1] if revision in (None, "main") else revision
        return sha, commits[sha]


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def _handle(self):
        path = unquote(urlsplit(self.path).path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append((self.command, path))
        for repo, statuses in self.server.troubles.items():
            if statuses and repo in path:
                return self._answer({"error": "try later"}, statuses.pop(0), {"Retry-After": 1})
        try:
            return self._route(self.server, path, body)
        except KeyError:
            return self._answer({"error": "not found"}, 404, {"X-Error-Code": "RepoNotFound"})

    do_GET = do_HEAD = do_POST = do_PUT = _handle

    def _route(self, hub, path, body):
        repo = r"(?:datasets|models)/([^/]+/[^/]+)"
        if match := re.fullmatch(rf"/api/{repo}(?:/revision/([^/]+))?", path):
            sha, files = hub.at(*match.groups())
            siblings = [{"rfilename": name} for name in files]
            return self._answer(
                {"id": match[1], "sha": sha, "siblings": siblings, "private": hub.private.get(match[1])}
            )
        if match := re.fullmatch(rf"/api/{repo}/(tree|paths-info)/([^/]+)/?(.*)", path):
            files = hub.at(match[1], match[3])[1]
            entries = [
                {"type": "file", "path": name, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
                for name, data in files.items()
                if match[2] == "tree" or name.encode() in body
            ]
            if match[4]:
                return self._answer({}, 404, {"X-Error-Code": "EntryNotFound"})
            return self._answer(entries)
        if match := re.fullmatch(r"(?:/datasets)?/([^/]+/[^/]+)/resolve/([^/]+)/(.+)", path):
            sha, files = hub.at(match[1], match[2])
            if match[3] not in files:
                return self._answer({}, 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": sha})
            data, wanted = files[match[3]], re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
            headers = {"X-Repo-Commit": sha, "ETag": f'"{hashlib.sha1(data).hexdigest()}"'}
            return self._answer(
                data[int(wanted[1]) : int(wanted[2] or len(data)) + 1] if wanted else data, 200, headers
            )
        return self._write(hub, path, body)

    def _write(self, hub, path, body):
        if path.startswith("/blobs/"):
            hub.blobs[path.removeprefix("/blobs/")] = body
            return self._answer({})
        if self.headers.get("Authorization") != f"Bearer {hub.token}":
            return self._answer({"error": "Invalid credentials in Authorization header"}, 401)
        if path == "/api/whoami-v2":
            return self._answer({"name": "me", "orgs": [], "auth": {"accessToken": {"role": hub.role}}})
        if path == "/api/validate-yaml":
            return self._answer({})
        if hub.role != "write":
            return self._answer({"error": "You don't have the rights"}, 403)
        if path == "/api/repos/create":
            request = json.loads(body)
            name = f"{request.get('organization') or 'me'}/{request['name']}"
            known = name in hub.repos
            hub.repos.setdefault(name, [{}])
            hub.private.setdefault(name, request.get("private") or request.get("visibility") == "private")
            return self._answer({"url": f"{hub.url}/{name}"}, 409 if known else 200)
        if "/preupload/" in path:
            modes = [
                {
                    "path": f["path"],
                    "uploadMode": "lfs" if "safetensors" in f["path"] else "regular",
                    "shouldIgnore": False,
                }
                for f in json.loads(body)["files"]
            ]
            return self._answer({"files": modes})
        if path.endswith("/info/lfs/objects/batch"):
            objects = json.loads(body)["objects"]
            uploads = [o | {"actions": {"upload": {"href": f"{hub.url}/blobs/{o['oid']}"}}} for o in objects]
            return self._answer({"transfer": "basic", "objects": uploads})
        name = re.fullmatch(r"/api/models/(.+)/commit/main", path)
        if not name or hub.refuses_commits:
            return self._answer({"error": "refused"}, 400)
        files = dict(hub.repos[name[1]][-1])
        for line in map(json.loads, body.splitlines()):
            value = line["value"]
            if line["key"] == "deletedFile":
                del files[value["path"]]
            elif line["key"] != "header":
                files[value["path"]] = hub.blobs[value["oid"]] if "oid" in value else base64.b64decode(value["content"])
        hub.commit(name[1], files)
        sha = hub.at(name[1], None)[0]
        return self._answer({"commitUrl": f"{hub.url}/{name[1]}/commit/{sha}", "commitOid": sha})

    def _answer(self, content, status=200, headers=None):
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(data), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.server.bytes_sent += len(data)
            self.wfile.write(data)


@contextmanager
def serving(server):
    threading.Thread(target=server.serve_forever, daemon=True).start()
    try:
        yield server
    finally:
        server.shutdown()
        server.server_close()
