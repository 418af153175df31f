"""`reconcile` on its own. A version's fingerprint is 0 unless a test changes it."""

from hypothesis import given
from hypothesis import strategies as st

from mlserver_onnx_openvino.model_store.reconcile import (
    Cancel,
    Candidate,
    Desired,
    Load,
    Unload,
)
from mlserver_onnx_openvino.model_store.reconcile import reconcile as next_actions


def reconcile(desired, loaded, failed, loading=()):
    return next_actions(desired, loaded, failed, dict(loading))


def on_disk(*versions, **options):
    return Desired([Candidate(version, 0) for version in versions], **options)


def test_the_newest_version_is_loaded_first():
    assert reconcile(on_disk("2", "1"), {}, {}) == [Load("2")]
    assert reconcile(on_disk("2", "1"), {"2": 0}, {}) == [Load("1")]
    assert reconcile(on_disk("2", "1"), {"2": 0, "1": 0}, {}) == []


def test_the_old_version_goes_only_once_the_new_one_serves():
    latest = on_disk("2", "1", limit=1)
    assert reconcile(latest, {"1": 0}, {}) == [Load("2")]
    assert reconcile(latest, {"1": 0, "2": 0}, {}) == [Unload("1")]


def test_an_older_version_takes_the_place_of_one_that_failed():
    assert reconcile(on_disk("2", "1", limit=1), {}, {"2": 0}) == [Load("1")]


def test_a_version_is_tried_again_only_when_it_changes():
    assert reconcile(on_disk("1"), {"1": 7}, {"1": 0}) == []
    assert reconcile(on_disk("1"), {"1": 7}, {"1": 8}) == [Load("1")]


def test_a_version_that_is_still_being_copied_waits():
    desired = Desired([Candidate("2", 0, stable=False), Candidate("1", 0)], limit=1)
    assert reconcile(desired, {"1": 0}, {}) == []


def test_what_serves_stays_if_nothing_on_disk_can():
    assert reconcile(on_disk("2"), {"1": 0}, {"2": 0}) == []
    assert reconcile(on_disk(), {"1": 0}, {}) == []


def test_a_removed_model_is_unloaded_except_for_protected_versions():
    removed = on_disk(removed=True, protected=frozenset("2"))
    assert reconcile(removed, {"1": 0, "2": 0}, {}) == [Unload("1")]


def test_a_stuck_load_holds_up_neither_a_newer_version_nor_an_unload():
    assert reconcile(on_disk("3", "2"), {}, {}, {"2": 0}) == [Load("3")]
    assert reconcile(on_disk("3", "2"), {"2": 0, "1": 0}, {}, {"3": 0}) == [Unload("1")]
    assert reconcile(on_disk("3", "2", "1"), {"3": 0}, {}, {"2": 0}) == [Load("1")]


def test_an_older_version_never_answers_in_place_of_one_that_is_loading():
    assert reconcile(on_disk("2", "1"), {}, {}, {"2": 0}) == []
    assert reconcile(on_disk("6", "1"), {"5": 0, "1": 0}, {}, {"6": 0}) == []


def test_a_load_is_cancelled_or_replaced_once_it_is_of_no_use():
    assert reconcile(on_disk("1"), {"1": 0}, {}, {"2": 0}) == [Cancel("2")]
    assert reconcile(on_disk("2", "1", limit=1), {"2": 0}, {}, {"1": 0}) == [
        Cancel("1")
    ]
    assert reconcile(on_disk("1"), {}, {}, {"1": 7}) == [Load("1")]
    assert reconcile(Desired([Candidate("1", 0, stable=False)]), {}, {}, {"1": 7}) == []


VERSIONS = st.sets(st.sampled_from("12345"))


@given(VERSIONS, VERSIONS, VERSIONS, st.integers(1, 5), st.randoms())
def test_it_settles_on_the_newest_good_versions_and_never_serves_none(
    present, broken, serving, limit, random
):
    newest_first = sorted(present, reverse=True)
    desired = on_disk(*newest_first, limit=limit, removed=not present)
    loaded, failed, loading, attempts = dict.fromkeys(serving, 9), {}, {}, []
    while (actions := reconcile(desired, loaded, failed, loading)) or loading:
        for action in actions:
            if isinstance(action, Load):
                assert action not in attempts
                attempts.append(action)
                loading[action.version] = 0
            else:
                del (loaded if isinstance(action, Unload) else loading)[action.version]
        assert loaded or not (serving and present)
        if loading:
            del loading[version := random.choice(sorted(loading))]
            (failed if version in broken else loaded)[version] = 0
    usable = [v for v in newest_first if v not in broken or v in serving][:limit]
    assert set(loaded) == set(usable or (serving if present else ()))
