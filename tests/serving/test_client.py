"""The clients, against `tfrl serve`, and against TF Serving wherever it is installed."""

import contextlib
import http.server
import json
import select
import shutil
import socket
import socketserver
import ssl
import subprocess
import threading
import time
import urllib.parse
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tfrl
from tests.serving import models
from tests.serving.conftest import add_version, free_port, own_server
from tfrl.serving import address
from tfrl.serving.client import Server

both = pytest.mark.parametrize("kind", ["rest_address", "grpc_address"])
OBS = np.array([0.02, -0.03], np.float32)


@pytest.fixture(scope="module")
def server(start_server, exported):
    with start_server(exported("gtrxl").path.parent) as host:
        yield host


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def serves(url):
    with contextlib.suppress(tfrl.CheckpointError):
        return Server(address.parse(url)).version()


@contextlib.contextmanager
def running(server):
    thread = threading.Thread(target=server.serve_forever, args=[0.01])
    thread.start()
    try:
        yield server.server_address[1]
    finally:
        server.shutdown()
        server.server_close()


@pytest.mark.slow
@both
def test_a_client_acts_as_a_local_policy_does(server, exported, kind):
    export, url = exported("gtrxl"), getattr(server, kind)
    remote = tfrl.load_policy(url)
    for options in ({}, {"explore": True}, {"prev_action": 0}):
        expected = models.episode(export.policy, export.config, 2, **options)
        np.testing.assert_array_equal(models.episode(remote, export.config, 2, **options), expected)
    assert tfrl.evaluate(url, 3, seed=1) == tfrl.evaluate(export.policy, 3, seed=1)
    with pytest.raises(tfrl.DataError, match="obs has shape"):
        remote.act([1.0])
    for state in ("text", [], np.full(40, 0.5), np.zeros((2, 40))):
        with pytest.raises(tfrl.DataError, match="`state`"):
            remote.act(OBS, state)


@pytest.mark.thorough
@pytest.mark.slow
@pytest.mark.parametrize("name", ["lstm", "dt"])
def test_clients_carry_nested_spaces_and_target_returns(start_server, exported, name):
    export = exported(name)
    with start_server(export.path.parent) as host:
        for url in (host.rest_address, host.grpc_address):
            found = models.episode(tfrl.load_policy(url), export.config, 2, explore=True)
            expected = models.episode(export.policy, export.config, 2, explore=True)
            np.testing.assert_allclose(found, expected, atol=1e-5)


@both
def test_an_error_quotes_the_server(server, kind):
    with pytest.raises(tfrl.CheckpointError, match=r"Servable not found.*Latest\(demox\)"):
        tfrl.load_policy(getattr(server, kind) + "x")


@both
def test_a_label_reaches_the_server(server, kind):
    with pytest.raises(tfrl.Error, match="label: canary-1"):
        tfrl.load_policy(f"{getattr(server, kind)}/labels/canary-1")


@pytest.mark.slow
@both
def test_an_episode_stays_on_its_version(start_server, exported, tmp_path, kind):
    old, new, base = exported("gtrxl"), exported("gtrxl", seed=1), tmp_path / "demo"
    late = 20261225103000  # A time stamp, which float32 could not hold.

    def memory(policy, state):
        return policy.act(OBS, state)[1][: old.policy.description.state_size]

    add_version(old.path, base, 1)
    with start_server(base, num_versions=2) as host:
        url = getattr(host, kind)
        remote = tfrl.load_policy(url)
        state = json.loads(json.dumps(remote.act(OBS)[1].tolist()))  # However it is stored.
        add_version(new.path, base, late)
        wait_until(lambda: serves(url) == late)

        expected = memory(old.policy, old.policy.act(OBS)[1])
        for client in (remote, tfrl.load_policy(url)):
            np.testing.assert_allclose(memory(client, state), expected, atol=1e-5)
        fresh = memory(remote, remote.act(OBS)[1])
        np.testing.assert_allclose(fresh, memory(new.policy, new.policy.act(OBS)[1]), atol=1e-5)
        assert not np.allclose(fresh, expected, atol=1e-2)
        pinned = tfrl.load_policy(f"{url}/versions/1")
        np.testing.assert_allclose(memory(pinned, pinned.act(OBS)[1]), expected, atol=1e-5)
        with pytest.raises(
            tfrl.DataError, match=f"from version {late}, but this policy is version 1"
        ):
            pinned.act(OBS, remote.act(OBS)[1])

        shutil.rmtree(base / "1")
        wait_until(lambda: not serves(f"{url}/versions/1"))
        with pytest.raises(tfrl.CheckpointError, match="began on version 1, which is gone"):
            remote.act(OBS, state)


@pytest.mark.thorough
@pytest.mark.slow
def test_a_new_version_under_load_loses_no_request(start_server, exported, tmp_path):
    old, new = exported("gtrxl"), exported("gtrxl", seed=1)
    base, done, seen = tmp_path / "demo", threading.Event(), ([], [])

    def episode(policy, state=None):
        for _ in range(10):
            _, state = policy.act(OBS, state)
        return state[: old.policy.description.state_size]

    expected = {1: episode(old.policy), 2: episode(new.policy)}

    def play(url, versions):
        remote, last = tfrl.load_policy(f"{url}?retries=0"), False
        while not last:
            last, found = done.is_set(), episode(remote)
            (version,) = (n for n, x in expected.items() if np.allclose(found, x, atol=1e-5))
            versions.append(version)

    add_version(old.path, base, 1)
    with start_server(base, num_versions=2) as host, ThreadPoolExecutor(2) as pool:
        urls = host.rest_address, host.grpc_address
        players = [pool.submit(play, *pair) for pair in zip(urls, seen, strict=True)]
        try:
            wait_until(lambda: all(seen) or any(player.done() for player in players))
            add_version(new.path, base, 2)
            wait_until(lambda: serves(host.rest_address) == 2)
        finally:
            done.set()
        for player in players:
            player.result()
    for versions in seen:
        assert (versions[0], versions[-1]) == (1, 2)
        assert versions == sorted(versions)


@pytest.mark.thorough
@pytest.mark.slow
@both
def test_a_number_given_to_other_weights_is_noticed(exported, tmp_path, kind):
    new = exported("gtrxl", seed=1)
    add_version(exported("gtrxl").path, tmp_path, 1)
    with own_server(tmp_path, poll_s=1000) as host:
        remote = tfrl.load_policy(getattr(host, kind))
        _, state = remote.act(OBS)
        shutil.rmtree(tmp_path / "1")
        host.models.refresh()
        add_version(new.path, tmp_path, 1)
        host.models.refresh()

        expected = new.policy.act(OBS, new.policy.act(OBS)[1])[1]
        found = remote.act(OBS, remote.act(OBS)[1])[1]
        np.testing.assert_allclose(found[: len(expected)], expected, atol=1e-5)
        for client in (remote, tfrl.load_policy(getattr(host, kind))):
            with pytest.raises(tfrl.CheckpointError, match="now belongs to another model"):
                client.act(OBS, state)


@pytest.mark.thorough
@pytest.mark.slow
@both
def test_an_episode_outlives_a_restart_of_the_server(exported, kind):
    base, ports = exported("gtrxl").path.parent, {"rest_api_port": free_port(), "port": free_port()}
    with own_server(base, **ports) as host:
        remote = tfrl.load_policy(getattr(host, kind))
        _, state = remote.act(OBS)
        _, expected = remote.act(OBS, state)
    with own_server(base, **ports):
        np.testing.assert_array_equal(remote.act(OBS, state)[1], expected)


@pytest.mark.parametrize("form", ["http://127.0.0.1:{}/v1/models/a", "grpc://127.0.0.1:{}/a"])
def test_a_silent_or_absent_server_meets_the_deadline(form):
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        url = form.format(silent.getsockname()[1])
        with pytest.raises(tfrl.Error, match=r"after 1 retries.*refused"):
            tfrl.load_policy(f"{url}?retries=1")
        silent.listen()
        with pytest.raises(tfrl.Error, match=r"timeout_s=0.2.*(timed out|DEADLINE|UNAVAILABLE)"):
            tfrl.load_policy(f"{url}?timeout_s=0.2&retries=100")


@pytest.mark.parametrize(
    ("status", "body", "calls", "message"),
    [
        (503, b'{"error": "queue full"}', 3, "after 2 retries.*HTTP 503, 'queue full'"),
        (400, b'{"error": "no \\u001b[2J"}', 1, r"HTTP 400, 'no \\x1b"),
        (403, b"<html>Forbidden</html>", 1, "HTTP 403, '<html>Forbidden"),
        (200, b"<html>Welcome</html>", 1, "does not answer as TF Serving does"),
    ],
)
def test_only_passing_failures_are_retried(status, body, calls, message):
    seen = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            seen.append(self.path)
            self.send_response(status)
            self.end_headers()
            self.wfile.write(body)

    mock = http.server.HTTPServer(("127.0.0.1", 0), Handler)
    with running(mock) as port, pytest.raises(tfrl.Error, match=message):
        tfrl.load_policy(
            f"http://127.0.0.1:{port}/gate/v1/models/a/labels/canary-1.b%20c?retries=2"
        )
    assert seen == ["/gate/v1/models/a/labels/canary-1.b%20c/metadata"] * calls


@pytest.mark.parametrize(("trickles", "message"), [(True, "timed out"), (False, "IncompleteRead")])
def test_an_answer_that_never_ends_or_is_cut_short_fails(trickles, message):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Length", "1000000")
            self.end_headers()
            with contextlib.suppress(OSError):
                while self.wfile.write(b" ") and trickles:
                    time.sleep(0.02)

    mock = http.server.HTTPServer(("127.0.0.1", 0), Handler)
    with running(mock) as port, pytest.raises(tfrl.Error, match=message):
        tfrl.load_policy(f"http://127.0.0.1:{port}/v1/models/a?retries=0&timeout_s=0.5")


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
@both
def test_tls_checks_the_server_and_can_prove_the_client(server, exported, tmp_path, kind):
    cert, key, url = (
        tmp_path / "cert",
        tmp_path / "key",
        urllib.parse.urlsplit(getattr(server, kind)),
    )
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    names = ["-addext", "subjectAltName=IP:127.0.0.1", "-out", cert, "-keyout", key]
    subprocess.run([*command.split(), *names], check=True, capture_output=True)
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=cert)
    context.load_cert_chain(cert, key)
    context.set_alpn_protocols(["h2", "http/1.1"])
    context.verify_mode = ssl.CERT_REQUIRED

    class Proxy(socketserver.BaseRequestHandler):
        def handle(self):
            with (
                contextlib.suppress(OSError),
                context.wrap_socket(self.request, server_side=True) as outer,
                socket.create_connection((url.hostname, url.port)) as inner,
            ):
                while ready := select.select([outer, inner], [], [], 10)[0]:
                    if not (data := ready[0].recv(1 << 16)):
                        break
                    (inner if ready[0] is outer else outer).sendall(data)

    proxy = socketserver.ThreadingTCPServer(("127.0.0.1", 0), Proxy)
    proxy.daemon_threads = True
    with running(proxy) as port:
        secure = f"{url.scheme}s://127.0.0.1:{port}{url.path}?retries=0"
        with pytest.raises(tfrl.Error, match="CERTIFICATE_VERIFY_FAILED"):
            tfrl.load_policy(f"{secure}&cert_file={cert}&key_file={key}")
        with pytest.raises(tfrl.Error, match="failed"):
            tfrl.load_policy(f"{secure}&ca_file={cert}")
        remote = tfrl.load_policy(f"{secure}&ca_file={cert}&cert_file={cert}&key_file={key}")
        assert remote.act(OBS)[0] == exported("gtrxl").policy.act(OBS)[0]


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("http://127.0.0.1:1/demo", "not the address of a model"),
        ("grpc://127.0.0.1:1", "not the address of a model"),
        ("grpc://127.0.0.1:port/demo", "not the address of a model"),
        ("ftp://127.0.0.1:1/demo", "not the address of a model"),
        ("grpc://me:secret@127.0.0.1:1/demo", "^An address cannot hold a user"),
        ("grpc://127.0.0.1:1/demo?timeout=1", "Did you mean 'timeout_s'"),
        ("grpc://127.0.0.1:1/demo?timeout_s=nan", "`timeout_s` must be a number"),
        ("grpc://127.0.0.1:1/demo?retries=1.5", "`retries` must be a whole number"),
        ("grpc://127.0.0.1:1/demo?ca_file=a", "grpcs://"),
        ("grpcs://127.0.0.1:1/demo?ca_file=absent", "Cannot use absent for TLS"),
    ],
)
def test_a_bad_address_is_refused_before_any_call(url, message):
    with pytest.raises(tfrl.ConfigError, match=message):
        tfrl.load_policy(url)
