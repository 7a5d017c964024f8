"""What items write is kept, and forked workers do not read each other's replies."""

import contextlib
import gzip
import http.client
import multiprocessing
import os
import socket
import socketserver
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import filelock
import pytest
import requests
from torch.utils.data import DataLoader

from fastai_mpfix import per_worker, worker_context
from fastai_mpfix.core import notices

from support import Items, values

pytestmark = pytest.mark.timeout(120)


@pytest.mark.parametrize("way", ["on first use", "gzip", "per_worker", "open already"])
def test_lines_written_without_a_flush_are_there_when_the_loop_returns(method, way, tmp_path):
    opener = gzip.open if way == "gzip" else open

    def own_log():
        return opener(tmp_path / f"{os.getpid()}.log", "at")

    def write(i):
        dataset.log = own_log() if dataset.log is None else dataset.log
        return dataset.log.write(f"{i}\n")

    dataset = Items(
        write, 20, log={"per_worker": lambda: per_worker(own_log), "open already": own_log}.get(way, dict)()
    )
    dataset.log = None if type(dataset.log) is dict else dataset.log
    if way == "open already":
        dataset.log.write("head\n")
    for epoch in (1, 2):
        values(dataset)
        lines = []
        for path in tmp_path.iterdir():
            with opener(path, "rt") as file:
                lines += file.read().split()
        assert sorted(lines) == sorted([*map(str, range(20))] * epoch + ["head"] * (way == "open already"))
    if way == "open already":
        dataset.log.close()


@pytest.mark.slow
def test_a_module_s_file_is_closed_as_its_worker_exits(spawn, helper):
    module = helper("""
        import gzip
        LOG = None
        def item(i):
            global LOG
            if LOG is None: LOG = gzip.open(__file__ + ".gz", "wt")
            return LOG.write(str(i))
    """)
    list(DataLoader(Items(module.item, 3), num_workers=1))
    with gzip.open(module.__file__ + ".gz", "rt") as file:
        assert file.read() == "012"


class Store(BaseHTTPRequestHandler):
    protocol_version, wbufsize = "HTTP/1.1", -1

    def do_GET(self):
        time.sleep(0.002)
        self.send_response(200)
        self.send_header("Content-Length", str(len(self.path) - 1))
        self.end_headers()
        self.wfile.write(self.path[1:].encode())

    def log_message(self, *args):
        pass


class Echo(socketserver.StreamRequestHandler):
    def handle(self):
        with contextlib.suppress(ConnectionError):  # A worker may end with a reply unread.
            for _ in self.rfile:
                self.wfile.write(b"!")


@pytest.fixture
def serve(monkeypatch):
    """Starts a server on this machine, and gives its address."""
    monkeypatch.setattr(notices, "_said", set())
    servers = []

    def start(handler):
        servers.append(ThreadingHTTPServer(("127.0.0.1", 0), handler))
        threading.Thread(target=servers[-1].serve_forever, args=(0.01,), daemon=True).start()
        return servers[-1].server_address

    yield start
    for server in servers:
        server.shutdown(), server.server_close()


def with_requests(host, port):
    session = requests.Session()
    session.trust_env = False
    return lambda i: int(session.get(f"http://{host}:{port}/{i}", timeout=10).text)


def with_httpx(host, port):
    client = pytest.importorskip("httpx2").Client(trust_env=False)
    return lambda i: int(client.get(f"http://{host}:{port}/{i}").text)


def with_http_client(host, port):
    client = http.client.HTTPConnection(host, port, timeout=10)
    return lambda i: client.request("GET", f"/{i}") or int(client.getresponse().read())


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("connect", [with_requests, with_httpx, with_http_client])
def test_each_forked_worker_has_a_connection_of_its_own(fork, serve, connect):
    fetch = connect(*serve(Store))
    assert fetch(7) == 7 and values(Items(fetch, 60)) == list(range(60)) and fetch(8) == 8


def ask(link):
    link.sendall(b"?\n")
    return link.recv(1)


@pytest.mark.parametrize("has_an_unused_lock", [False, True])
def test_any_other_shared_connection_raises_if_replies_can_cross(fork, serve, has_an_unused_lock):
    with socket.create_connection(serve(Echo), 10) as link:
        lock = worker_context().Lock() if has_an_unused_lock else None
        dataset = Items(lambda i: ask(dataset.client.link), client=Items(None, link=link), lock=lock)
        with pytest.raises(RuntimeError, match=r"dataset\.client\.link`.*per_worker"):
            values(dataset)


@pytest.mark.filterwarnings("error::UserWarning")
def test_workers_may_share_a_connection_that_they_only_send_on(fork, serve):
    with socket.create_connection(serve(Echo), 10) as link:
        assert values(Items(lambda i: link.send(b"?\n"))) == [2] * 8


@pytest.fixture(params=["Lock", "RLock", "Semaphore", "a manager's", "a file's"])
def get_lock(request, fork, tmp_path):
    if request.param == "a manager's":
        with multiprocessing.Manager() as manager:
            lock = manager.Lock()
            yield lambda: lock
    elif request.param == "a file's":
        if not os.path.exists("/proc/locks"):
            pytest.skip("this system does not list its file locks")
        yield lambda: filelock.FileLock(tmp_path / "lock")
    else:
        lock = getattr(worker_context(), request.param)()
        yield lambda: lock


@pytest.mark.filterwarnings("error::UserWarning")
def test_workers_may_take_turns_with_a_connection(serve, get_lock):
    def ask_in_turn(i):
        with get_lock():
            return ask(link)

    with socket.create_connection(serve(Echo), 10) as link:
        assert values(Items(ask_in_turn)) == [b"!"] * 8
