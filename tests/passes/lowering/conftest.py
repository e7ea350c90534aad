import pytest

from support.backends import BACK_ENDS


@pytest.fixture
def back_end(peer_module, peer_command):
    """`back_end("fbgemm")` gives a real back end, if it is installed."""

    def find(name):
        found = BACK_ENDS[name]
        if found.package:
            peer_module(found.package)
        for command in found.commands:
            peer_command(command)
        return found

    return find
