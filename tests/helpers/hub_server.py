"""A Hub on loopback that implements the routes which the real clients use."""

import base64
import hashlib
import json
from contextlib import contextmanager
from pathlib import Path
from posixpath import dirname
from typing import ClassVar
from urllib.parse import parse_qs, unquote, urlsplit

from helpers.support import QuietHandler, serve_http


def create_hub_handler():
    """Return a request handler class whose attributes hold the state of a new, empty Hub."""

    class HubHandler(QuietHandler):
        repos: ClassVar = {}  # file contents by repository, then by path
        created: ClassVar = []  # the body of each creation request
        private: ClassVar = {}
        volumes: ClassVar = {}

        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            _, _, kind, *segments = urlsplit(self.path).path.split("/")
            if kind in ("repos", "buckets"):
                return self.create_repository(kind, segments, json.loads(body))
            if kind == "validate-yaml":
                return self.send_reply(200, {})
            owner, name, route = segments[:3]
            repository = f"{kind}/{owner}/{name}"
            if route == "preupload":
                files = [
                    {"path": file["path"], "uploadMode": "regular", "shouldIgnore": False}
                    for file in json.loads(body)["files"]
                ]
                self.send_reply(200, {"files": files})
            elif route == "commit":
                self.apply_commit(repository, map(json.loads, body.splitlines()))
            else:  # paths-info
                paths = parse_qs(body.decode())["paths"]
                entries = list_tree(self.repos[repository])
                self.send_reply(200, [entry for entry in entries if entry["path"] in paths])

        def do_PUT(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            repository, _, route = self.path.removeprefix("/api/").rpartition("/")
            if route == "settings":
                self.private[repository] = body["visibility"] == "private"
            else:
                self.volumes[repository] = body["volumes"]
            self.send_reply(200, {})

        def do_GET(self):
            url = urlsplit(self.path)
            segments = unquote(url.path).removeprefix("/api").split("/")[1:]
            repository = "/".join(segments[:3])
            route = "".join(segments[3:4])
            path = "/".join(segments[5:])
            if repository not in self.repos:
                return self.send_reply(404, headers={"X-Error-Code": "RepoNotFound"})
            files = self.repos[repository]
            commit_hash = compute_commit_hash(files)
            if route == "tree":
                prefix = f"{path}/".lstrip("/")
                entries = [entry for entry in list_tree(files) if entry["path"].startswith(prefix)]
                if "recursive=true" not in url.query.lower():
                    entries = [entry for entry in entries if dirname(entry["path"]) == path]
                self.send_reply(200, entries)
            elif route != "resolve":
                metadata = {
                    "id": "/".join(segments[1:3]),
                    "sha": commit_hash,
                    "siblings": [{"rfilename": name} for name in files],
                    "private": self.private[repository],
                }
                self.send_reply(200, metadata)
            elif path in files:
                etag = hashlib.sha1(files[path]).hexdigest()
                self.send_reply(
                    200, files[path], {"ETag": f'"{etag}"', "X-Repo-Commit": commit_hash}
                )
            else:
                headers = {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit_hash}
                self.send_reply(404, headers=headers)

        do_HEAD = do_GET

        def create_repository(self, kind, segments, request):
            self.created.append(request)
            if kind == "buckets":
                repository = "/".join(segments)
                path = f"buckets/{repository}"
            else:
                repository = "{type}s/{organization}/{name}".format(**request)
                path = repository
            self.repos.setdefault(repository, {})
            self.private.setdefault(repository, request.get("visibility") == "private")
            self.send_reply(200, {"url": f"http://{self.headers['Host']}/{path}"})

        def apply_commit(self, repository, operations):
            files = self.repos[repository]
            for operation in operations:
                value = operation["value"]
                if operation["key"] == "file":
                    files[value["path"]] = base64.b64decode(value["content"])
                elif operation["key"] == "deletedFile":
                    del files[value["path"]]
            commit_hash = compute_commit_hash(files)
            url = f"http://{self.headers['Host']}/{repository}/commit/{commit_hash}"
            self.send_reply(200, {"commitUrl": url, "commitOid": commit_hash})

    return HubHandler


def compute_commit_hash(files):
    sizes = sorted((path, len(content)) for path, content in files.items())
    return hashlib.sha1(repr(sizes).encode()).hexdigest()


def list_tree(files):
    directories = {str(parent) for path in files for parent in Path(path).parents[:-1]}
    return [{"type": "directory", "path": path, "oid": "0"} for path in directories] + [
        {"type": "file", "path": path, "size": len(content), "oid": "0"}
        for path, content in files.items()
    ]


@contextmanager
def serve_hub(monkeypatch, tmp_path):
    """Serve a new Hub, set it as the endpoint for subprocesses, and yield its handler class."""
    handler = create_hub_handler()
    with serve_http(handler) as url:
        environment = {"HF_ENDPOINT": url, "HF_HOME": tmp_path / "hf", "HF_TOKEN": "hf_test"}
        environment |= {"HF_HUB_OFFLINE": 0, "HF_EVALUATE_OFFLINE": 0, "HF_HUB_DISABLE_XET": 1}
        for name, value in environment.items():
            monkeypatch.setenv(name, str(value))
        yield handler
