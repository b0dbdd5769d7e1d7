"""A data set by name, streamed by the real `datasets` from a small stand-in for the hub on loopback."""

import hashlib
import json
import os
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

import pytest

from equishard.research.data import Dataset, Encoder, byte_tokenizer
from equishard.research.data.hub import is_hub_name
from tests.research.conversations import SHAREGPT, parquet

COMMIT = "a" * 40
READ = """
import json, datasets
from equishard import EquishardError
from equishard.research.data import Dataset, Encoder, byte_tokenizer

datasets.config.USE_PARQUET_EXPORT = False  # which asks another host
encoder = Encoder(byte_tokenizer())
data = Dataset("owner/chats", encoder, 96, seed=1)
whole = list(data.batches(2, repeat=False))
rest = Dataset("owner/chats", encoder, 96, seed=1, revision=data.revision).batches(2, whole[2][1], repeat=False)
held_out = Dataset("owner/chats", encoder, 96, held_out=True).batches(2, repeat=False)
found = [[batch.rows.tolist() for batch, _ in batches] for batches in (whole, rest, held_out)] + [data.fingerprint()]
for name, split in ("owner/chats", "trian"), ("owner/absent", None):
    try:
        Dataset(name, encoder, 96, split=split)
    except EquishardError as error:
        found.append(str(error))
print(json.dumps(found))
"""


class Hub(BaseHTTPRequestHandler):
    """Serves the server's `folder` as owner/chats."""

    def entry(self, path):
        name, content = str(path.relative_to(self.server.folder)), path.read_bytes() if path.is_file() else b""
        kind = "file" if path.is_file() else "directory"
        return {"type": kind, "path": name, "size": len(content), "oid": hashlib.sha1(content).hexdigest()}

    def answer(self):
        url, folder = urlsplit(self.path), self.server.folder
        path, headers, status = unquote(url.path), {"X-Repo-Commit": COMMIT}, 200
        if re.fullmatch(r"/api/datasets/owner/chats(/revision/\w+)?", path):
            body = {"id": "owner/chats", "sha": COMMIT}
        elif (tree := re.fullmatch(r"/api/datasets/owner/chats/tree/\w+/?(.*)", path)) and (folder / tree[1]).is_dir():
            body = list(map(self.entry, (folder / tree[1]).glob("**/*" if "recursive=t" in url.query.lower() else "*")))
        elif "/owner/chats/paths-info/" in path:
            asked = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())["paths"]
            body = [self.entry(folder / name) for name in asked if (folder / name).exists()]
        elif (file := re.fullmatch(r"/datasets/owner/chats/resolve/\w+/(.*)", path)) and (folder / file[1]).is_file():
            body, headers["ETag"] = (folder / file[1]).read_bytes(), self.entry(folder / file[1])["oid"]
            if part := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
                body, status = body[int(part[1]) : int(part[2]) + 1], 206
        else:
            body, status, headers["X-Error-Code"] = {}, 404, "EntryNotFound" if "/chats/" in path else "RepoNotFound"
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in (headers | {"Content-Length": str(len(body))}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    do_GET = do_HEAD = do_POST = answer

    def log_message(self, *_):
        pass


@pytest.mark.slow
def test_a_data_set_on_the_hub_reads_like_its_files(tmp_path):
    (folder := tmp_path / "chats/data").mkdir(parents=True)
    shards = {
        "train-00000-of-00002": SHAREGPT[:20],
        "train-00001-of-00002": SHAREGPT[20:],
        "test-00000-of-00001": SHAREGPT[:3],
    }
    for name, records in shards.items():
        parquet(folder / f"{name}.parquet", records)
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folder = folder.parent
        threading.Thread(target=server.serve_forever, daemon=True).start()
        environment = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path / "cache")}
        environment |= {"HF_UPDATE_DOWNLOAD_COUNTS": "0", "HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_XET": "1"}
        environment |= {"HF_HUB_OFFLINE": "0", "HF_TOKEN": "", "no_proxy": "127.0.0.1"}
        root, command = Path(__file__).parents[2], [sys.executable, "-c", READ]
        done = subprocess.run(command, cwd=root, env=os.environ | environment, capture_output=True, text=True)
        server.shutdown()
    assert done.returncode == 0, done.stderr
    whole, rest, held_out, fingerprint, no_split, no_name = json.loads(done.stdout)

    def local(**settings):
        batches = Dataset(folder, Encoder(byte_tokenizer()), 96, **settings).batches(2, repeat=False)
        return [batch.rows.tolist() for batch, _ in batches]

    assert whole == local(seed=1) and rest == whole[3:] and held_out == local(split="test")
    assert fingerprint == {"revision": COMMIT}
    assert "Name one with --split: train, test" in no_split and "the hub did not provide it" in no_name


def test_a_mistyped_path_is_not_sent_to_the_hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir()
    names = ["owner/chats", "owner/chats-v1.5", "chats", "data/chats", "other/chats.jsonl", "./a/b", "/a/b"]
    assert [name for name in names if is_hub_name(name)] == names[:2]
