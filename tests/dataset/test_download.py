import hashlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest

from dataset_builder import download

FILES = {"wsi-vqa/train.json": b"[]" * 500, "hipt/a.1.pt": bytes(range(256)) * 8, "clinical/biotab/p.txt": b"id\n"}
BAG = "hipt/a.1.pt"


@pytest.fixture
def source(tmp_path, monkeypatch):
    """A loopback copy of the sources. `faults` lists what goes wrong with the next requests for the bag."""
    monkeypatch.setattr(download, "_RETRY_SECONDS", (0, 0))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    names = {f"/{download.SOURCES[name.rpartition('/')[0]]}/{name.rpartition('/')[2]}": name for name in FILES}
    state = SimpleNamespace(requests=[], faults=[], folder=tmp_path / "data")

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            name, start = names[self.path], int(self.headers.get("Range", "bytes=0-")[6:-1])
            state.requests.append((name, start))
            fault = state.faults.pop(0) if name == BAG and state.faults else None
            if isinstance(fault, int) or start >= len(FILES[name]):
                return self.send_error(fault or 416)
            start = 0 if fault == "no ranges" else start
            body = FILES[name][start:][:: -1 if fault == "wrong" else 1]
            self.send_response(206 if start else 200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            return self.wfile.write(body[:100] if fault == "cut" else body)

        def log_message(self, *_):
            pass

    checksums = tmp_path / "checksums.txt"
    checksums.write_text("".join(f"{hashlib.sha256(data).hexdigest()}  {name}\n" for name, data in FILES.items()))
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        state.run = lambda: download.download_benchmark(state.folder, base_url=url, checksums=checksums)
        state.starts = lambda: [start for name, start in state.requests if name == BAG]
        yield state
        server.shutdown()


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != ".w2t")
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def test_a_second_run_fetches_only_what_is_damaged(source):
    assert contents(source.run()) == FILES
    source.requests.clear()
    (source.folder / BAG).write_bytes(b"damaged")
    assert contents(source.run()) == FILES
    assert source.requests == [(BAG, 0)]


@pytest.mark.parametrize(
    ("faults", "starts"),
    [(["cut"], [0, 100]), (["cut", "no ranges"], [0, 100]), ([429, 503], [0, 0, 0]), (["cut", "wrong"], [0, 100, 0])],
)
def test_passing_faults_are_survived(source, faults, starts):
    source.faults += faults
    assert contents(source.run()) == FILES
    assert source.starts() == starts


def test_the_next_run_goes_on_from_the_last_byte(source):
    source.faults += ["cut"] * 3
    with pytest.raises(OSError, match="Run the command again"):
        source.run()
    assert not (source.folder / BAG).exists()
    assert contents(source.run()) == FILES
    assert source.starts() == [0, 100, 200, 300]


@pytest.mark.parametrize(("faults", "message"), [(["wrong"] * 3, "checksum"), ([404], "answered 404")])
def test_a_wrong_or_missing_file_is_refused(source, faults, message):
    source.faults += faults
    with pytest.raises(OSError, match=f"a.1.pt: .*{message}"):
        source.run()
    assert BAG not in contents(source.folder) and len(source.starts()) == len(faults)


def test_the_packaged_checksums_are_those_of_the_real_files(real_data):
    listed = [line.split() for line in download.CHECKSUMS.read_text().splitlines()]
    assert {name.rpartition("/")[0] for _, name in listed} == set(download.SOURCES)
    assert [
        name for digest, name in listed if hashlib.sha256((real_data / name).read_bytes()).hexdigest() != digest
    ] == []
