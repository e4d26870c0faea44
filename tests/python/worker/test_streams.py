"""A stream goes on with exactly the next sample, whatever its own state is worth."""

import pickle
import random

import datasets
import pytest
import torch

import muond
from muond._worker.failures import Refusal
from muond._worker.streams import Streams

TRAINING = {"batch_size": 15, "micro_batch_size": 3, "lanes": 3}
PER_STEP = 5


def as_stream(data):
    return muond.Task(torch.nn.Identity(), data).train


def read(streams, first_step, end_step):
    indices = range(first_step * PER_STEP, end_step * PER_STEP)
    return [sample for index in indices for sample in streams.batch(index)]


def restarted(stream, streams, step):
    saved = pickle.loads(pickle.dumps(streams.save(has_all=True)))
    streams = Streams(stream, TRAINING, 0)
    streams.load([saved], step * PER_STEP)
    return streams


def noisy(index, count):
    for number in range(index, 200, count):
        yield number, random.random(), torch.rand(()).item()


class Counted:
    given = 0

    def __init__(self, index, count):
        self.next, self.count = index, count

    def __iter__(self):
        while True:
            Counted.given += 1
            self.next += self.count
            yield self.next

    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.next = state["next"]


def shuffled(shards):
    rows = datasets.Dataset.from_dict({"n": range(120)})
    return rows.to_iterable_dataset(shards).shuffle(seed=1, buffer_size=25)


STREAMS = {
    "a generator that draws": lambda: muond.Stream(noisy),
    "one with a state": lambda: muond.Stream(Counted),
    "one shorter than a batch": lambda: muond.Stream(lambda index, _: [index, -index]),
    "datasets": lambda: as_stream(shuffled(6)),
    "datasets with few shards": lambda: as_stream(shuffled(2)),
    "datasets with a skip": lambda: as_stream(shuffled(6).skip(20)),
}


@pytest.mark.parametrize("name", STREAMS)
def test_restarts_at_any_steps_give_the_unbroken_samples(name):
    stream = STREAMS[name]()
    expected = read(Streams(stream, TRAINING, 0), 0, 40)
    streams, found, step = Streams(stream, TRAINING, 0), [], 0
    for end in (0, 1, 2, 2, 9, 10, 11, 23, 40):
        found += read(streams, step, end)
        streams, step = restarted(stream, streams, end), end
    assert found == expected
    assert read(Streams(stream, TRAINING, 0), 30, 32) == expected[450:480]


def test_a_stream_with_a_state_is_not_read_again():
    streams = Streams(muond.Stream(Counted), TRAINING, 0)
    read(streams, 0, 1000)
    streams = restarted(muond.Stream(Counted), streams, 1000)
    Counted.given = 0
    read(streams, 1000, 1001)
    assert Counted.given < 100


@pytest.mark.parametrize("shards", [1, 2, 3, 4, 6])
def test_no_sample_of_a_data_set_comes_twice_in_a_pass_and_the_next_pass_has_another_order(shards):
    streams = Streams(as_stream(shuffled(shards)), TRAINING | {"batch_size": 9}, 0)
    lanes = [[s["n"] for step in range(27) for s in streams.batch(3 * step + n)] for n in range(3)]
    assert sorted(n for lane in lanes for n in lane[:40]) == [*range(120)]
    assert lanes[0][:40] != lanes[0][40:80]


def test_other_data_is_refused_and_so_is_none():
    data = [*range(900)]
    stream = muond.Stream(lambda index, count: data[index::count])
    streams = Streams(stream, TRAINING, 0)
    read(streams, 0, 20)
    streams = restarted(stream, streams, 20)
    del data[100]
    with pytest.raises(Refusal, match="gives other samples than before the save"):
        read(streams, 20, 21)
    with pytest.raises(Refusal, match="stream 2 of 3 gives no sample"):
        read(Streams(muond.Stream(lambda index, count: [0, 1][index::count]), TRAINING, 0), 0, 1)


@pytest.mark.parametrize(
    "choose", [lambda data: data.skip(20), lambda data: data.take(61).map(dict)]
)
def test_skip_and_take_choose_what_a_plain_loop_gets_in_every_pass(choose):
    for data in (shuffled(6), datasets.Dataset.from_dict({"n": range(120)}).to_iterable_dataset(6)):
        found = read(Streams(as_stream(choose(data)), TRAINING, 0), 0, 40)
        assert {row["n"] for row in found} == {row["n"] for row in choose(data)}
