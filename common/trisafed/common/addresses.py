"""Addresses of the form HOST:PORT."""

import re


def host_of(address: str) -> str:
    return address.rpartition(":")[0]


def port_of(address: str) -> str:
    return address.rpartition(":")[2]


def is_loopback(address: str) -> bool:
    return bool(re.fullmatch(r"localhost|\[::1]|127(\.\d+)+", host_of(address), re.IGNORECASE))


def check_address(address: str) -> str:
    host, port = host_of(address), port_of(address)
    if not host or "/" in host or not port.isdecimal() or int(port) > 65535:
        raise ValueError(f"'{address}' is not an address of the form HOST:PORT")
    return address
