"""Patches botocore, which boto3 uses."""

from typing import Any

from perdure._patches.adapters import hmac
from perdure._runtime import secret_tags


def patch_connection(module: Any) -> None:
    """Patch `botocore.awsrequest`, whose connections poll their socket for a `100 Continue` response."""
    del module.AWSConnection.request, module.AWSConnection._send_output


def patch_signer(auth: Any) -> None:
    """Patch `botocore.auth`, so that the host derives the signing key from a secret access key.

    Signature Version 4 derives it by a chain of HMACs. Each intermediate key can sign requests for a whole day, so none
    may reach the guest or the oplog.
    """
    compute_signature = auth.SigV4Auth.signature

    def signature(signer: Any, string_to_sign: str, request: Any) -> Any:
        if secret_tags.has_build_tag(signer.credentials.token or ""):
            raise ValueError(
                "aws_session_token cannot be a secret(), because the signature covers its value; "
                "pass the token itself, or call AWS in an @activity"
            )
        key = f"AWS4{signer.credentials.secret_key}".encode()
        if not hmac.is_secret_key(key):
            return compute_signature(signer, string_to_sign, request)
        scope = [request.context["timestamp"][:8], signer._region_name, signer._service_name, "aws4_request"]
        return hmac.compute_derived_hmac("sha256", key, [part.encode() for part in scope], string_to_sign.encode())

    auth.SigV4Auth.signature = signature
