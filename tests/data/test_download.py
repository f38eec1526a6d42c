import hashlib
import io
import tarfile
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from filelock import FileLock

from frcnn.cli.main import main
from frcnn.data.download import Archive, Part, download
from frcnn.data.public_sets import PUBLIC_SETS
from frcnn.errors import UserError


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        start = int(self.headers.get("Range", "bytes=0-")[6:-1]) if server.resumes else 0
        server.starts.append(start)
        if self.path not in server.files:
            return self.send_error(404)
        body = server.files[self.path][start:]
        if not body:
            return self.send_error(416)
        self.send_response(206 if start else 200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body[: server.cut_at])

    def log_message(self, *_):
        pass


class Server(HTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.files, self.starts, self.resumes, self.cut_at = {}, [], True, None

    def offer(self, name, content):
        self.files[f"/{name}"] = content
        url = f"http://127.0.0.1:{self.server_port}/{name}"
        return Archive(url, f"md5:{hashlib.md5(content).hexdigest()}")


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with Server() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def part(server):
    return Part("set", "a.txt", (server.offer("set.tar", tar_of({"set/a.txt": b"a"})),))


def tar_of(files):
    """A text in place of a file's bytes makes a link."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            if isinstance(content, str):
                member.type, member.linkname, content = tarfile.SYMTYPE, content, b""
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


def zip_of(files):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != "lock")
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def fetch(part, output):
    download([part], output, lambda *_: None)


def test_the_command_merges_archives_and_never_overwrites(server, tmp_path, monkeypatch):
    first = server.offer("a.tar", tar_of({"top/kit/2007/a.txt": b"a"}))
    second = server.offer("b.zip", zip_of({"top/kit/2007/b.txt": b"b", "top/stray": b""}))
    monkeypatch.setitem(PUBLIC_SETS, "voc07", [Part("kit/2007", "b.txt", (first, second), "top")])
    monkeypatch.chdir(tmp_path)
    assert main(["download", "voc07"]) == 0
    output = tmp_path / "data/voc"
    assert contents(output) == {"kit/2007/a.txt": b"a", "kit/2007/b.txt": b"b"}
    assert [path.name for path in output.iterdir()] == ["kit"]

    (output / "kit/2007/a.txt").write_bytes(b"corrected")
    assert main(["download", "voc07", f"output={output}"]) == 0
    assert (output / "kit/2007/a.txt").read_bytes() == b"corrected"
    assert len(server.starts) == 2


def test_the_command_offers_every_set(capsys):
    assert main(["download", "imagenet"]) == 1
    assert f"Choose from {', '.join(sorted(PUBLIC_SETS))}" in capsys.readouterr().err


def test_progress_reaches_the_whole_size(server, part, tmp_path):
    reports = []
    download([part], tmp_path, lambda *report: reports.append(report))
    size = len(server.files["/set.tar"])
    assert ("Downloading", size, size) in reports


@pytest.mark.parametrize(("resumes", "starts"), [(True, [0, 700]), (False, [0, 0])])
def test_a_download_that_was_cut_off_continues(server, part, tmp_path, resumes, starts):
    server.resumes, server.cut_at = resumes, 700
    with pytest.raises(UserError, match="cut off after 700"):
        fetch(part, tmp_path)
    assert not (tmp_path / "set").exists()
    server.cut_at = None
    fetch(part, tmp_path)
    assert contents(tmp_path) == {"set/a.txt": b"a"}
    assert server.starts == starts


def test_an_interrupted_unpacking_leaves_no_folder_and_keeps_the_archive(server, part, tmp_path):
    def interrupt(stage, done, total):
        if stage == "Unpacking":
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        download([part], tmp_path, interrupt)
    assert not (tmp_path / "set").exists()
    fetch(part, tmp_path)
    assert contents(tmp_path) == {"set/a.txt": b"a"}
    assert server.starts == [0, len(server.files["/set.tar"])]


def test_a_changed_archive_is_discarded(server, part, tmp_path):
    server.files["/set.tar"] = tar_of({"set/a.txt": b"changed"})
    with pytest.raises(UserError, match="checksum"):
        fetch(part, tmp_path)
    assert contents(tmp_path) == {}


def test_a_missing_archive_is_named(server, part, tmp_path):
    server.files.clear()
    with pytest.raises(UserError, match=r"set\.tar: HTTP Error 404"):
        fetch(part, tmp_path)


def test_the_users_own_archive_is_checked_used_and_kept(server, part, tmp_path):
    (tmp_path / "set.tar").write_bytes(b"damaged")
    with pytest.raises(UserError, match="Move it away"):
        fetch(part, tmp_path)
    assert contents(tmp_path) == {"set.tar": b"damaged"}
    (tmp_path / "set.tar").write_bytes(server.files["/set.tar"])
    fetch(part, tmp_path)
    assert contents(tmp_path).keys() == {"set.tar", "set/a.txt"}
    assert not server.starts


def test_another_folder_of_the_same_name_is_left_alone(part, tmp_path):
    (tmp_path / "set").mkdir()
    (tmp_path / "set/mine.txt").write_bytes(b"mine")
    with pytest.raises(UserError, match="Choose another output"):
        fetch(part, tmp_path)
    assert contents(tmp_path) == {"set/mine.txt": b"mine"}


def test_two_downloads_do_not_share_a_folder(part, tmp_path):
    with FileLock(tmp_path / ".download/lock"), pytest.raises(UserError, match="Another download"):
        fetch(part, tmp_path)


@pytest.mark.parametrize(
    ("name", "pack", "member", "content"),
    [
        ("a.tar", tar_of, "../../../outside", b"x"),
        ("a.zip", zip_of, "set/../../../../outside", b"x"),
        ("a.tar", tar_of, "{folder}/outside", b"x"),
        ("a.zip", zip_of, "{folder}/outside", b"x"),
        ("a.tar", tar_of, "set/link", "../../../.."),
    ],
)
def test_nothing_is_unpacked_outside_the_folder(server, tmp_path, name, pack, member, content):
    archive = server.offer(name, pack({member.format(folder=tmp_path): content}))
    with pytest.raises(UserError, match="not a plain file inside"):
        fetch(Part("set", "a.txt", (archive,)), tmp_path / "output")
    assert contents(tmp_path).keys() == {f"output/.download/{name}"}
