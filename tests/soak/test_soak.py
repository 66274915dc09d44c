"""The short form of `./dev soak`."""

import pytest

from tests.soak.faults import FAULTS
from tests.soak.lives import FOR_EVER
from tests.soak.soak import soaking

pytestmark = [pytest.mark.guest, pytest.mark.timeout(900), pytest.mark.long]


@pytest.fixture(scope="module")
def warmed(tmp_path_factory):
    with soaking(tmp_path_factory.mktemp("soak"), seed=1, alive=8) as soak:
        soak.round(10)
        yield soak


def test_calm_rounds_leak_nothing(warmed):
    for _ in range(2):
        warmed.round(10)
        assert warmed.problems == []
    warmed.check_slopes()
    warmed.check_log()
    assert warmed.problems == []


def test_crashes_and_a_full_disk_leak_nothing_and_the_log_is_whole(warmed):
    # First, since a short storm is all so near a full disk that any loss has an excuse.
    witness = warmed.api.call("POST", "/sandboxes", {"templateID": "base", **FOR_EVER})
    warmed.made.add(witness["sandboxID"])
    warmed.suffer("kill -9 the supervisor")
    warmed.api.act("DELETE", witness, done=404)
    warmed.round(40, storm=True)
    warmed.check_log()
    warmed.check_output()
    assert warmed.problems == []
    assert warmed.faults.keys() == FAULTS.keys()
