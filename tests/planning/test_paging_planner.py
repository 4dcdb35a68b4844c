"""The pager's pure parts: which pages move, what history expects, and who gets spare room."""

import random

from memory_mode.backend.paging.history import History
from memory_mode.backend.paging.planner import Place, Step, Use, plan_moves, room_to_spare, traffic

A, B, C = (0, 0), (1, 0), (2, 0)
HERE, AWAY = Place(10, True, False), Place(10, False, True)


def reading(*pages, **options):
    return Step(0, [Use(page, 10) for page in pages], **options)


def making(page):
    return Step(0, [Use(page, 10, writes=True, is_new=True)])


def test_the_page_that_is_needed_last_leaves():
    places = {A: HERE, B: HERE}
    assert plan_moves([making(C), reading(A), reading(B)], places, 20).evict == [B]
    assert plan_moves([making(C), reading(B), reading(A)], places, 20).evict == [A]
    assert plan_moves([making(C), reading(B), reading(A)], places, 30).evict == []


def test_a_page_whose_copy_is_hidden_leaves_before_one_that_was_just_written():
    steps = [making(C), reading(C, is_long=True), reading(A)]
    assert plan_moves(steps, {A: Place(10, True, True, 0, True), B: HERE}, 20).evict == [A]


def test_a_page_is_saved_early_and_returns_behind_a_long_step_that_has_room():
    steps = [reading(A, is_long=True), making(C), reading(A, C)]
    assert plan_moves(steps, {A: HERE, B: HERE}, 20).save == [B]
    steps = [reading(A, is_long=True), reading(B)]
    assert plan_moves(steps, {A: HERE, B: AWAY}, 20).prefetch == [B]
    steps[0].work_bytes = 1
    assert plan_moves(steps, {A: HERE, B: AWAY}, 20).prefetch == []


def test_whatever_the_guess_the_first_step_has_its_room():
    for generator in map(random.Random, range(200)):
        pages = [(number, 0) for number in range(8)]
        places = {
            page: generator.choice([HERE, AWAY, Place(10, True, True, 0, True)]) for page in pages
        }
        steps = [reading(*generator.sample(pages, 2), is_long=True) for _ in range(6)]
        room, needed = generator.randrange(20, 70), {use.page for use in steps[0].uses}
        moves = plan_moves(steps, places, room)
        here = {page for page in pages if places[page].is_on_device} - set(moves.evict)
        assert not needed & set(moves.evict)
        assert 10 * len(here | needed | set(moves.prefetch)) <= room


def test_history_expects_the_last_blocks_steps_on_todays_pages():
    history = History()
    for number, kind in enumerate([1, 2, 3, 1]):
        made = Use((number, 0), 10, writes=True, is_new=True)
        history.add(Step(kind, [Use((number - 1, 0), 10), made]))
    coming = history.forecast({(2, 0): (3, 0)})
    assert [step.kind for step in coming] == [1, 2, 3, 1]
    assert [use.page for use in coming[1].uses] == [(3, 0), (4, 0)]


def test_weights_get_the_room_that_saves_no_paging():
    steps = [making(A), making(B), making(C), reading(A, B), reading(C)]
    assert traffic(steps, 30) == (0, 0, 0)
    assert traffic(steps, 28) == traffic(steps, 20) == (20, 20, 10)
    assert room_to_spare(steps, 28, streamed_bytes=50, slot_bytes=5) == 8
    assert room_to_spare(steps, 30, streamed_bytes=12, slot_bytes=5) == 0
