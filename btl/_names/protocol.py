"""The name service's wire format. A connection carries one request.

    server: MAGIC, challenge
    client: frame of (nonce, operation, name's length, name, value)
    server: frame of (status, value)

A frame is its body's length, an HMAC and the body. A request's HMAC covers the challenge, and a reply's covers
the request's, so neither can be replayed, and the secret itself never travels. Nothing is encrypted.
"""

import enum
import hashlib
import hmac
import struct

MAGIC = b"btln\x01"
NONCE_BYTES = 16
FRAME = struct.Struct("!I32s")
REQUEST = struct.Struct(f"!{NONCE_BYTES}sBB")
MAX_NAME_BYTES = 255
MAX_VALUE_BYTES = 64 << 10
MAX_BODY_BYTES = REQUEST.size + MAX_NAME_BYTES + MAX_VALUE_BYTES
MIN_SECRET_BYTES = 16
LONGEST_WAIT_SECONDS = 86_400.0  # For one system call: poll takes its milliseconds as an int.
_PORTS = range(20_000, 30_000)  # Below Linux's ephemeral ports, which outgoing connections take at random.


class Operation(enum.IntEnum):
    PUBLISH = 1
    LOOKUP = 2
    WITHDRAW = 3


class Status(enum.IntEnum):
    OK = 0
    MISSING = 1
    FULL = 2
    REFUSED = 3


class Job:
    """Where a job's server is, and the key that its messages are signed with."""

    def __init__(self, job: str | int, secret: str | bytes, host: str, port: int | None) -> None:
        if isinstance(job, bool) or not isinstance(job, str | int) or job == "":
            raise ValueError(f"a job's id is a non-empty string or an integer, not {job!r:.80}")
        secret = secret.encode(errors="surrogateescape") if isinstance(secret, str) else secret
        if not isinstance(secret, bytes) or len(secret) < MIN_SECRET_BYTES:
            raise ValueError(
                f"the secret must be text or bytes, at least {MIN_SECRET_BYTES} long. "
                "Make one with secrets.token_hex()."
            )
        if not (isinstance(host, str) and host and host.isprintable()):
            raise ValueError(f"host must be a name or an IP address, not {host!r:.80}")
        if port is not None and (type(port) is not int or not 0 <= port <= 65535):
            raise ValueError(f"port must be from 0 to 65535, or None for the job's own, not {port!r:.80}")
        identity = str(job).encode(errors="surrogateescape")
        derived = _PORTS[int.from_bytes(hashlib.sha256(identity).digest()) % len(_PORTS)]
        self.host, self.port = host, derived if port is None else port
        self._key = hmac.digest(secret, identity, "sha256")

    def sign(self, previous: bytes, body: bytes) -> bytes:
        """Sign `body` together with `previous`, which is the greeting or the request's signature.

        Those two differ in length. The length is signed too, so a request can never pass for a reply.
        """
        return hmac.digest(self._key, bytes([len(previous)]) + previous + body, "sha256")

    def frame(self, previous: bytes, body: bytes) -> bytes:
        return FRAME.pack(len(body), self.sign(previous, body)) + body

    def is_signed(self, previous: bytes, body: bytes, signature: bytes) -> bool:
        return hmac.compare_digest(self.sign(previous, body), signature)


# A refusal is not signed, since whoever lacks the secret must get nothing that was made with it.
REFUSAL = FRAME.pack(1, b"") + bytes([Status.REFUSED])
