"""Parses and serializes JSON. Output is valid JSON and valid UTF-8; input with NaN or a repeated key is rejected."""

import json
import re
import sys
from _thread import allocate_lock
from collections.abc import Callable
from itertools import accumulate
from typing import Any, NoReturn

from ._errors import CodecError, TooDeep, format_value
from ._tags import VALUE, get_tag, wrap_in_tag

_digit_limit_lock = allocate_lock()

# A level of a value takes at most five levels of JSON, and an envelope adds a few.
_MAX_JSON_DEPTH = 1024
# Text of this length cannot be too deep, and holds no int over the lowest limit that Python allows on digits.
_SHORT_CHARACTERS = 640
_TOO_DEEP = "the JSON is nested too deeply"
_BRACKET_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[{]}'))


def convert_without_digit_limit[T](convert: Callable[[Any], T], value: Any) -> T:
    """Run a conversion to or from text, without Python's limit on the digits of an int."""
    try:
        return convert(value)
    except ValueError as error:
        if type(error) is not ValueError or "integer string conversion" not in str(error):
            raise
    with _digit_limit_lock:
        limit = sys.get_int_max_str_digits()
        sys.set_int_max_str_digits(0)
        try:
            return convert(value)
        finally:
            sys.set_int_max_str_digits(limit)


def _build_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) != len(pairs):
        for key, _ in pairs:
            if key not in members:
                raise CodecError(f"the key {format_value(key)} is repeated")
            del members[key]
    return members


def _reject_constant(name: str) -> NoReturn:
    raise CodecError(f'{name} is not valid JSON; write it as the string "{name}"')


def _escape_surrogates(match: re.Match[str]) -> str:
    if len(match[0]) == 2:
        raise CodecError("a str holds both halves of a surrogate pair, which JSON would join into one")
    return f"\\u{ord(match[0]):04x}"


# `json.dumps` creates this encoder for each value, and `json.loads` wraps its scanner in two regular expressions. For a
# small value either costs several times the work itself.
_encode_chunks = vars(json.encoder)["c_make_encoder"](
    None, json.JSONEncoder().default, json.encoder.encode_basestring, None, ":", ",", False, False, False
)
_decoder = json.JSONDecoder(object_pairs_hook=_build_object, parse_constant=_reject_constant)
_scan_json: Callable[[str, int], tuple[Any, int]] = vars(_decoder)["scan_once"]


def _encode_json(data: Any) -> str:
    return "".join(_encode_chunks(data, 0))


def dumps(data: Any) -> str:
    """Serialize an encoded value as compact JSON text."""
    if type(data) is int and data.bit_length() <= 64:
        return repr(data)
    try:
        text = convert_without_digit_limit(_encode_json, data)
    except (TypeError, ValueError) as error:
        raise CodecError(f"not a JSON value: {error}") from None
    except RecursionError:
        raise TooDeep(_TOO_DEEP) from None
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError:
            return re.sub("[\ud800-\udbff][\udc00-\udfff]|[\ud800-\udfff]", _escape_surrogates, text)
    return text


def _is_too_deep(text: str) -> bool:
    """Check the nesting depth before parsing, because the parser recurses in C and a stack overflow traps the guest."""
    if text.count("[") + text.count("{") <= _MAX_JSON_DEPTH:
        return False
    unescaped = text.encode("ascii", "ignore").replace(b"\\\\", b"").replace(b'\\"', b"")
    # Dropping adjacent quotes moves no bracket into or out of a string, and leaves few pieces to split.
    marks = unescaped.translate(_BRACKET_STEPS, _NOT_STRUCTURE).replace(b'""', b"")
    steps = memoryview(b"".join(marks.split(b'"')[::2])).cast("b")
    return max(accumulate(steps), default=0) > _MAX_JSON_DEPTH


def _decode_utf8(data: bytes | bytearray | memoryview) -> str:
    # In UTF-16 and UTF-32, JSON's first character has a zero byte, at most two bytes after a byte order mark.
    if 0 in data[:4] and (encoding := json.detect_encoding(bytes(data[:4]))) not in ("utf-8", "utf-8-sig"):
        raise CodecError(f"not valid JSON: the text is encoded as {encoding.upper()}; encode it as UTF-8")
    try:
        return str(data, "utf-8").removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        cause = f"byte {data[error.start]:#04x} at offset {error.start} is not UTF-8"
        raise CodecError(f"not valid JSON: {cause}; encode the text as UTF-8") from None


def loads(text: str | bytes | bytearray | memoryview) -> Any:
    """Parse JSON text, or its UTF-8."""
    text = text if isinstance(text, str) else _decode_utf8(text)
    try:
        if len(text) <= _SHORT_CHARACTERS:
            try:
                value, end = _scan_json(text, 0)
                if end == len(text):
                    return value
            except StopIteration:
                pass
        elif _is_too_deep(text):
            raise TooDeep(_TOO_DEEP)
        return convert_without_digit_limit(_decoder.decode, text)
    except json.JSONDecodeError as error:
        raise CodecError(f"not valid JSON: {error}") from None
    except RecursionError:
        raise TooDeep(_TOO_DEEP) from None


def canonicalize_json(data: Any) -> Any:
    """Return the canonical form of an encoded value, in which dicts that differ only in order are equal."""
    if type(data) is list:
        return [canonicalize_json(item) for item in data]
    if type(data) is not dict:
        return data
    tag = get_tag(data)
    if tag == "OrderedDict" and type(data[VALUE]) is dict:
        return wrap_in_tag(tag, {key: canonicalize_json(item) for key, item in data[VALUE].items()})
    if tag in ("dict", "Counter") and type(data[VALUE]) is list:
        return wrap_in_tag(tag, sorted(canonicalize_json(data[VALUE]), key=dumps))
    return {key: canonicalize_json(data[key]) for key in sorted(data)}
