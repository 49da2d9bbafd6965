"""Outside proof of a ledger entry's digest: SSH signatures and RFC 3161 timestamps.

Both are checked against what the reader trusts, and never against a key or certificate that came
with the proof.
"""

import re
import ssl
import subprocess
import tempfile
from datetime import UTC, datetime
from pathlib import Path

from lawful_prereg.errors import InvalidInput, RunFailed

NAMESPACE = "lawful-prereg"


def _call(*command: str | Path, given: bytes = b"") -> subprocess.CompletedProcess[bytes]:
    try:
        return subprocess.run(command, input=given, capture_output=True, check=False)
    except FileNotFoundError:
        raise RunFailed(f"{command[0]} is needed for this and is not installed") from None


def sign(subject: str, key: Path) -> bytes:
    """An SSH signature of a digest, made by `ssh-keygen` with this key."""
    done = _call("ssh-keygen", "-Y", "sign", "-n", NAMESPACE, "-f", key, given=subject.encode())
    if done.returncode:
        raise InvalidInput(
            f"ssh-keygen could not sign: {done.stderr.decode(errors='replace').strip()}"
        )
    return done.stdout


def signer_of(subject: str, signature: Path, signers: Path) -> str | None:
    """Who, in an allowed_signers file, made this signature."""
    files = "-f", signers.resolve(), "-s", signature.resolve()
    named = _call("ssh-keygen", "-Y", "find-principals", *files).stdout.decode(errors="replace")
    for principal in named.splitlines():
        verify = "-Y", "verify", "-n", NAMESPACE, "-I", principal
        if _call("ssh-keygen", *verify, *files, given=subject.encode()).returncode == 0:
            return principal
    return None


def is_proof_of(subject: str, file: Path) -> bool:
    """Whether a file has the form of a signature, or of a timestamp of this subject."""
    data = file.read_bytes()
    return data.startswith(b"-----BEGIN SSH SIGNATURE-----") or bytes.fromhex(_hex(subject)) in data


def timestamp_query(subject: str) -> bytes:
    """The RFC 3161 request that asks an authority to date a digest."""
    done = _call("openssl", "ts", "-query", "-sha256", "-cert", "-digest", _hex(subject))
    if done.returncode or not done.stdout:
        raise _unfit("make a timestamp query")
    return done.stdout


def claimed_time(subject: str, reply: bytes) -> datetime | None:
    """The time in a granted reply about this subject. Nothing here vouches for it."""
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "reply.tsr")).write_bytes(reply)
        text = _call("openssl", "ts", "-reply", "-text", "-in", path).stdout.decode(
            errors="replace"
        )
    # The status before it is free text that no signature covers.
    signed = text.rpartition("\nTST info:\n")[2]
    times = re.findall(r"^Time stamp: (\w+ +\d+ [\d:]+)\S* (\d+) GMT$", signed, re.MULTILINE)
    if len(times) != 1 or bytes.fromhex(_hex(subject)) not in reply:
        return None
    return datetime.strptime(" ".join(times[0]), "%b %d %H:%M:%S %Y").replace(tzinfo=UTC)


def time_of(subject: str, reply: Path, roots: Path) -> datetime | None:
    """The time that an authority under one of these roots gave, with a then valid certificate.

    LibreSSL, which is macOS's `openssl`, can check a certificate only as of now, and older versions
    cannot read every token. So its yes counts, and its no says nothing about the proof.
    """
    capable = re.match(r"OpenSSL (1\.1|[3-9]|\d\d)", _openssl_version()) is not None
    if time := claimed_time(subject, reply.read_bytes()):
        about = ["-digest", _hex(subject), "-in", str(reply.resolve())]
        about += ["-attime", str(int(time.timestamp()))] if capable else []
        with tempfile.TemporaryDirectory() as folder:
            (trusted := Path(folder, "roots.pem")).write_bytes(_as_pem(roots))
            if _call("openssl", "ts", "-verify", *about, "-CAfile", trusted).returncode == 0:
                return time
    if not capable:
        raise _unfit(f"tell whether {reply.name} is valid")
    return None


def _as_pem(roots: Path) -> bytes:
    data = roots.read_bytes()
    pem = data if b"-----BEGIN" in data else ssl.DER_cert_to_PEM_cert(data).encode()
    if _call("openssl", "x509", "-noout", given=pem).returncode:
        raise InvalidInput(f"{roots}: holds no certificate; give the roots in PEM or DER form")
    return pem


def _openssl_version() -> str:
    return _call("openssl", "version").stdout.decode(errors="replace").strip()


def _unfit(task: str) -> RunFailed:
    return RunFailed(
        f"this machine's openssl ({_openssl_version() or 'of no known version'}) is unfit to "
        f"{task}. Put OpenSSL 3 first on the PATH; on macOS, `brew install openssl`"
    )


def _hex(digest: str) -> str:
    return digest.removeprefix("sha256:")
