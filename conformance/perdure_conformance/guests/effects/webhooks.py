"""An agent that signs and compares with secrets, and passes on text from callers and peers."""

import hashlib
import hmac
import secrets

from perdure import Effect, agent, durable, http, query, remote, secret

SIGNING_KEY = secret("signing")
KEYED_HMAC = hmac.new(SIGNING_KEY.encode(), digestmod="sha256")


@durable(Effect.READ_LOCAL)
def pair_with_key(text: str, key: str) -> list[str]:
    return [text, key]


def compute_signature(key: str, payload: str) -> str:
    return hmac.new(key.encode("utf-8"), msg=payload.encode("utf-8"), digestmod=hashlib.sha256).hexdigest()


class _Keys:
    def get_placeholder(self) -> str:
        return SIGNING_KEY

    def keep_keys(self, text: str) -> None:
        self.keys = pair_with_key(text, SIGNING_KEY)

    def sign_with_kept_keys(self, payload: str) -> list[str]:
        return [compute_signature(key, payload) for key in self.keys]


@agent
class Verifier(_Keys):
    keys: list[str] = []

    def __init__(self, name: str) -> None: ...

    def verify_event(self, payload: str, signature: str) -> bool:
        return hmac.compare_digest(compute_signature(SIGNING_KEY, payload), signature)

    @query
    def verify_in_query(self, payload: str, signature: str) -> bool:
        return self.verify_event(payload, signature)

    def sign_in_each_form(self, first: str, second: str) -> list[str]:
        key, message = SIGNING_KEY.encode(), (first + second).encode()
        prefix = KEYED_HMAC.copy()
        prefix.update(first.encode())
        whole = prefix.copy()
        whole.update(memoryview(second.encode()))
        return [
            whole.hexdigest(),
            prefix.digest().hex(),
            hmac.digest(key, message, "sha1").hex(),
            hmac.HMAC(bytearray(key), message, hashlib.sha512).hexdigest(),
            hmac.new(b"AWS4" + key, message, "sha256").hexdigest(),
        ]

    def check_token(self, token: str) -> list[bool]:
        return [
            hmac.compare_digest(token, SIGNING_KEY),
            secrets.compare_digest(SIGNING_KEY.encode(), token.encode()),
            hmac.compare_digest(f"Bearer {token}", f"Bearer {SIGNING_KEY}"),
        ]

    def compare_plainly(self, token: str) -> bool:
        return token == SIGNING_KEY

    def ask_other_agent(self, name: str) -> list[bool]:
        return remote(Verifier)(name).check_token(SIGNING_KEY)

    def forward_text(self, url: str, text: str) -> None:
        http.post(url, headers={"X-Text": text}, body=text)

    def forward_response(self, source_url: str, url: str) -> list[bool]:
        text = http.post(source_url, body=SIGNING_KEY).text
        self.forward_text(url, text)
        return self.check_token(text)

    def copy_document(self, source_url: str, url: str) -> str:
        """Returns the document as the agent sees it, or the kind of error."""
        response = http.get(source_url, headers={"Authorization": secret("database")})
        try:
            http.put(url, json=response.json())
        except http.Error as error:
            return error.kind
        return response.text


@agent(snapshot="every(1)")
class SavedVerifier(_Keys):
    keys: list[str] = []

    def __init__(self, name: str) -> None: ...
