"""The parts of response streaming that need no guest: any split of a body into chunks gives the same result."""

import asyncio
import gzip
import random
import re
import zlib
from compression import zstd

import pytest

from perdure import http, is_patched
from perdure._runtime.body_iterators import LineIterator
from perdure_conformance.raw_peers import RawServer
from perdure_host.net.codings import IncrementalDecoder
from perdure_host.net.redaction import ChunkAligner

TEXT = b"".join(b"line %d\n" % number for number in range(500)) + bytes(5000)


def split_randomly(data, generator, max_size):
    chunks = []
    while data:
        size = generator.randint(1, max_size)
        chunks, data = [*chunks, data[:size]], data[size:]
    return chunks


def test_aligned_chunks_can_be_searched_alone():
    generator = random.Random(0)
    for _ in range(3000):
        patterns = {bytes(generator.choices(b"ab", k=generator.randint(1, 5))) for _ in range(generator.randint(1, 3))}
        expression = re.compile(b"|".join(sorted(patterns, key=len, reverse=True)))
        body = bytes(generator.choices(b"aabbc", k=30))
        aligner, chunks = ChunkAligner(patterns), []
        for chunk in split_randomly(body, generator, 6):
            chunks.append(aligner.align_chunk(chunk, is_last=False))
        assert len(body) - sum(map(len, chunks)) < max(map(len, patterns))
        chunks.append(aligner.align_chunk(b"", is_last=True))
        assert b"".join(expression.sub(rb"<\g<0>>", chunk) for chunk in chunks) == expression.sub(rb"<\g<0>>", body)


@pytest.mark.parametrize(
    ("coding", "encoded"),
    [
        ("gzip", gzip.compress(TEXT)),
        ("gzip", gzip.compress(TEXT[:100]) + gzip.compress(TEXT[100:]) + bytes(3)),
        ("deflate", zlib.compress(TEXT)),
        ("deflate", zlib.compress(TEXT, wbits=-15)),
        ("zstd", zstd.compress(TEXT[:100]) + zstd.compress(TEXT[100:])),
    ],
    ids=["gzip", "gzip members", "deflate", "raw deflate", "zstd frames"],
)
def test_a_decoder_gives_bounded_chunks_and_detects_truncation(coding, encoded):
    def decode_chunks(chunks):
        decoder, outputs = IncrementalDecoder(coding, 100), []
        for chunk in chunks:
            outputs.append(decoder.decode(chunk))
            while decoder.has_pending_output:
                outputs.append(decoder.decode(b""))
        assert max(map(len, outputs)) <= 100
        return b"".join(outputs), decoder.is_complete

    for max_size in (1, 7, 5000):
        assert decode_chunks(split_randomly(encoded, random.Random(0), max_size)) == (TEXT, True)
    assert not decode_chunks([encoded[:-5]])[1]
    with pytest.raises(ValueError, match=r"."):
        decode_chunks([b"\xff" * 20])


def test_lines_do_not_depend_on_the_chunks():
    class ListBody:
        def __init__(self, chunks):
            self.read_chunk = iter([*chunks, b""]).__next__

    generator = random.Random(0)
    for _ in range(1000):
        text = "".join(generator.choices("aé\r\n\u2028", k=12))
        lines = LineIterator(ListBody(split_randomly(text.encode(), generator, 4)), "utf-8")
        assert list(lines) == [line.decode() for line in text.encode().splitlines()]


def test_a_response_streams_on_native_python():
    def answer_request(request):
        if " /moved" in request.line:
            return b"HTTP/1.1 302 Found\r\nLocation: /\r\nContent-Length: 0\r\n\r\n", "close"
        return b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\na\nb\n" % (9 if " /short" in request.line else 4), "close"

    async def read_lines(url):
        async with http.stream("GET", url) as response:
            return [line async for line in response.iter_lines()]

    with RawServer(answer_request) as server:
        with http.stream("GET", f"{server.url}/moved") as response:
            assert (response.status, response.url) == (200, f"{server.url}/")
            assert b"".join(response.raise_for_status().iter_bytes()) == b"a\nb\n"
        assert asyncio.run(read_lines(server.url)) == ["a", "b"]
        with pytest.raises(http.StreamLost, match="within the body"):
            asyncio.run(read_lines(f"{server.url}/short"))


def test_is_patched_is_true_outside_an_agent_and_checks_its_name():
    assert is_patched("refund-in-cents")
    for name in ("", "a\n", "\ud800", "a" * 201, None):
        with pytest.raises(ValueError, match="the name of a patch"):
            is_patched(name)
