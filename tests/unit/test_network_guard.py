"""The guard as a pure function. Nothing here opens a connection."""

import pytest

from perdure_host.errors import InvalidRequest
from perdure_host.net.guard import Guard, format_denial

NOT_PUBLIC = """
    0.0.0.0 0.1.2.3 127.0.0.1 127.255.0.1 10.0.0.1 172.16.0.1 172.31.255.255 192.168.1.1 100.64.0.1 169.254.1.1
    192.0.0.8 192.0.2.1 198.18.0.1 224.0.0.1 240.0.0.1 255.255.255.255
    :: ::1 fe80::1 fe80::1%eth0 fc00::1 fd00::1 fec0::1 ff02::1 ff0e::1 2001:db8::1 2001::1
    ::ffff:127.0.0.1 ::ffff:10.0.0.1 ::10.0.0.1 64:ff9b::10.0.0.1 64:ff9b:1::1 2002:a00:1::
"""


@pytest.mark.parametrize("address", NOT_PUBLIC.split())
def test_an_address_that_is_not_public_is_refused_under_any_name(address):
    assert not Guard([]).is_allowed(address, 80, address)
    assert not Guard(["other.example"]).is_allowed("example.com", 80, address)


@pytest.mark.parametrize("address", ["1.2.3.4", "172.32.0.1", "2600::1", "::ffff:1.2.3.4", "64:ff9b::1.2.3.4"])
def test_a_public_address_is_permitted(address):
    assert Guard([]).is_allowed("example.com", 443, address)


@pytest.mark.parametrize(
    ("target", "host", "port", "address", "permitted"),
    [
        ("10.0.0.1", "10.0.0.1", 1, "10.0.0.1", True),
        ("10.0.0.1", "db.example", 1, "10.0.0.1", True),
        ("10.0.0.1", "10.0.0.10", 1, "10.0.0.10", False),
        ("DB.example.", "db.example", 1, "10.0.0.1", True),
        ("db.example", "a.db.example", 1, "10.0.0.1", False),
        ("db.example:80", "db.example", 80, "10.0.0.1", True),
        ("db.example:80", "db.example", 81, "10.0.0.1", False),
        ("bücher.example", "xn--bcher-kva.example", 1, "10.0.0.1", True),
        ("fd00:0::1", "fd00::1", 1, "fd00::1", True),
        ("[fd00::1]:80", "fd00::1", 80, "fd00::1", True),
        ("[fd00::1]:80", "fd00::1", 81, "fd00::1", False),
    ],
)
def test_the_flag_names_exactly_its_target(target, host, port, address, permitted):
    assert Guard([target]).is_allowed(host, port, address) is permitted


@pytest.mark.parametrize("target", ["", "*", "http://a", "a/b", "a:b", "a:99999", "user@a", "10.0.0.0/8", "a,b"])
def test_a_malformed_target_is_refused(target):
    with pytest.raises(InvalidRequest, match="HOST or HOST:PORT"):
        Guard([target])


def test_the_refusal_gives_a_flag_that_works():
    assert Guard([format_denial("fd00::1", 80).rpartition("--allow-net ")[2]]).is_allowed("fd00::1", 80, "fd00::1")
