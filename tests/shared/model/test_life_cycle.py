import pytest

from batchbus.model.life_cycle import MOVES, IllegalMove, Phase, moved


def reachable(start):
    found, edge = set(), {start}
    while edge:
        found |= edge
        edge = {new for old in edge for new in MOVES[old]} - found
    return found


def test_every_phase_can_be_reached_and_leads_to_the_end():
    assert reachable(Phase.WAITING) == set(Phase)
    assert all(Phase.ENDED in reachable(phase) for phase in Phase)


@pytest.mark.parametrize("move", ["ended waiting", "waiting cleanup", "stopping running", "running running"])
def test_a_move_outside_the_table_raises(move):
    with pytest.raises(IllegalMove):
        moved(*map(Phase, move.split()))
