from batchbus.messages.lineage import Lineage, Mark


def test_a_stream_that_was_cut_and_has_grown_again_still_lacks_what_was_seen():
    whole = Lineage().followed_by("a", 0).followed_by("b", 50)
    regrown = Lineage().followed_by("a", 0).followed_by("c", 30)
    seen = [Mark(30, "a"), Mark(31, "a"), Mark(60, "b"), Mark(100), Mark(101)]
    assert [whole.lacks(mark, 100) for mark in seen] == [False, False, False, False, True]
    assert [regrown.lacks(mark, 100) for mark in seen] == [False, True, True, False, True]


def test_a_node_that_was_away_for_more_terms_than_are_kept_is_no_evidence():
    lineage = Lineage()
    for number in range(1500):
        lineage = lineage.followed_by(f"t{number}", 10 * number)
    assert not lineage.lacks(Mark(15, "t1"), 15_000) and lineage.lacks(Mark(14_000, "other"), 15_000)
