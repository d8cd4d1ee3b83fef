"""Senders, against MLflow's SQLite store, W&B's offline mode, and a stand-in for W&B's server."""

import http.server
import io
import json
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import threading

import pytest

import tfrl
from tests.helpers import start, tiny
from tfrl.configs import text
from tfrl.storage import tracking
from tfrl.storage.trackers import mlflow_name
from tfrl.storage.tracking import Tracking, _Sender

SECRETS = {
    "env_config": {"level": "easy", "pwd": "FAKE1", "feeds": [{"url": "https://x/?k=FAKE2"}]},
    "evaluation_env_config": {"auth": ["bob", "FAKE3"]},
    "wrappers": [{"my:Wrapper": {"licence": "FAKE4"}}],
    "ray_address": "ray://head:10001?token=FAKE5",
    "shared_keys": ["level"],
}


@pytest.fixture(autouse=True)
def _own_environment(tmp_path, monkeypatch):
    """Trackers set variables, and claim records in the temporary directory."""
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    before = dict(os.environ)
    yield
    for name in os.environ.keys() - before.keys():
        del os.environ[name]


def new_run(path, **settings):
    path.mkdir(parents=True)
    (path / "config.yaml").write_text(text.dump({"algo": "ppo", **settings}))
    (path / "metrics.jsonl").touch()
    return path


def train(run, last, kept=None, life=0, **more):
    """Adds rows up to the iteration `last`, after the first `kept`, as a resume does."""
    path = run / "metrics.jsonl"
    lines = path.read_text().splitlines(keepends=True)[:kept]
    for i in range(len(lines) + 1, last + 1):
        row = {"training_iteration": i, "timesteps_total": 10 * i, "time_total_s": i + life / 7}
        lines.append(json.dumps(row | {"life": life, "nothing": None} | more) + "\n")
    path.write_text("".join(lines))


def finish(name, run, resumed_at=0, export=None):
    _Sender(name, run, resumed_at).finish(export and str(export), is_whole=True)
    return json.loads((run / f"{name}.json").read_text())["record"]


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return tmp_path_factory.mktemp("mlflow")


@pytest.fixture
def client(store, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{store}/store.db")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.chdir(store)
    import mlflow

    return mlflow.MlflowClient()


def series(client, record, key="training_iteration"):
    return [x.value for x in sorted(client.get_metric_history(record, key), key=lambda x: x.step)]


def test_mlflow_gets_every_key_as_a_series_of_its_own(tmp_path, client):
    keys = ["profit ($)", "profit (%)", "profit ___", "a//robot_0", "a/_robot_0", "a/./b", "a/../b"]
    keys += ["/a", "a/", ".", "", "a\nb", "\ud800", "größe", "x" * 300, "x" * 301]
    run = new_run(tmp_path / "run", env_config={"s3://maps/a": 1, "maps/./a": 2})
    train(run, 2, **{key: i for i, key in enumerate(keys)})
    record = finish("mlflow", run)
    assert [series(client, record, mlflow_name(key)) for key in keys] == [
        [i, i] for i in range(len(keys))
    ]
    assert mlflow_name("größe") == "größe" and "percent" in mlflow_name("profit (%)")
    assert sorted(client.get_run(record).data.params.values()) == ["1", "2", "ppo"]


@pytest.mark.parametrize("is_stored", [False, True])
def test_mlflow_gets_rows_once_if_a_request_or_its_answer_is_lost(
    is_stored, tmp_path, client, monkeypatch
):
    run, log_batch, calls = new_run(tmp_path / "run"), type(client).log_batch, []
    train(run, 5, **dict.fromkeys(map(str, range(400)), 1))  # Three requests.

    def unreliable(self, record, metrics=(), **others):
        calls.extend([len(metrics)] * bool(metrics))
        if is_stored or len(calls) != 2:
            log_batch(self, record, metrics, **others)
        if metrics and len(calls) == 2:
            raise ConnectionError

    monkeypatch.setattr(type(client), "log_batch", unreliable)
    sender = _Sender("mlflow", run, 0)
    with pytest.raises(ConnectionError):
        sender.send()
    record = finish("mlflow", run)
    assert series(client, record) == [1, 2, 3, 4, 5] and series(client, record, "7") == [1] * 5
    assert sum(calls) == 404 * (5 if is_stored else 7)


def test_a_full_disk_neither_holds_up_rows_nor_repeats_them(tmp_path, client):
    run = new_run(tmp_path / "run")
    sender = _Sender("mlflow", run, 0)
    with pytest.MonkeyPatch.context() as full:
        full.setattr(os, "fsync", lambda _: os.close(-1))
        for last in 1, 2:
            train(run, last)
            sender.send()
        with pytest.raises(tfrl.CheckpointError, match="does not name the record"):
            sender.finish(None, is_whole=False)
    record = sender._state["record"]
    assert series(client, record) == [1, 2] and not (run / "mlflow.json").exists()
    sender.send()
    train(run, 3)
    assert finish("mlflow", run, 2) == record and series(client, record) == [1, 2, 3]


def test_a_record_goes_on_unless_it_is_gone_or_holds_rows_that_were_replaced(tmp_path, client):
    train(run := new_run(tmp_path / "run", lr=1), 3)
    first = finish("mlflow", run)
    # As 0.2.0 left it, after it had failed to note the last rows.
    (run / "mlflow.json").write_text(json.dumps({"format_version": 1, "record": first, "sent": 1}))
    (run / "config.yaml").write_text("lr: 2")
    train(run, 4)
    assert finish("mlflow", run, 3) == first and series(client, first) == [1, 2, 3, 4]
    assert client.get_run(first).data.tags["resumed.lr"] == "2"

    (lingering := _Sender("mlflow", run, 4)).send()
    train(run, 6, kept=2, life=7)
    with pytest.raises(tfrl.CheckpointError, match="rewritten"):
        lingering.send()
    second = finish("mlflow", run, 6)  # The tracker was down when the run went back.
    assert series(client, second, "life") == [0, 0, 7, 7, 7, 7]
    assert series(client, first, "life") == [0] * 4
    assert [client.get_run(x).info.status for x in (first, second)] == ["KILLED", "FINISHED"]

    client.delete_run(second)
    assert len(series(client, finish("mlflow", run, 6))) == 6
    (run / "mlflow.json").write_text('{"format_version": 1, "record": "0123abcd", "sent": 6}')
    assert len(series(client, finish("mlflow", run, 6))) == 6


def test_a_record_that_the_environment_names_goes_to_one_run_at_most(tmp_path, client):
    given, senders = client.create_run("0").info.run_id, []
    for name in "seeds/seed-1", "a", "b":
        train(run := new_run(tmp_path / name), 0)
        (tmp_path / "seeds/seeds.yaml").touch()
        os.environ["MLFLOW_RUN_ID"] = given
        senders.append(_Sender("mlflow", run, 0))
        senders[-1].send()
    seed, a, b = (sender._state["record"] for sender in senders)
    assert a == given and len({seed, a, b}) == 3
    assert {client.get_run(x).data.tags["mlflow.parentRunId"] for x in (seed, b)} == {given}


def test_mlflow_gets_no_text_but_the_shared_and_only_this_runs_export(
    tmp_path, client, store, monkeypatch
):
    for version, about in {"red/9": "FAKE6", "red/10": "new", "blue/1": "new"}.items():
        (tmp_path / "team" / version).mkdir(parents=True)
        (tmp_path / "team" / version / "tfrl.json").write_text(about)
    train(run := new_run(tmp_path / "run", **SECRETS), 1)
    with monkeypatch.context() as down, pytest.raises(TypeError):
        down.setattr(type(client), "log_artifacts", None)
        finish("mlflow", run, export=tmp_path / "team")
    record = finish("mlflow", run, 1)
    params = client.get_run(record).data.params
    assert (params["env_config.level"], params["env_config.pwd"]) == ("easy", "<withheld>")
    sent = [
        x.path for name in ("red", "blue") for x in client.list_artifacts(record, f"export/{name}")
    ]
    assert sent == ["export/red/tfrl.json", "export/blue/tfrl.json"]
    assert not any(b"FAKE" in x.read_bytes() for x in store.rglob("*") if x.is_file())


def test_a_sender_keeps_trying_after_training_has_ended(tmp_path, monkeypatch):
    tries = []

    class Refused:
        def __init__(self, *arguments): ...
        def send(self): ...
        def finish(self, export, is_whole):
            tries.append(is_whole)
            assert len(tries) == 9

    monkeypatch.setattr(tracking, "_Sender", Refused)
    monkeypatch.setattr(tracking, "_LONGEST_PAUSE_S", 0)
    monkeypatch.setattr(tracking, "_LINGER_S", 1e9)
    monkeypatch.setattr("sys.stdin", io.StringIO('{"is_whole": true}'))
    tracking._follow("mlflow", tmp_path, 0)
    assert tries == [True] * 9


class WandBServer(http.server.ThreadingHTTPServer):
    """Keeps each record's rows and summary. It answers rows with `status`."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), WandBHandler)
        self.rows, self.summaries, self.deleted, self.status, self.heard = {}, {}, [], 200, b""

    def stream(self, record, sent):
        if self.status == 200:
            self.rows[record] += sent.get("wandb-history.jsonl", {}).get("content", [])
            for summary in sent.get("wandb-summary.json", {}).get("content", []):
                self.summaries[record] = summary
        return self.status, {"exitcode": None, "limits": {}}

    def query(self, query, variables):
        record = variables.get("name")
        project = {"id": "p", "name": "p", "entity": {"id": "e", "name": "e"}}
        bucket = {"id": "b", "name": record, "displayName": "x", "project": project}
        if "upsertBucket" in query:
            if record in self.deleted:
                message = f"run {record} was previously created and deleted; try a new run id"
                return 400, {"errors": [{"message": message}]}
            self.rows.setdefault(record, [])
            return 200, {"data": {"upsertBucket": {"bucket": bucket, "inserted": True}}}
        if "RunResumeStatus" in query:
            rows = self.rows.get(record)
            known = rows is not None and bucket | {
                "historyLineCount": len(rows),
                "historyTail": json.dumps(rows[-1:]),
                "summaryMetrics": self.summaries.get(record, "{}"),
                "logLineCount": 0,
                "eventsLineCount": 0,
                "eventsTail": "[]",
                "config": "{}",
                "wandbConfig": '{"t": 1}',
            }
            return 200, {"data": {"model": project | {"bucket": known or None}}}
        viewer = {"id": "u", "entity": "e", "username": "u", "flags": "{}", "teams": {"edges": []}}
        files = {"runID": "b", "uploadHeaders": [], "files": []}
        data = {"viewer": viewer, "serverInfo": {"features": []}, "createRunFiles": files}
        return 200, {"data": data}

    def series(self, record, key="training_iteration"):
        return [json.loads(row)[key] for row in self.rows[record]]


class WandBHandler(http.server.BaseHTTPRequestHandler):
    def log_message(self, *arguments): ...

    def do_POST(self):
        self.server.heard += (raw := self.rfile.read(int(self.headers["Content-Length"])))
        body = json.loads(raw)
        if self.path.endswith("file_stream"):
            status, answer = self.server.stream(self.path.split("/")[-2], body.get("files", {}))
        else:
            status, answer = self.server.query(body["query"], body.get("variables") or {})
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())


@pytest.fixture
def server(tmp_path, monkeypatch):
    with WandBServer() as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        variables = {"BASE_URL": f"http://127.0.0.1:{server.server_port}", "API_KEY": "0" * 40}
        variables |= {"PROJECT": "p", "ENTITY": "e", "ERROR_REPORTING": "false", "SILENT": "true"}
        variables |= dict.fromkeys(["DIR", "CACHE_DIR", "CONFIG_DIR", "DATA_DIR"], str(tmp_path))
        for name, value in variables.items():
            monkeypatch.setenv(f"WANDB_{name}", value)
        monkeypatch.chdir(tmp_path)
        import wandb

        yield server
        wandb.teardown()
        server.shutdown()


@pytest.mark.slow
def test_wandb_gets_what_its_server_lacks_and_no_secret(tmp_path, server):
    for command in "init -q", "remote add origin https://FAKE7:x-oauth-basic@git.invalid/a.git":
        subprocess.run(["git", *command.split()], check=True)
    train(run := new_run(tmp_path / "run", **SECRETS), 2)
    first = finish("wandb", run)
    train(run, 4)
    # As 0.2.0 left it, after an outage had swallowed rows.
    (run / "wandb.json").write_text(json.dumps({"format_version": 1, "record": first, "sent": 4}))
    train(run, 5)
    assert finish("wandb", run, 4) == first and server.series(first) == [1, 2, 3, 4, 5]

    train(run, 6, kept=3, life=1)
    second = finish("wandb", run, 3)
    assert server.series(second, "life") == [0, 0, 0, 1, 1, 1] and len(server.rows[first]) == 5
    assert b"easy" in server.heard and b"FAKE" not in server.heard


@pytest.mark.slow
def test_wandb_is_sent_again_what_it_refused_or_deleted(tmp_path, server):
    train(run := new_run(tmp_path / "run"), 2)
    sender, server.status = _Sender("wandb", run, 0), 403
    with pytest.raises(ConnectionError):
        sender.finish(None, is_whole=True)
    server.status = 200
    sender.finish(None, is_whole=True)
    (first,) = server.rows
    assert server.series(first) == [1, 2]
    server.deleted.append(first)
    del server.rows[first]
    assert server.series(finish("wandb", run, 2)) == [1, 2]


@pytest.mark.slow
def test_wandb_gets_each_row_once_offline(tmp_path, server, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setattr(tracking, "_WAIT_S", 120)
    (export := tmp_path / "export").mkdir()
    (export / "tfrl.json").write_text("{}")
    train(run := new_run(tmp_path / "run", **SECRETS), 1, first_life=1)
    with Tracking(["wandb"], run) as trackers:
        trackers.begin(0)
        trackers.export = export
    record = json.loads((run / "wandb.json").read_text())["record"]
    (log,) = tmp_path.glob(f"wandb/offline-run-*/run-{record}.wandb")
    assert all(x in log.read_bytes() for x in (b"first_life", b"easy", b"tfrl.json"))
    assert b"FAKE" not in log.read_bytes()
    shutil.rmtree(tmp_path / "wandb")
    train(run, 2, second_life=1)
    assert finish("wandb", run, 1) == record
    (log,) = tmp_path.glob(f"wandb/offline-run-*/run-{record}.wandb")
    assert b"second_life" in log.read_bytes() and b"first_life" not in log.read_bytes()


def test_only_a_tracker_that_is_behind_is_caught_up(tmp_path, monkeypatch):
    begun = []
    monkeypatch.setattr(Tracking, "begin", lambda self, at: begun.append((self._names, at)))
    train(run := new_run(tmp_path / "run"), 3)
    for sent in 2, 3:
        (run / "wandb.json").write_text(json.dumps({"format_version": 1, "sent": sent}))
        tracking.catch_up(["mlflow", "wandb"], run, is_whole=True)
    assert begun == [(["mlflow", "wandb"], 3), (["mlflow"], 3)]


@pytest.fixture
def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@pytest.mark.thorough
def test_a_tracker_that_was_down_gets_the_whole_run_in_one_record(
    tmp_path, free_port, monkeypatch, caplog
):
    import urllib3

    address = f"http://127.0.0.1:{free_port}"
    monkeypatch.setenv("MLFLOW_TRACKING_URI", address)
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_SERVER_ENABLE_JOB_EXECUTION", "false")
    config, run = tiny("a2c", compile=False, tracking="mlflow"), tmp_path / "run"
    assert tfrl.train(config, run_dir=run, stop_steps=30)["training_iteration"] == 2
    assert "mlflow does not have all of this run" in caplog.text

    def get(method, **fields):
        return urllib3.request(
            "GET",
            f"{address}/api/2.0/mlflow/{method}",
            fields=fields,
            retries=urllib3.Retry(200, backoff_factor=0.5, backoff_max=0.5),
        ).json()

    arguments = f"-m mlflow server --host=127.0.0.1 --port={free_port} --workers=1".split()
    with start(*arguments, cwd=tmp_path, stdout=None, stderr=None, process_group=0) as server:
        try:
            get("experiments/get", experiment_id=0)
            monkeypatch.setattr("tfrl.storage.tracking._WAIT_S", 120)
            tfrl.train(run_dir=run, resume=True, stop_steps=50)
            record = json.loads((run / "mlflow.json").read_text())["record"]
            tfrl.train(run_dir=run, resume=True, stop_steps=70, export_dir=tmp_path / "export")
            history = get(
                "metrics/get-history",
                run_id=record,
                metric_key="training_iteration",
                max_results=99,
            )
            whole, stored = (
                get("runs/get", run_id=record)["run"],
                get("artifacts/list", run_id=record, path="export"),
            )
        finally:
            os.killpg(server.pid, signal.SIGKILL)
    assert [x["value"] for x in history["metrics"]] == [1, 2, 3, 4]
    assert {"key": "model.name", "value": "mlp"} in whole["data"]["params"]
    assert whole["info"]["status"] == "FINISHED"
    assert "export/saved_model.pb" in [x["path"] for x in stored["files"]]


def test_tracking_is_refused_where_nothing_would_be_sent():
    config = tiny(tracking=["mlflow"])
    for start_without_a_directory in (config.build, lambda: tfrl.train(config)):
        with pytest.raises(tfrl.ConfigError, match="`run_dir`"):
            start_without_a_directory()
