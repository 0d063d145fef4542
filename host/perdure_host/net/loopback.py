"""Tells whether a listener's address is reachable only from this machine."""

import ipaddress


def is_loopback(name: str) -> bool:
    try:
        return ipaddress.ip_address(name.strip("[]")).is_loopback
    except ValueError:
        return name == "localhost"
