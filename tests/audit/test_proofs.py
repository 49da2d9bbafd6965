import http.server
import os
import shutil
import ssl
import subprocess
import threading

import pytest
from studies import lawful, table_study, write_csv

CONFIG = """
[tsa]
default_tsa = this
[this]
serial = serial
signer_cert = tsa.pem
signer_key = tsa.key
certs = root.pem
signer_digest = sha256
default_policy = 1.2.3.4
digests = sha256
"""


def call(folder, command):
    subprocess.run(command, cwd=folder, check=True, capture_output=True)


class Authority(http.server.HTTPServer):
    """An RFC 3161 service on loopback, whose tokens carry its root certificate."""

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), Stamping)
        self.folder, self.url = folder, f"http://127.0.0.1:{self.server_port}"
        self.root = folder / "root.pem"
        (folder / "tsa.cnf").write_text(CONFIG)
        new = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2"
        call(folder, f"{new} -subj /CN=Root -keyout root.key -out root.pem".split())
        leaf = (
            f"{new} -subj /CN=Authority -keyout tsa.key -out tsa.pem -CA root.pem -CAkey root.key "
            "-addext basicConstraints=CA:FALSE -addext extendedKeyUsage=critical,timeStamping"
        )
        call(folder, leaf.split())


class Stamping(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        folder = self.server.folder
        (folder / "query").write_bytes(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path == "/":
            command = "openssl ts -reply -config tsa.cnf -queryfile query -out reply"
            call(folder, command.split())
        self.send_response(200)
        self.end_headers()
        self.wfile.write((folder / "reply").read_bytes())

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def authorities(tmp_path_factory):
    """Two, with the same names in their certificates."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("no_proxy", "127.0.0.1")
        servers = [Authority(tmp_path_factory.mktemp("authority")) for _ in range(2)]
        for server in servers:
            threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield servers
        for server in servers:
            server.shutdown()
            server.server_close()


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    folder = tmp_path_factory.mktemp("keys")
    for name in ("author", "stranger"):
        call(folder, ["ssh-keygen", "-t", "ed25519", "-N", "", "-C", "", "-f", name])
        (folder / f"{name}.signers").write_text(f"{name} {(folder / f'{name}.pub').read_text()}")
    return folder


@pytest.fixture
def frozen(workspace):
    table = {"columns": {"unit": "string", "value": "number"}, "keys": {"unit": ["u"]}}
    workspace.freeze(table_study(workspace, table, []))
    return workspace


def seal(workspace):
    workspace.attach("t", "d", write_csv(workspace.root / "d.csv", [{"unit": "u", "value": 1}]))
    workspace.analyze("t")


def levels(workspace, **trust):
    (audit,) = workspace.audit(**trust)["studies"]
    assert audit["broken"] == []
    return audit["levels"]["freeze"], audit["levels"]["records"]


def test_signatures_count_only_against_the_readers_signers(frozen, keys):
    mine = keys / "author.signers"
    assert lawful(frozen, "sign", "t", "--key", keys / "author").exit_code == 0
    seal(frozen)
    assert levels(frozen, signers=mine) == ("signed", "self-attested")
    frozen.sign("t", keys / "author")
    assert levels(frozen, signers=mine) == ("signed", "signed")
    assert levels(frozen) == ("self-attested", "self-attested")
    assert "Level: signed" in lawful(frozen, "audit", "--signers", mine).output
    done = lawful(frozen, "audit", "--signers", keys / "stranger.signers")
    assert (done.exit_code, "proofs/000001.sig" in done.output) == (3, True)


def test_a_proof_made_after_output_says_nothing_of_the_freeze(frozen, keys):
    seal(frozen)
    frozen.sign("t", keys / "author")
    assert levels(frozen, signers=keys / "author.signers") == ("self-attested", "signed")


def test_a_key_that_cannot_sign(frozen, keys):
    assert lawful(frozen, "sign", "t", "--key", keys / "missing").exit_code == 2


def test_timestamps_count_only_against_the_readers_root(frozen, authorities, tmp_path):
    trusted, second = authorities
    assert lawful(frozen, "timestamp", "t", "--authority", trusted.url).exit_code == 0
    seal(frozen)
    frozen.timestamp("t", trusted.url)
    assert levels(frozen, roots=trusted.root) == ("timestamped", "timestamped")
    assert levels(frozen) == ("self-attested", "self-attested")
    frozen.bundle("t", tmp_path / "t.zip")
    done = lawful(frozen, "audit", tmp_path / "t.zip", "--roots", trusted.root)
    assert "Level: timestamped" in done.output
    done = lawful(frozen, "audit", "--roots", second.root)
    assert (done.exit_code, "proofs/000001.tsr" in done.output) == (3, True)


def test_a_root_may_be_der_and_anything_else_accuses_nobody(frozen, authorities, tmp_path):
    frozen.timestamp("t", authorities[0].url)
    (root := tmp_path / "root.cer").write_bytes(
        ssl.PEM_cert_to_DER_cert(authorities[0].root.read_text())
    )
    assert levels(frozen, roots=root)[0] == "timestamped"
    root.write_text("<html>Not found</html>")
    assert lawful(frozen, "audit", "--roots", root).exit_code == 2


LIBRESSL = """#!/bin/sh
case "$*" in version) echo LibreSSL 3.3.6; exit;; *-attime*) exit 1;; esac
exec {openssl} "$@"
"""
"""A stand-in for macOS's openssl, whose `ts` has no -attime."""


def test_libressl_verifies_or_is_called_unfit(frozen, authorities, tmp_path, monkeypatch):
    (tool := tmp_path / "openssl").write_text(LIBRESSL.format(openssl=shutil.which("openssl")))
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    frozen.timestamp("t", authorities[0].url)
    assert levels(frozen, roots=authorities[0].root)[0] == "timestamped"
    done = lawful(frozen, "audit", "--roots", authorities[1].root)
    assert (done.exit_code, "(LibreSSL 3.3.6) is unfit" in done.output) == (1, True)


def test_a_stale_answer_is_not_stored(frozen, authorities):
    frozen.timestamp("t", authorities[0].url)
    seal(frozen)
    assert (
        lawful(frozen, "timestamp", "t", "--authority", authorities[0].url + "/old").exit_code == 1
    )
    assert len(list(frozen.root.glob("protocols/t.frozen/proofs/*"))) == 1


def test_a_timestamp_later_than_the_output_does_not_date_the_freeze(frozen, authorities, forge):
    frozen.timestamp("t", authorities[0].url)
    seal(frozen)
    forge(frozen, "t", lambda entries: entries[-1].update(time="2000-01-01T00:00:00+00:00"))
    frozen.analyze("t")
    assert levels(frozen, roots=authorities[0].root) == ("self-attested", "self-attested")


@pytest.mark.parametrize("method", ["signature", "timestamp"])
def test_a_proof_does_not_survive_a_rewritten_ledger(frozen, keys, authorities, forge, method):
    if method == "signature":
        file, trust = (
            frozen.sign("t", keys / "author")["file"],
            {"signers": keys / "author.signers"},
        )
    else:
        file, trust = (
            frozen.timestamp("t", authorities[0].url)["file"],
            {"roots": authorities[0].root},
        )
    forge(frozen, "t", lambda entries: entries[0].update(time="2000-01-01T00:00:00+00:00"))
    forge(frozen, "t", lambda entries: entries[1]["body"].update(subject=entries[0]["digest"]))
    assert frozen.audit(**trust)["studies"][0]["broken"][0].startswith(f"{file}: does not verify")
    (frozen.root / file).write_bytes(b"")
    assert frozen.audit()["studies"][0]["broken"][0].startswith(f"{file}: has been altered")
