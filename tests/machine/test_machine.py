from collections import Counter

import pytest

from tests.machine.steps import Machine


@pytest.mark.parametrize("seeds", [range(first, first + 10) for first in range(0, 40, 10)], ids=str)
def test_any_run_of_events_keeps_every_promise(seeds):
    seen = Counter()
    for seed in seeds:
        (machine := Machine(seed)).run(100)
        seen.update(type(event).__name__ for _, event in machine.site.log)
    assert {"PartMoved", "PartEnded", "ResultCame"} <= seen.keys()
    assert {"Started", "Requeued", "Dropped", "Booked", "Rebooked", "Unbooked", "NodeDown", "Altered"} <= seen.keys()
