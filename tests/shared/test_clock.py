"""A service's clock, on a machine whose own the test sets."""

import pytest

from batchbus.clock import SETTLE_SECONDS, Clock

DAY = 86400
START = 1_800_000_000.0


class Machine:
    def __init__(self, wrong=0.0, bus_wrong=0.0, idle=0.0):
        self.uptime, self.wrong = 0.0, wrong
        self.clock = Clock(lambda: self.true + self.wrong, lambda: self.uptime)
        self.clock.begin(self.true + bus_wrong, self.true - idle)

    @property
    def true(self):
        return START + self.uptime

    def error_after(self, seconds):
        self.clock.now()
        self.uptime += seconds
        return self.clock.now() - self.true


@pytest.mark.parametrize("jump", [DAY, -DAY, 6])
def test_a_jump_is_followed_only_once_it_has_lasted(jump):
    machine = Machine()
    machine.wrong = jump
    assert machine.error_after(SETTLE_SECONDS - 1) == 0
    assert machine.error_after(1) == jump


def test_jumps_that_each_pass_do_not_add_up():
    machine = Machine()
    for wrong in (DAY, 0, DAY, 2 * DAY, DAY):
        machine.wrong = wrong
        assert machine.error_after(SETTLE_SECONDS - 1) == 0


def test_small_corrections_are_followed_at_once():
    machine = Machine()
    machine.wrong = -2
    assert machine.error_after(0) == -2


@pytest.mark.parametrize(("wrong", "bus_wrong"), [(DAY, 0), (-DAY, 0), (0, DAY), (0, -DAY)])
def test_of_two_clocks_that_differ_at_the_start_the_earlier_that_can_be_right_counts(wrong, bus_wrong):
    assert Machine(wrong, bus_wrong, idle=60).error_after(10) == 0


def test_a_host_that_boots_with_a_wrong_clock_is_sure_of_nothing_and_is_put_right_at_once():
    machine = Machine(wrong=40 * DAY, bus_wrong=40 * DAY, idle=60)
    machine.error_after(20)
    assert machine.clock.instant().certain == machine.true - 60
    machine.wrong = 0
    machine.clock.hear(machine.true)
    assert machine.error_after(0) == 0


def test_a_cluster_that_was_really_off_is_sure_of_the_time_once_that_has_lasted():
    machine = Machine(idle=40 * DAY)
    assert machine.error_after(1) == 0 and machine.clock.instant().certain < machine.true - 39 * DAY
    machine.error_after(SETTLE_SECONDS)
    assert machine.clock.instant().certain == machine.true


def test_history_is_trimmed_only_by_a_clock_that_has_long_been_steady_and_never_beyond_the_buses():
    machine, window = Machine(), 30 * DAY
    assert machine.clock.surely_older(window) is None
    machine.error_after(DAY)
    assert machine.clock.surely_older(window) == machine.true - window
    machine.wrong = 40 * DAY
    assert machine.clock.surely_older(window) is None
    assert machine.error_after(3600) == 40 * DAY and machine.clock.surely_older(window) is None
    machine.error_after(DAY)
    assert machine.clock.surely_older(window) == machine.true - window
