"""Which texts share a run."""

from collections import deque

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from mlserver_onnx_openvino.scheduling.jobs import Job, Occupancy
from mlserver_onnx_openvino.scheduling.tokens import Text, TextLimits, TokenBatching


def queue_of(limits, **requests):
    policy, queue = TokenBatching(limits, None, None), deque()
    for name, lengths in requests.items():
        items = [Text(np.ones(n), np.ones(n)) for n in lengths]
        queue.append(Job(name, policy, items, 0, 0, None, 0))
        policy.weigh(queue[-1])
    return queue


def take(queue, instances=1):
    batches = queue[0].policy.take(queue, Occupancy(instances, [], None))
    return [[(job.request_id, len(job.items[n].ids)) for job, n in b] for b in batches]


def runs(queue):
    while queue:
        yield from take(queue)


def test_texts_of_about_one_length_share_a_run_across_requests():
    queue = queue_of(TextLimits(400, 99, pads=True), a=[5, 100, 7], b=[6, 98], c=[300])
    assert [sorted(run) for run in runs(queue)] == [
        [("a", 100), ("b", 98)],
        [("a", 5), ("a", 7), ("b", 6)],
        [("c", 300)],
    ]


def test_a_short_request_waits_for_one_run_of_a_large_one():
    queue = queue_of(TextLimits(400, 99, pads=True), large=[200] * 100, short=[3])
    assert list(runs(queue))[:2] == [[("large", 200)] * 2, [("short", 3)]]


def test_a_request_is_shared_among_idle_instances():
    assert len(take(queue_of(TextLimits(512, 99, pads=True), a=[40] * 8), 2)[0]) == 4


def test_texts_that_run_alone_form_a_series_only_if_the_backlog_is_long():
    def series(**requests):
        queue = queue_of(TextLimits(512, 1, pads=False), **requests)
        return [name for ((name, _),) in take(queue, instances=2)]

    assert series(a=[40], b=[40], c=[40]) == ["a"]
    assert series(a=[40] * 5, b=[40] * 4) == ["a", "b", "a"]
    assert series(a=[40] * 99) == ["a"] * 4
    assert series(a=[40] * 99, b=[200]) == ["a"]


@given(
    st.lists(st.lists(st.integers(1, 150), min_size=1, max_size=20), max_size=5),
    st.builds(TextLimits, st.integers(1, 300), st.integers(1, 9), st.booleans()),
)
def test_every_text_runs_once_and_within_the_limits(requests, limits):
    named = {str(index): lengths for index, lengths in enumerate(requests)}
    found = list(runs(queue_of(limits, **named)))
    everything = [(name, n) for name, lengths in named.items() for n in lengths]
    assert sorted(entry for run in found for entry in run) == sorted(everything)
    for lengths in ([n for _, n in run] for run in found):
        assert len(lengths) == 1 or max(lengths) * len(lengths) <= limits.tokens
        assert len(lengths) <= limits.rows
        assert limits.pads or len(set(lengths)) == 1
