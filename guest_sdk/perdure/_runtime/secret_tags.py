"""Placeholders for secrets, whose values a guest never holds.

Anyone can write `{{secret.name}}`, so that text alone is never expanded. `secret` appends a tag that is random for each
build, and the host expands only a placeholder with a tag of this guest. The tag is removed from all text that leaves
the guest, so callers and peers cannot learn it, and replay compares the same text for every build.
"""

import os
import re
import sys
from typing import Any

from perdure import codec
from perdure._activities.attempt import get_attempt

_NAME = "[A-Za-z0-9_][A-Za-z0-9_.-]*"
PREFIX = "{{secret."
# The same JSON string value as PREFIX, with an escape that no encoder produces.
_ESCAPED_PREFIX = "{{secret\\u002e"
# The host appends this to a placeholder that it substitutes for a value in a peer's data.
_REDACTION_TAG = r"(?<=\}\})~r[0-9a-f]{32}"
_BUILD_TAG = f"~{os.urandom(16).hex()}" if sys.platform == "wasi" else ""
#: The tag of this build, and those of the builds from which the agent's snapshot descends.
tags = [_BUILD_TAG] if _BUILD_TAG else []


def secret(name: str) -> str:
    """Return a placeholder for a header, an `hmac` key or `hmac.compare_digest`. The host substitutes the secret's
    value.

    Raise RuntimeError in an activity, whose requests do not pass through the host.
    """
    if not _BUILD_TAG and get_attempt():
        raise RuntimeError(
            f"secret({name!r}) works only in agent code: an activity's requests do not pass through the host, which "
            "substitutes the value. Read the credential from the host's environment, as in os.environ[...]"
        )
    if not re.fullmatch(_NAME, name):
        raise ValueError(f"{name!r} cannot name a secret: use letters, digits, '_', '.' and '-'")
    return f"{PREFIX}{name}}}}}{_BUILD_TAG}"


def strip_tags(text: str) -> str:
    """Return `text` without the tags of its placeholders, so that the host does not expand them."""
    if "~" not in text:
        return text
    text = strip_build_tags(text)
    return re.sub(_REDACTION_TAG, "", text) if PREFIX in text else text


def has_build_tag(text: str) -> bool:
    """Return whether `text` has a tag that `secret` added."""
    # A substring search skips by the length of its pattern, so one tag is found faster than the prefix.
    return (len(tags) == 1 or PREFIX in text) and any(tag in text for tag in tags)


def strip_build_tags[T: (str, bytes)](data: T) -> T:
    """Return `data` without the tags that `secret` added. Redaction tags stay, so the host can restore peer data."""
    for tag in tags:
        data = data.replace(tag, "") if isinstance(data, str) else data.replace(tag.encode(), b"")
    return data


def encode_placeholders(json_text: str) -> str:
    """Return JSON that any build can decode: placeholders lose their tag, and untagged lookalikes are escaped."""
    escaped = json_text.replace(PREFIX, _ESCAPED_PREFIX)
    pattern = rf"{re.escape(_ESCAPED_PREFIX)}({_NAME}\}}\}})(?:{'|'.join(tags)})"
    return re.sub(pattern, lambda found: PREFIX + found[1], escaped)


def decode_placeholders(json_text: str) -> str:
    """Reverse `encode_placeholders`, with this build's tag."""
    return re.sub(rf"{re.escape(PREFIX)}{_NAME}\}}\}}", lambda found: found[0] + _BUILD_TAG, json_text)


def restore_tags(saved_tags: list[str] | None, state: Any = None) -> Any:
    """Accept the tags of a snapshot, and return its JSON `state` with this build's tag on each placeholder.

    `saved_tags` is None for a snapshot from an SDK whose placeholders had no tag.
    """
    tags.extend(tag for tag in saved_tags or () if tag not in tags)
    if not tags or (saved_tags and saved_tags[0] == _BUILD_TAG) or PREFIX not in (text := codec.dumps(state)):
        return state
    return codec.loads(decode_placeholders(text if saved_tags is None else encode_placeholders(text)))
