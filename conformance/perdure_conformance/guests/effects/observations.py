"""Makes a request with one library and describes all that it gives. The cases also run this file natively."""

import base64
import hashlib
import http.cookiejar
import io
import urllib.error
import urllib.request

import httpx


def describe_error(error):
    """The type of the error, and of those that it wraps as an argument or a reason."""
    names = []
    while isinstance(error, BaseException):
        names.append(f"{type(error).__module__}.{type(error).__name__}")
        error = getattr(error, "reason", None) or (error.args[-1] if error.args else None)
    return names


def describe_body(body):
    return [len(body), hashlib.sha256(body).hexdigest(), body[:40].decode("latin-1")]


def create_body(case):
    if "chunks" in case:
        return iter([chunk.encode() for chunk in case["chunks"]])
    if "size" in case:
        return bytes(range(256)) * (case["size"] // 256)
    return case["body"].encode("latin-1") if "body" in case else None


def observe_urllib(case, result):
    jar = http.cookiejar.CookieJar()
    opener = urllib.request.build_opener(urllib.request.HTTPCookieProcessor(jar))
    headers = case["headers"]
    if "login" in case:
        headers = headers | {"Authorization": "Basic " + base64.b64encode(":".join(case["login"]).encode()).decode()}
    request = urllib.request.Request(case["url"], create_body(case), headers, method=case["method"])
    try:
        response = opener.open(request, timeout=min(case["timeout"], case["connect_timeout"]))
    except urllib.error.HTTPError as error:
        response, result["raised"] = error, True
    with response:
        result |= {"status": response.status, "reason": response.reason, "version": response.version}
        result |= {"url": response.url, "headers": response.headers.items(), "cookies": [c.value for c in jar]}
        result["body"] = describe_body(response.read())


def observe_requests(case, result):
    import requests

    options = {"headers": case["headers"], "data": create_body(case), "auth": tuple(case.get("login", ())) or None}
    options["files"] = {"file": ("a.txt", io.BytesIO(b"content"))} if case.get("upload") else None
    timeout = case["connect_timeout"], case["timeout"]
    with requests.Session() as session:
        response = session.request(case["method"], case["url"], timeout=timeout, stream=True, **options)
        result |= {"status": response.status_code, "reason": response.reason, "version": response.raw.version}
        result |= {"url": response.url, "headers": list(response.headers.items()), "cookies": session.cookies.values()}
        result["history"] = [earlier.status_code for earlier in response.history]
        result["body"] = describe_body(response.raw.read() if case.get("raw") else response.content)
        result["encoding"] = response.encoding


def create_httpx_request(client, case):
    headers = {name: value.encode("latin-1") for name, value in case["headers"].items()}
    files = {"file": ("a.txt", b"content")} if case.get("upload") else None
    timeout = httpx.Timeout(case["timeout"], connect=case["connect_timeout"])
    body = create_body(case)
    if "chunks" in case and isinstance(client, httpx.AsyncClient):
        body = iterate_async(body)
    client.auth = tuple(case.get("login", ())) or None
    return client.build_request(
        case["method"], case["url"], headers=headers, content=body, files=files, timeout=timeout
    )


async def iterate_async(chunks):
    for chunk in chunks:
        yield chunk


def describe_httpx_head(client, response):
    return {
        "status": response.status_code,
        "reason": response.reason_phrase,
        "version": response.http_version,
        "url": str(response.url),
        "headers": response.headers.multi_items(),
        "cookies": [cookie.value for cookie in client.cookies.jar],
        "history": [earlier.status_code for earlier in response.history],
    }


def observe_httpx(case, result):
    with httpx.Client(follow_redirects=True) as client:
        response = client.send(create_httpx_request(client, case), stream=True)
        result |= describe_httpx_head(client, response)
        result["body"] = describe_body(b"".join(response.iter_raw()) if case.get("raw") else response.read())


async def observe_httpx_async(case, result):
    async with httpx.AsyncClient(follow_redirects=True) as client:
        response = await client.send(create_httpx_request(client, case), stream=True)
        result |= describe_httpx_head(client, response)
        result["body"] = describe_body(await response.aread())


async def observe_request(library, case):
    result = {}
    try:
        if library == "httpx-async":
            await observe_httpx_async(case, result)
        else:
            {"urllib": observe_urllib, "requests": observe_requests, "httpx": observe_httpx}[library](case, result)
    except Exception as error:
        result["error"] = describe_error(error)
    return result
