"""Recognizes files that hold a private key or a similar credential, whatever their names."""

import re

_PRIVATE_KEY = re.compile(
    # PEM, OpenSSH and OpenPGP, also inside a JSON or YAML string. A label with no key data after it does not count.
    rb"-----BEGIN [A-Z0-9 ]{0,30}PRIVATE KEY(?: BLOCK)?-----(?:(?!-----).){0,300}?[A-Za-z0-9+/]{40}"
    rb"|PuTTY-User-Key-File-\d: "
    rb"|AGE-SECRET-KEY-1[0-9A-Z]{50}"
    # A kubeconfig or a Kubernetes secret, which holds PEM in base64.
    rb"|(?:client-key-data|tls\.key)\"?: {1,4}\"?LS0tLS1CRUdJTi",
    re.DOTALL,
)
# A DER sequence that begins with a version, and then has an algorithm (PKCS #8), a modulus (PKCS #1) or a scalar
# (SEC 1). Or a Java keystore.
_BINARY_KEY = re.compile(
    rb"\x30(?:[\x00-\x7f]|\x81.|\x82..)\x02\x01(?:\x00\x30.\x06|\x00\x02[\x81\x82]|\x01\x04[\x20\x30\x42])"
    rb"|\xfe\xed\xfe\xed\x00\x00\x00[\x01\x02]",
    re.DOTALL,
)
#: A file that matches both patterns of a pair is a private JSON Web Key, or Google OAuth credentials.
_JSON_MEMBERS = [
    (re.compile(rb'"kty"\s*:\s*"'), re.compile(rb'"[dk]"\s*:\s*"[\w-]{22}')),
    (
        re.compile(rb'"client_id"\s*:\s*"[^"]{1,200}\.googleusercontent\.com"'),
        re.compile(rb'"client_secret"\s*:\s*"[\w-]{20}'),
    ),
]


def contains_credential(content: bytes) -> bool:
    if _BINARY_KEY.match(content):
        return True
    if content.startswith((b"\xff\xfe", b"\xfe\xff")):
        content = content.decode("utf-16", "replace").encode()
    return bool(_PRIVATE_KEY.search(content)) or any(all(p.search(content) for p in pair) for pair in _JSON_MEMBERS)
