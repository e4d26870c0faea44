"""The digest by which a resume knows a task's samples."""

from types import SimpleNamespace

import pytest

from muond._worker.samples import digest_of


@pytest.mark.parametrize("kind", [dict, SimpleNamespace])
def test_the_order_of_keys_does_not_count_but_their_values_do(kind):
    digest = digest_of([kind(energy=1, force=2)])
    assert digest == digest_of([kind(force=2, energy=1)])
    assert digest != digest_of([kind(force=1, energy=2)])


def test_keys_may_be_of_types_that_have_no_common_order():
    assert digest_of([{0: 1, "a": 2, None: 3}]) == digest_of([{None: 3, "a": 2, 0: 1}])
