"""History, exports and model directories on a real S3 server."""

import json
import os
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import polars as pl
import pytest

from curbcast.cli import main
from curbcast.demo.scenario import DEMO_MODELS_DIRECTORY
from curbcast.local.process import LOOPBACK, find_free_port
from curbcast.models.runtime.loader import ModelLoader
from curbcast.models.runtime.repository import ModelRepository
from curbcast.schemas.errors import CurbcastError
from curbcast.schemas.events import Ping
from curbcast.schemas.internal import ErasureRequest
from curbcast.schemas.settings import Settings
from curbcast.schemas.storage import StorageError, bucket, lease, open_directory
from curbcast.schemas.tables import TablePaths, read_history
from curbcast.settings import load_settings
from curbcast.simulator.scenario import Scenario
from curbcast.streams.kafka.control_topic import send_control_records
from curbcast.streams.worker.periodic_jobs import JOB_INTERVAL_S
from curbcast.transfer.export_directory import ExportDirectory
from tests.commands.test_publish_and_export import START_MS, CliHarness
from tests.harness.deployment import Deployment, wait_until
from tests.harness.s3_server import ACCESS_KEY_ID, BUCKET, S3Server
from tests.offline.model_versions import copy_version, get_version_numbers, set_model_aliases


@pytest.fixture(scope="module")
def s3_server():
    with S3Server() as server:
        yield server


@pytest.fixture(autouse=True)
def storage_environment(s3_server, monkeypatch):
    """With an explicit endpoint and keys, no client contacts a cloud host or an instance metadata service."""
    for name in list(os.environ):
        if name.upper().startswith(("AWS_", "AZURE_", "GOOGLE_")) or name.upper().endswith("_PROXY"):
            monkeypatch.delenv(name)
    for name, value in s3_server.environment.items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def url(prefix):
    return f"s3://{BUCKET}/{prefix}"


@pytest.fixture
def models_url(url):
    """A model directory with the demo's trip model."""
    source = open_directory(DEMO_MODELS_DIRECTORY / "trip-eta")
    for name in source.list_files():
        open_directory(url).write_file(f"trip-eta/{name}", source.read_file(name))
    return url


def read_model_timezone(models_url):
    repository = ModelRepository(open_directory(models_url), "trip-eta")
    return repository.read_metadata(repository.resolve_version("v1")).conditions["timezone"]


def start_loader(models_url):
    loader = ModelLoader(Settings(models=models_url, timezone=read_model_timezone(models_url)), ["trip-eta"])
    assert get_version_numbers(loader.load_models()) == ("v1", None)
    return loader


def read_courier_ids(*locations):
    batches = read_history(TablePaths(pings=locations), Settings())
    return sorted(ping.courier_id for batch in batches for ping in batch.pings.list_pings())


def test_loader_follows_the_rollout_commands(models_url):
    loader = start_loader(models_url)
    copy_version(models_url)
    assert loader.reload_if_changed() is None
    for command, expected_versions in [
        ("shadow trip-eta latest", ("v1", "v2")),
        ("promote trip-eta", ("v2", None)),
        ("rollback trip-eta", ("v1", None)),
    ]:
        assert main(["models", *command.split(), "--models", models_url]) == 0
        assert get_version_numbers(loader.reload_if_changed()) == expected_versions
    assert main(["models", "remove", "trip-eta", "v2", "--models", models_url]) == 0
    assert not [name for name in open_directory(models_url).list_files() if "/v2-" in name]


@pytest.mark.parametrize(("suffix", "expected_message"), [("-typo", "no directory s3:"), ("/trip-eta", "lies inside")])
def test_wrong_model_url_is_rejected(models_url, suffix, expected_message):
    with pytest.raises(CurbcastError, match=expected_message):
        ModelLoader(Settings(models=models_url + suffix)).load_models()


def test_concurrent_writers_lose_no_version_or_promotion(models_url):
    def release_version(seed):
        version = copy_version(models_url, seed=seed)
        with ModelRepository(open_directory(models_url), "trip-eta").edit_aliases() as aliases:
            aliases.promote_version(version)
        return version

    with ThreadPoolExecutor(4) as executor:
        versions = list(executor.map(release_version, range(4)))
    assert sorted(version[:2] for version in versions) == ["v2", "v3", "v4", "v5"]
    aliases = ModelRepository(open_directory(models_url), "trip-eta").read_aliases()
    assert {aliases.active, *aliases.previous_versions} >= set(versions)


def test_writer_that_lost_its_lock_cannot_undo_a_promotion(models_url):
    repository = ModelRepository(open_directory(models_url), "trip-eta")
    with pytest.raises(StorageError, match="another process has changed"), repository.edit_aliases() as aliases:
        open_directory(models_url).write_file("trip-eta/.lock", b"")
        set_model_aliases(models_url, active="v7-000000")
        aliases.promote_version(None)
    assert repository.read_aliases().active == "v7-000000"


def test_lock_excludes_a_second_export_and_expires_after_a_crash(url, monkeypatch):
    monkeypatch.setattr(lease, "LEASE_DURATION_S", 2)
    with closing(ExportDirectory(url)), pytest.raises(CurbcastError, match="another export is writing to s3:"):
        ExportDirectory(url)
    open_directory(url).write_file(".lock", b"the token of a killed process")
    start_time_s = time.monotonic()
    ExportDirectory(url).close()
    assert time.monotonic() - start_time_s >= 2


def test_loaded_model_serves_while_the_store_is_unreachable(models_url, s3_server, monkeypatch, caplog):
    monkeypatch.setitem(bucket._CLIENT_OPTIONS, "read_timeout", "2s")
    monkeypatch.setitem(bucket._RETRY_OPTIONS, "max_retries", 0)
    loader = start_loader(models_url)
    set_model_aliases(models_url, copy_version(models_url))
    s3_server.child.process.send_signal(signal.SIGSTOP)
    try:
        assert loader.reload_if_changed() is None
    finally:
        s3_server.child.process.send_signal(signal.SIGCONT)
    assert "trip-eta continues with trip-eta@v1-" in caplog.text
    assert get_version_numbers(loader.reload_if_changed()) == ("v2", None)
    assert not loader.load_errors


def test_worker_predicts_while_the_store_hangs(models_url, s3_server, kafka, redis_url, prefix, tmp_path):
    def list_served_versions():
        return [heartbeat["models"]["trip-eta"] for heartbeat in deployment.read_heartbeats() if heartbeat["shards"]]

    lat, lng = Scenario().center
    request = {"request_id": "r", "ts": START_MS}
    request |= {"origin_lat": lat, "origin_lng": lng, "dest_lat": lat + 0.01, "dest_lng": lng}
    settings = {"models": models_url, "timezone": read_model_timezone(models_url), "predict": "trip-eta"}
    first_version = ModelRepository(open_directory(models_url), "trip-eta").resolve_version("v1")
    with Deployment(kafka, redis_url, prefix, tmp_path, **settings) as deployment:
        deployment.start_worker()
        wait_until(list_served_versions, [f"trip-eta@{first_version}"])
        s3_server.child.process.send_signal(signal.SIGSTOP)
        try:
            # By then, a poll of the model directory is blocked.
            time.sleep(2 * JOB_INTERVAL_S)
            deployment.send_events([("ride-requests", request)])
            wait_until(
                lambda: [eta["model"] for eta in deployment.read_topic("trip-etas")],
                [f"trip-eta@{first_version}"],
                timeout_s=25,
            )
        finally:
            s3_server.child.process.send_signal(signal.SIGCONT)
        second_version = copy_version(models_url)
        set_model_aliases(models_url, second_version)
        wait_until(list_served_versions, [f"trip-eta@{second_version}"])


def test_failed_download_is_retried_without_a_change(models_url, monkeypatch):
    def raise_storage_error(*_):
        raise StorageError("unreachable")

    loader = start_loader(models_url)
    set_model_aliases(models_url, copy_version(models_url))
    with monkeypatch.context() as patch:
        patch.setattr(bucket.Bucket, "read_object", raise_storage_error)
        assert [loader.reload_if_changed() for _ in range(3)] == [None] * 3
    assert get_version_numbers(loader.reload_if_changed()) == ("v2", None)


def test_history_is_read_from_a_file_a_directory_or_a_glob(url):
    directory = open_directory(url)
    for name in ("courier_id=a/1.csv", "courier_id=b c%3Aé/2 [x].csv", "courier_id=d/3.txt", "_temporary/4.csv"):
        directory.write_file(f"pings/{name}", f"ts,lat,lng\n{START_MS},1,2\n".encode())
    directory.write_file("pings-old/5.csv", f"courier_id,ts,lat,lng\ne,{START_MS},1,2\n".encode())
    assert read_courier_ids(f"{url}/pings/courier_id=a/1.csv") == ["a"]
    assert read_courier_ids(f"{url}/pings/c*/*.csv") == ["a", "b c:é"]
    assert read_courier_ids(f"{url}/pings/", f"{url}/pings/courier_id=a") == ["a", "b c:é", "d"]
    directory.delete_file("pings/courier_id=d/3.txt")
    assert read_courier_ids(f"{url}/pings") == ["a", "b c:é"]
    with pytest.raises(CurbcastError, match=f"no file matches {url}/ping$"):
        read_courier_ids(f"{url}/ping")


def test_url_inside_a_delta_table_omits_removed_files(url, tmp_path):
    for courier_id in ("removed", "kept"):
        rows = pl.DataFrame({"courier_id": [courier_id], "city": "x", "ts": START_MS, "lat": 1.0, "lng": 2.0})
        rows.write_delta(tmp_path, mode="overwrite", delta_write_options={"partition_by": ["city"]})
    for name in open_directory(tmp_path).list_files():
        open_directory(url).write_file(name, (tmp_path / name).read_bytes())
    for suffix in ("/city=x/*.parquet", "/city=x", ""):
        assert read_courier_ids(url + suffix) == ["kept"]


def test_export_is_incremental_and_applies_erasures(url, kafka, prefix, tmp_path, capsys):
    cli = CliHarness(kafka, prefix, tmp_path)
    for courier_id in ("a", "b"):
        cli.send_events(Ping(courier_id, START_MS, 1, 2))
        assert cli.run_command("export", "--out", url) == 0
    assert f"--pings {url}/pings" in capsys.readouterr().out
    assert read_courier_ids(f"{url}/pings") == ["a", "b"]
    send_control_records(cli.settings, [ErasureRequest("a", START_MS)])
    assert cli.run_command("export", "--out", url) == 0
    assert pl.read_parquet(open_directory(url).read_file("pings/000001.parquet")).is_empty()
    assert read_courier_ids(f"{url}/pings") == ["b"]


@pytest.mark.parametrize(
    ("location", "variables", "expected_cause"),
    [
        (f"s3://{BUCKET}/x", {"AWS_SECRET_ACCESS_KEY": "wrong-s3cret"}, "403 Forbidden, SignatureDoesNotMatch"),
        (f"s3://{BUCKET}/x", {"AWS_ENDPOINT_URL": "http://user:s3cret@{closed_address}"}, "Connection refused"),
        ("s3://missing/x", {}, "NoSuchBucket"),
        (f"s3://id:s3cret@{BUCKET}/x", {}, "environment variables"),
        (f"s3://id:s3cret/s3cret@{BUCKET}/x", {}, "environment variables"),
        (f"s3://{BUCKET}/x?sig=s3cret", {}, "environment variables"),
        ("ftp://id:s3cret@{closed_address}/x", {}, "must begin with s3://"),
    ],
)
def test_errors_name_the_cause_and_no_credential(location, variables, expected_cause, monkeypatch, capsys):
    closed_address = f"{LOOPBACK}:{find_free_port()}"
    monkeypatch.setitem(bucket._RETRY_OPTIONS, "max_retries", 0)
    for name, value in variables.items():
        monkeypatch.setenv(name, value.format(closed_address=closed_address))
    location = location.format(closed_address=closed_address)
    for arguments in (["models", "rollback", "trip-eta", "--models", location], ["mapping", "--pings", location]):
        assert main(arguments) == 1
        message = capsys.readouterr().err
        assert expected_cause in message
        assert "s3cret" not in message and ACCESS_KEY_ID not in message


def test_google_and_azure_stores_are_built_without_a_request(monkeypatch):
    endpoint = f"http://{LOOPBACK}:{find_free_port()}"
    service_account = dict.fromkeys(("private_key", "private_key_id", "client_email"), "")
    service_account |= {"gcs_base_url": endpoint, "disable_oauth": True}
    monkeypatch.setenv("GOOGLE_SERVICE_ACCOUNT_KEY", json.dumps(service_account))
    monkeypatch.setenv("AZURE_STORAGE_ENDPOINT", endpoint)
    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT_NAME", "account")
    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT_KEY", "czNjcmV0")
    for location, store_type in (("gs://fleet/models", "GCSStore"), ("az://fleet/models", "AzureStore")):
        directory = open_directory(location)
        assert type(directory.bucket._store).__name__ == store_type
        assert directory.get_location("a") == f"{location}/a"


def test_url_without_the_extra_names_what_to_install(url, monkeypatch):
    monkeypatch.setitem(sys.modules, "obstore", None)
    with pytest.raises(CurbcastError, match=r"pip install '\.\[storage\]'"):
        open_directory(url)


def test_url_in_the_settings_file_is_not_a_relative_path(url, tmp_path):
    (tmp_path / "curbcast.toml").write_text(f'models = "{url}"')
    assert load_settings({"config": str(tmp_path / "curbcast.toml")}, {}).models == url
