"""Runs the guide in docs/operations.md on Kafka with SASL, mutual TLS and ACLs, and Redis with TLS and ACLs."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import urlsplit

import pytest
import trustme
from confluent_kafka import Producer
from confluent_kafka.admin import (
    AclBinding,
    AdminClient,
    NewTopic,
    ScramCredentialInfo,
    ScramMechanism,
    UserScramCredentialUpsertion,
)
from cryptography.hazmat.primitives import serialization
from msgspec.structs import replace

from curbcast.local.process import ChildProcess, find_free_port
from curbcast.local.redis_server import RedisServer
from curbcast.schemas.errors import CurbcastError
from curbcast.schemas.events import INPUT_TOPICS, PINGS_TOPIC
from curbcast.schemas.settings import Settings
from curbcast.settings import load_settings
from curbcast.streams.checkpoint.redis_client import RedisUnavailable, make_redis_client, translate_redis_errors
from curbcast.streams.kafka.clients import KafkaUnavailable, fetch_cluster_metadata, make_consumer
from curbcast.streams.kafka.topics import INTERNAL_TOPICS, OUTPUT_TOPICS
from curbcast.streams.worker.optional_tasks import prepare_topics
from tests.harness.apache_kafka import ApacheKafka
from tests.harness.deployment import REPOSITORY_ROOT, wait_until
from tests.harness.event_generator import START_MS
from tests.schemas.registry_mock import MockRegistry

GUIDE = Path(REPOSITORY_ROOT, "docs", "operations.md").read_text()
SETTINGS, MAPPING = re.findall(r"```toml\n(.*?)```", GUIDE, re.DOTALL)
DOCTOR, WORKER, TAIL = (
    shlex.split(line.rstrip("&")) for line in re.search(r"```sh\n(.*?)```", GUIDE, re.S)[1].splitlines()
)
REDIS_RULES = re.search(r"\| Redis \| `(.*?)`", GUIDE)[1]
SECRETS = {"KAFKA_PASSWORD": "kafka-s3cret", "REDIS_PASSWORD": "redis-s3cret"}


def make_avro_record_schema(name, **fields):
    return {"type": "record", "name": name, "fields": [{"name": key, "type": kind} for key, kind in fields.items()]}


JOB_SCHEMA = make_avro_record_schema(
    "Change",
    state={"type": "enum", "name": "State", "symbols": ["ACCEPTED", "COLLECTED"]},
    changed_at={"type": "long", "logicalType": "timestamp-millis"},
    job=make_avro_record_schema(
        "Job", id="long", rider="string", pickup=make_avro_record_schema("Point", latitude="double", longitude="double")
    ),
)


def write_identity(authority, name, path):
    """Write a key and certificate for `name` to `path`. Java accepts only PKCS #8 keys."""
    certificate = authority.issue_cert(name)
    key = serialization.load_pem_private_key(certificate.private_key_pem.bytes(), None)
    pem = key.private_bytes(serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    path.write_bytes(pem + certificate.cert_chain_pems[0].bytes())
    return path


def grant_acls(admin, *grants):
    bindings = [
        AclBinding(kind, name, "PREFIXED", "User:curbcast", "*", action, "ALLOW") for kind, name, action in grants
    ]
    for future in admin.create_acls(bindings).values():
        future.result()


@pytest.fixture(scope="module")
def secured_cluster(java, tmp_path_factory):
    directory = tmp_path_factory.mktemp("secured")
    authority = trustme.CA()
    tls_port = find_free_port()
    ca_path = directory / "ca.pem"
    authority.cert_pem.write_to_path(ca_path)
    server_pem_path = write_identity(authority, "127.0.0.1", directory / "server.pem")
    write_identity(authority, "curbcast", directory / "client.pem")
    users = f"user default off\nuser curbcast on >{SECRETS['REDIS_PASSWORD']} {REDIS_RULES}\n"
    (directory / "users.acl").write_text(users)
    login = "org.apache.kafka.common.security.{} required {};"
    listener = {
        "sasl.enabled.mechanisms": "PLAIN,SCRAM-SHA-512",
        "plain.sasl.jaas.config": login.format("plain.PlainLoginModule", 'user_curbcast="plain-s3cret"'),
        "scram-sha-512.sasl.jaas.config": login.format("scram.ScramLoginModule", ""),
        "ssl.client.auth": "required",
    } | {
        f"ssl.{store}.{key}": value
        for store, path in (("keystore", server_pem_path), ("truststore", ca_path))
        for key, value in (("type", "PEM"), ("location", path))
    }
    properties = {f"listener.name.secure.{name}": value for name, value in listener.items()} | {
        "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
        "super.users": "User:ANONYMOUS",
    }
    tls = {
        "tls-port": tls_port,
        "tls-cert-file": server_pem_path,
        "tls-key-file": server_pem_path,
        "tls-auth-clients": "no",
    }
    with (
        ApacheKafka(properties, security_protocol="SASL_SSL") as kafka,
        RedisServer(tls | {"aclfile": directory / "users.acl"}),
        MockRegistry() as registry,
    ):
        admin = AdminClient({"bootstrap.servers": kafka.address})
        mechanism = ScramMechanism.SCRAM_SHA_512
        user = UserScramCredentialUpsertion("curbcast", ScramCredentialInfo(mechanism, 4096), b"kafka-s3cret")
        admin.alter_user_scram_credentials([user])["curbcast"].result()
        admin.create_topics([NewTopic("dispatch.jobs", 2)])["dispatch.jobs"].result()
        grant_acls(admin, ("TOPIC", "dispatch.jobs", "READ"), ("GROUP", "curbcast", "READ"))
        grant_acls(admin, ("TOPIC", "curbcast.", "READ"), ("TOPIC", "curbcast.", "WRITE"))
        addresses = {
            "kafka.example.com:9093": kafka.secure_address,
            "redis.example.com:6380": f"127.0.0.1:{tls_port}",
            "https://registry.example.com": registry.url,
        }
        settings = SETTINGS
        for placeholder, value in (addresses | SECRETS).items():
            settings = settings.replace(placeholder, value)
        (directory / "curbcast.toml").write_text(settings)
        (directory / "fleet.toml").write_text(MAPPING)
        yield SimpleNamespace(directory=directory, kafka=kafka, admin_client=admin, registry=registry)


def test_nested_avro_on_secured_cluster_produces_predictions(secured_cluster):
    def run_command(arguments):
        command = [sys.executable, "-m", *arguments]
        result = subprocess.run(command, cwd=secured_cluster.directory, capture_output=True, text=True, timeout=120)
        assert "s3cret" not in result.stdout + result.stderr and "Traceback" not in result.stderr
        return result

    job = {"id": 7, "rider": "ana", "pickup": {"latitude": 52.5, "longitude": 13.4}}
    producer = Producer({"bootstrap.servers": secured_cluster.kafka.address})
    producer.produce(
        "dispatch.jobs",
        secured_cluster.registry.build_avro_writer(JOB_SCHEMA)(
            {"state": "ACCEPTED", "changed_at": START_MS, "job": job}
        ),
    )
    assert producer.flush(60) == 0

    failed_start = run_command(WORKER)
    required_topics = re.findall(r"^  (\S+) \(partitions: (\d+)", failed_start.stderr, re.MULTILINE)
    assert (
        failed_start.returncode == 1
        and "curbcast.control (partitions: 1, cleanup.policy=compact)" in failed_start.stderr
    )
    for future in secured_cluster.admin_client.create_topics(
        [NewTopic(name, int(count)) for name, count in required_topics]
    ).values():
        future.result()

    doctor = run_command(DOCTOR)
    assert doctor.returncode == 0 and "records of dispatch.jobs parse" in doctor.stdout, doctor.stdout
    env = os.environ | {"CURBCAST_METRICS": "off"}
    worker = ChildProcess("worker", [sys.executable, "-m", *WORKER], secured_cluster.directory / "worker.log", env)
    try:
        promise = json.loads(run_command(TAIL).stdout)
        assert (promise["order_id"], promise["courier_id"], promise["ts"]) == ("7", "ana", START_MS)
        wait_until(lambda: "workers running: 1" in run_command(DOCTOR).stdout)
    finally:
        worker.stop()
    assert "s3cret" not in worker.log_path.read_text()
    assert "; retrying in " not in worker.log_path.read_text()
    assert "lack READ on the group other" in run_command([*DOCTOR, "--prefix", "other"]).stdout


@pytest.mark.parametrize("actions", [None, ("READ",), ("READ", "WRITE")], ids=["missing", "read-only", "writable"])
def test_worker_omits_optional_model_whose_topic_is_refused(secured_cluster, monkeypatch, caplog, actions):
    monkeypatch.chdir(secured_cluster.directory)
    settings = load_settings({"prefix": f"upgraded{len(actions or ())}"})
    names = {*INPUT_TOPICS, *INTERNAL_TOPICS, *OUTPUT_TOPICS} - {"delivery-etas"}
    grants = [("TOPIC", settings.topic(name), "WRITE") for name in names]
    if actions:
        names.add("delivery-etas")
        grants += [("TOPIC", settings.topic("delivery-etas"), action) for action in actions]
    admin = secured_cluster.admin_client
    grant_acls(admin, *grants)
    for future in admin.create_topics([NewTopic(settings.topic(name), 1) for name in names]).values():
        future.result()
    wait_until(lambda: set(map(settings.topic, names)) <= fetch_cluster_metadata(settings).topics.keys())

    topic_kinds = {settings.topic("pings"): PINGS_TOPIC}
    is_writable = "WRITE" in (actions or ())
    expected = "all" if is_writable else "pickup-eta,trip-eta,od-demand,parking"
    assert prepare_topics(settings, topic_kinds).predict == expected
    assert (settings.topic("delivery-etas") in caplog.text) != is_writable
    if not actions:
        with pytest.raises(KafkaUnavailable, match="delivery-etas"):
            prepare_topics(replace(settings, predict="delivery-eta"), topic_kinds)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["sasl.mechanism=PLAIN", "sasl.password=plain-s3cret"], None),
        (["sasl.password=wrong-s3cret"], "Authentication failed"),
        (["ssl.ca.location=client.pem"], "certificate verify failed"),
    ],
)
def test_kafka_accepts_sasl_plain_and_errors_name_their_cause(options, cause, secured_cluster, monkeypatch):
    monkeypatch.chdir(secured_cluster.directory)
    settings = load_settings({"kafka_options": options})
    if cause is None:
        assert "dispatch.jobs" in fetch_cluster_metadata(settings, 60).topics
        return
    with pytest.raises(KafkaUnavailable, match=cause) as error_info:
        fetch_cluster_metadata(settings, 4)
    assert "s3cret" not in str(error_info.value)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("?ssl_ca_certs=ca.pem", "", "certificate verify failed"),
        ("127.0.0.1", "localhost", "Hostname mismatch"),
        ("redis-s3cret", "wrong-s3cret", "invalid username-password"),
    ],
)
def test_redis_verifies_certificate_and_errors_hide_the_password(old, new, cause, secured_cluster, monkeypatch):
    monkeypatch.chdir(secured_cluster.directory)
    settings = Settings(redis=load_settings().redis.replace(old, new))
    with pytest.raises(RedisUnavailable, match=cause) as error_info, translate_redis_errors(settings):
        make_redis_client(settings).ping()
    assert "s3cret" not in str(error_info.value)


@pytest.mark.parametrize("rules", re.findall(r"\| Redis[^|]* \| `(.*?)`", GUIDE), ids=["worker", "dashboard"])
def test_documented_redis_acl_allows_a_database_number(rules, redis_url, prefix):
    with make_redis_client(Settings(redis=redis_url)) as administrator:
        administrator.execute_command("ACL", "SETUSER", prefix, "on", ">password", *rules.split())
    url = urlsplit(redis_url)
    with make_redis_client(Settings(redis=f"redis://{prefix}:password@{url.hostname}:{url.port}/3")) as client:
        assert client.get("curbcast:missing") is None


@pytest.mark.parametrize("name", ["enable.auto.commit", "isolation.level", "acks", "topic.auto.offset.reset"])
def test_kafka_option_that_would_break_recovery_is_rejected(name):
    with pytest.raises(CurbcastError, match="recovery depends"):
        make_consumer(Settings(kafka_options={name: "0"}))
