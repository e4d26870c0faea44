"""The daemon's orders of runs, which muonctl, Python and the dashboard all show."""

import pytest

from muond import Client, MuondError
from muond.v1.coordinator_pb2 import ListRunsRequest
from support.daemon import TINY_JOB, changed

NAMES = ["run-10", "run-9", "实验", "run-1"]


def test_sorted_pages_join_up_and_names_count_their_numbers(own_muond, monkeypatch):
    for name in NAMES:
        own_muond.train(changed(TINY_JOB, {"name": name}), f"--until={int(name != 'run-9')}")
    monkeypatch.setenv("MUOND_HOME", str(own_muond.home))
    client = Client()
    assert [run.name for run in client.list(sort="name")] == ["run-1", "run-9", "run-10", "实验"]
    for reverse in (False, True):
        assert client.list(sort="loss", reverse=reverse)[-1].name == "run-9"

    request = ListRunsRequest(sort="name", reverse=True, page_size=3)
    first = client._call("ListRuns", request)
    request.page_token = first.next_page_token
    second = client._call("ListRuns", request)
    assert [run.name for run in (*first.runs, *second.runs)] == ["实验", "run-10", "run-9", "run-1"]
    assert (len(first.runs), second.next_page_token) == (3, "")
    with pytest.raises(MuondError, match="sort takes one of"):
        client.list(sort="job")

    # Each of the two characters fills two columns of a terminal.
    rows = own_muond.ctl("list").stdout.replace("实验", "wide").splitlines()[1:]
    assert len({row.index("paused") for row in rows}) == 1
