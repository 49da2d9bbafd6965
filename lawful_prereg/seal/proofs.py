"""Outside proof of a ledger entry's digest: SSH signatures and RFC 3161 timestamps.

Both are checked against what the reader trusts, and never against a key or certificate that came
with the proof.
"""

import re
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
    return _call("openssl", "ts", "-query", "-sha256", "-cert", "-digest", _hex(subject)).stdout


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
    """The time that an authority under one of these roots gave, with a then valid certificate."""
    if not (time := claimed_time(subject, reply.read_bytes())):
        return None
    about = "-digest", _hex(subject), "-in", reply.resolve(), "-attime", str(int(time.timestamp()))
    done = _call("openssl", "ts", "-verify", *about, "-CAfile", roots.resolve())
    return time if done.returncode == 0 else None


def _hex(digest: str) -> str:
    return digest.removeprefix("sha256:")
