"""As much of the Hub's HTTP API as the real client needs, on 127.0.0.1. A repository is a folder under `root`."""

import base64
import hashlib
import json
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

USER, WRITER, READER = "me", "hf_dummy_writer", "hf_dummy_reader"
API = re.compile(r"/api/(models|datasets)/([^/]+/[^/]+)/?([^/]*)/?([^/]*)/?(.*)")
RESOLVE = re.compile(r"/(datasets/)?([^/]+/[^/]+)/resolve/[^/]+/(.*)")


class LoopbackHub(ThreadingHTTPServer):
    def __init__(self, root):
        super().__init__(("127.0.0.1", 0), Handler)
        self.root, self.url = root, f"http://127.0.0.1:{self.server_port}"
        # By "models/me/name": whether it is private, and the paths that each commit touched.
        self.private, self.commits, self.blobs = {}, {}, {}

    def files(self, repo):
        paths = sorted(path for path in (self.root / repo).rglob("*") if path.is_file())
        return {path.relative_to(self.root / repo).as_posix(): path for path in paths}

    def head(self, repo):
        return hashlib.sha1(f"{repo} {len(self.commits[repo])}".encode()).hexdigest()


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, body, status=200, headers=()):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def route(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        if path == "/api/validate-yaml":
            return self.reply({})
        if path == "/api/repos/create":
            return self.create(json.loads(self.body))
        if path.endswith("/info/lfs/objects/batch"):
            blobs = json.loads(self.body)["objects"]
            blobs = [blob | {"actions": {"upload": {"href": f"{hub.url}/blobs/{blob['oid']}"}}} for blob in blobs]
            return self.reply({"objects": blobs})
        if path.startswith("/blobs/"):
            hub.blobs[path.removeprefix("/blobs/")] = self.body
            return self.reply({})
        if found := API.fullmatch(path):
            repo, action, inside = f"{found[1]}/{found[2]}", found[3], found[5]
        elif found := RESOLVE.fullmatch(path):
            repo, action, inside = (found[1] or "models/") + found[2], "resolve", found[3]
        if not found or repo not in hub.private or (hub.private[repo] and self.token not in (WRITER, READER)):
            return self.reply({"error": "Not found"}, 404, {"X-Error-Code": "RepoNotFound"})
        if action in ("auth-check", "preupload", "commit") and self.token != WRITER:
            return self.reply({"error": "This token may not write"}, 403)
        return getattr(self, action.replace("-", "_") or "revision")(repo, inside)

    do_GET = do_HEAD = do_POST = do_PUT = route

    def create(self, asked):
        if self.token != WRITER:
            return self.reply({"error": "This token may not write"}, 403)
        kind, name = asked.get("type", "model"), f"{asked['organization'] or USER}/{asked['name']}"
        repo, url = f"{kind}s/{name}", f"{self.server.url}/{'datasets/' * (kind == 'dataset')}{name}"
        if repo in self.server.private:
            return self.reply({"error": "It exists", "url": url}, 409)
        self.server.private[repo], self.server.commits[repo] = asked.get("visibility") == "private", []
        return self.reply({"url": url})

    def auth_check(self, repo, _):
        self.reply({})

    def revision(self, repo, _):
        hub = self.server
        about = {"id": repo.partition("/")[2], "sha": hub.head(repo), "private": hub.private[repo]}
        self.reply(about | {"siblings": [{"rfilename": name} for name in hub.files(repo)]})

    def entries(self, repo):
        paths = {path.relative_to(self.server.root / repo).as_posix(): path for path in self.walk(repo)}
        return [
            {"type": "directory", "path": name, "oid": "0" * 40}
            if path.is_dir()
            else {"type": "file", "path": name, "size": path.stat().st_size, "oid": git_id(path.read_bytes())}
            for name, path in paths.items()
        ]

    def walk(self, repo):
        return sorted((self.server.root / repo).rglob("*"))

    def tree(self, repo, folder):
        if folder and not (self.server.root / repo / folder).is_dir():
            return self.reply({"error": "Not found"}, 404, {"X-Error-Code": "EntryNotFound"})
        inside = (
            "^" + re.escape(folder + "/" * bool(folder)) + (".+" if "recursive=true" in self.path.lower() else "[^/]+$")
        )
        return self.reply([entry for entry in self.entries(repo) if re.match(inside, entry["path"])])

    def paths_info(self, repo, _):
        wanted = parse_qs(self.body.decode())["paths"]
        self.reply([entry for entry in self.entries(repo) if entry["path"] in wanted])

    def resolve(self, repo, name):
        commit = {"X-Repo-Commit": self.server.head(repo)}
        if name not in self.server.files(repo):
            return self.reply({"error": "Not found"}, 404, commit | {"X-Error-Code": "EntryNotFound"})
        content = (self.server.root / repo / name).read_bytes()
        return self.reply(content, headers=commit | {"ETag": f'"{git_id(content)}"'})

    def preupload(self, repo, _):
        names = [file["path"] for file in json.loads(self.body)["files"]]
        modes = {name: "lfs" if name.endswith((".safetensors", ".parquet")) else "regular" for name in names}
        self.reply({"files": [{"path": name, "uploadMode": modes[name], "shouldIgnore": False} for name in names]})

    def commit(self, repo, _):
        hub, lines = self.server, [json.loads(line) for line in self.body.splitlines()[1:]]
        for line in lines:
            value = line["value"]
            path = hub.root / repo / value["path"]
            path.parent.mkdir(parents=True, exist_ok=True)
            if line["key"] == "deletedFile":
                path.unlink()
            else:
                path.write_bytes(hub.blobs[value["oid"]] if "oid" in value else base64.b64decode(value["content"]))
        hub.commits[repo].append([line["value"]["path"] for line in lines])
        url = f"{hub.url}/{repo.removeprefix('models/')}/commit/{hub.head(repo)}"
        self.reply({"commitUrl": url, "commitOid": hub.head(repo)})


def git_id(content):
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()
