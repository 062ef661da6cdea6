"""`recmill data get`, against a local server with small simulated files in each publisher's layout."""

import io
import tarfile
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, HTTPServer

import pyarrow.parquet as pq
import pytest

from recmill import RecmillError
from recmill.examples.datasets import get_dataset, write_ten_core
from tests.support.project import DAY1, hash_key

MOVIES = {"/ratings.dat": b"1::0001::9::1365029107\n", "/movies.dat": b"0001::A Film (1999)::Drama|War\n"}


@pytest.fixture
def server():
    """A local HTTP server. Yields the dict from URL path to content that it serves, and its URL.

    The entry "promised more" adds that many bytes to Content-Length, so that each download ends early.
    """
    files = {}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            if self.path not in files:
                return self.send_error(404)
            self.send_response(200)
            self.send_header("Content-Length", str(len(files[self.path]) + files.get("promised more", 0)))
            self.end_headers()
            self.wfile.write(files[self.path])

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as httpd:
        threading.Thread(target=httpd.serve_forever, args=(0.01,), daemon=True).start()
        yield files, f"http://127.0.0.1:{httpd.server_port}"
        httpd.shutdown()


def kuairand_archive(members):
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w:gz") as tar:
        for name, text in members.items():
            member = tarfile.TarInfo(f"KuaiRand-Pure/data/{name}")
            member.size = len(text)
            tar.addfile(member, io.BytesIO(text.encode()))
    return content.getvalue()


def fetch(name, project, url):
    project.path.unlink()
    return get_dataset(name, project.folder, url)


def test_movietweetings_is_fetched_and_its_example_builds(server, project):
    files, url = server
    files |= MOVIES
    assert fetch("movietweetings", project, url) == {"pipeline": str(project.path), "ready": True}
    project.fg()
    assert project.stored_columns()["genres"] == [[hash_key("Drama") % 256, hash_key("War") % 256]]
    files.clear()
    project.path.write_text("edited")
    assert get_dataset("movietweetings", project.folder, url)["ready"]
    assert project.path.read_text() == "edited"


def test_kuairand_is_unpacked_into_days_for_its_example(server, project):
    files, url = server
    log = "".join(f"1,2,{day},1650900000000,1,0,1,3\n" for day in (20220424, 20220425, 20220426, 20220426))
    members = {
        "log_standard_4_22_to_5_08_pure.csv": "user_id,video_id,date,time_ms,is_click,is_like,long_view,tab\n" + log,
        "video_features_basic_pure.csv": 'video_id,author_id,tag\n2,5,"8,9"\n',
        "user_features_pure.csv": "user_id\n1\n",
        "../../../stray.txt": "not ours",
    }
    files["/KuaiRand-Pure.tar.gz"] = kuairand_archive(members)
    fetch("kuairand", project, url)
    assert (project.folder / "tasks.yaml").exists()
    assert not [*project.folder.parent.rglob("stray.txt")]
    project.fg()
    assert project.stored_columns()["dt"] == ["2022-04-25", "2022-04-26", "2022-04-26"]
    assert project.stored_columns()["tag__key"][0] == [hash_key(8), hash_key(9)]


def test_movielens_is_unpacked_for_its_examples(server, project):
    files, url = server
    members = {
        "ratings.dat": "1::7::5::978300760\n1::8::3::978300761\n1::8::2::978300762\n",
        "users.dat": "1::F::1::10::48067\n",
        "movies.dat": "7::Misérables, Les (1995)::Drama\n8::Heat (1981)::Crime|Drama\n",
        "README": "Its terms",
    }
    with zipfile.ZipFile(content := io.BytesIO(), "w") as packed:
        for name, text in members.items():
            packed.writestr(f"ml-1m/{name}", text.encode("latin-1"))
    files["/ml-1m.zip"] = content.getvalue()
    fetch("movielens", project, url)
    project.fg(day=DAY1)
    assert project.stored_columns()["liked"] == [1, 0]
    assert project.store.read_fit(project.manifest(DAY1).fit).values["year"].words == ["1981", "1995"]


def test_the_ten_core_drops_whoever_is_left_with_too_few(tmp_path):
    core = [(user, item, 3) for user in range(10) for item in range(10)]
    # Film 10 has nine good ratings and one by user 10, who has ten only while film 11 counts.
    fringe = [*((user, 10, 5) for user in range(9)), (9, 10, 2), *((10, item, 4) for item in range(2, 12))]
    (tmp_path / "ratings.dat").write_text(
        "".join(f"{user}::{item}::{rating}::0\n" for user, item, rating in core + fringe)
    )
    write_ten_core(tmp_path / "ratings.dat", tmp_path / "core.parquet")
    assert sorted(tuple(row.values())[:3] for row in pq.read_table(tmp_path / "core.parquet").to_pylist()) == core


def test_criteo_says_where_to_get_it(server, project, capsys):
    _, url = server
    assert not fetch("criteo", project, url)["ready"]
    assert "ailab.criteo.com" in capsys.readouterr().err
    project.write("train.txt", "\t".join(["1", "-1", *[""] * 12, *["0a"] * 26]))
    project.fg(day=DAY1)
    assert (project.stored_columns()["c26__key"], project.stored_columns()["i2"]) == ([hash_key("0a")], [0])


@pytest.mark.parametrize(
    ("name", "served", "message"),
    [
        ("movietweetings", {"/ratings.dat": MOVIES["/ratings.dat"]}, "movies.dat: HTTP Error 404"),
        ("movietweetings", MOVIES | {"promised more": 9}, "ended after 23 of 32 bytes"),
        ("movietweetings", MOVIES | {"/movies.dat": b"<html>Sign in</html>"}, "is not the data set"),
        ("movielens", {"/ml-1m.zip": b"<html>"}, "is not the data set"),
        ("kuairand", {"/KuaiRand-Pure.tar.gz": b"<html>"}, "is not the data set"),
    ],
)
def test_a_broken_download_leaves_nothing(server, tmp_path, name, served, message):
    files, url = server
    files.update(served)
    with pytest.raises(RecmillError, match=message):
        get_dataset(name, tmp_path, url)
    assert not list(tmp_path.iterdir())
