"""Sentences on a snapshot: where it lies, what was assumed, and which rows were set aside."""

from collections.abc import Iterator

import numpy as np

from defcvr.data.pipeline import filters
from defcvr.data.pipeline.snapshot import Snapshot
from defcvr.data.times import DAY, NEVER, SECOND, TICKS, in_words
from defcvr.errors import counted

_SET_ASIDE = {
    "repeated_keys": (
        "click",
        "Left out {} with a repeated key; the earliest of each key is kept. If the key names a "
        "user, set dataset.attribution=last_click or first_click.",
    ),
    "conversions_without_click": ("conversion", "Left out {} without a click."),
    "conversions_unattributed": ("conversion", "Left out {} that no click of the key precedes."),
    "further_conversions": ("conversion", "Left out {} after the first of the same click."),
    "conversions_without_time": ("row", "Left out {} of the conversions with no time."),
    "conversions_of_unclicked": ("conversion", "Left out {} of displays that were not clicked."),
    "clicks_before_period": ("click", "Left out {} from before the training period."),
    "blank_rows": ("blank row", "Skipped {}."),
}
"""For each of a snapshot's `counts`: what it counts, and the sentence."""


def describe(snapshot: Snapshot) -> tuple[str, ...]:
    grid = snapshot.grid
    cutoff = grid.spell(snapshot.cutoff) + (f" {grid.axis.zone}" if grid.axis.zone else "")
    if snapshot.settings.as_of is None and snapshot.cutoff == snapshot.latest:
        cutoff += ", the end of the log"
    tick = f" Times count to the {TICKS[grid.tick]}." if grid.tick in TICKS else ""
    late = counted(snapshot.counts["conversions_outside_window"], "conversion")
    return (
        f"Cut-off: {cutoff}. Window: {in_words(snapshot.window)}.{tick}",
        f"Outside the window, so not counted: {late}.",
        *describe_rows(snapshot),
    )


def describe_rows(snapshot: Snapshot, tempered: bool = True) -> Iterator[str]:
    """What was assumed and set aside, without the cut-off and the window.

    Args:
        tempered: Whether the caller learns from the tempered weights.
    """
    events, weight = snapshot.events, snapshot.weight if tempered else None
    if snapshot.observed < snapshot.cutoff:
        yield _describe_lag(snapshot)
    elif (gap := snapshot.cutoff - snapshot.latest) > DAY and not snapshot.settings.simulated:
        yield (
            f"The log ends {in_words(gap)} before the cut-off. That time counts as observed, "
            "with no conversions."
        )
    for name, (noun, sentence) in _SET_ASIDE.items():
        if count := snapshot.counts[name]:
            yield sentence.format(counted(count, noun))
    if weight is not None and len(heavy := snapshot.train[snapshot.tempered_weight != weight]):
        yield (
            f"Limited the weight of {counted(len(heavy), 'row')} that would outweigh the log "
            f"({', '.join(map(events.place, heavy[:3]))}). Counts so far include all of it."
        )
    yield from snapshot.notes
    if where := snapshot.settings.where:
        kept = f"{snapshot.matching:,} of {events.count():,} rows"
        kept = "only the rows" if snapshot.from_totals else f"{kept},"
        yield f"Kept {kept} with {filters.in_words(where)}."
    if snapshot.settings.attribution:
        yield _describe_attribution(snapshot)
    if events.roles.report_time:
        yield from _describe_reports(snapshot)


def _describe_attribution(snapshot: Snapshot) -> str:
    roles, settings = snapshot.events.roles, snapshot.settings
    first = settings.attribution == "first_click"
    click = "earliest click within the window" if first else "latest click"
    segment = {n: value for n, value in settings.where.items() if n not in roles.clicks_where}
    rivals = f" Rows without {filters.in_words(segment)} compete as clicks too." if segment else ""
    if roles.clicks_where:
        rivals = f" Only rows with {filters.in_words(roles.clicks_where)} are clicks.{rivals}"
    keyless = snapshot.events.text(str(roles.key)).take(snapshot.train).is_null()
    if count := snapshot.events.count(snapshot.train[np.asarray(keyless)]):
        rivals += f" The key is empty in {counted(count, 'click')}."
    return f"Each conversion goes to the {click} before it with the same '{roles.key}'.{rivals}"


def _describe_reports(snapshot: Snapshot) -> Iterator[str]:
    conversions, name = snapshot.events.conversions, snapshot.events.roles.report_time
    yield (
        f"A conversion is known from its '{name}' on, and delays run to then. A click stays open "
        f"for {in_words(snapshot.report_lag)} after its window, for late reports."
    )
    time = np.asarray(conversions["time"])[np.asarray(conversions["report_time"]) == NEVER]
    if count := int((snapshot.grid.times(time) < snapshot.observed).sum()):
        yield f"'{name}' is empty in {counted(count, 'conversion')}, taken as known at once."


def _describe_lag(snapshot: Snapshot) -> str:
    grid, lag = snapshot.grid, in_words(snapshot.cutoff - snapshot.observed)
    when = f"{grid.spell(snapshot.observed)}, {lag} before the cut-off"
    later = snapshot.counts["clicks_not_followed"]
    effect = f" Not trained on, but forecast: {counted(later, 'later click')}." if later else ""
    if snapshot.stall is None:
        return f"Conversions were observed until {when}.{effect}"
    next_second = (grid.wall(snapshot.cutoff) + SECOND - 1) // SECOND * SECOND
    return (
        f"Assumed that conversions were observed only until {when}: they stop there, though "
        f"about {snapshot.stall.due:,.0f} more were due.{effect} If they really stopped, set "
        f"dataset.observed_until={grid.axis.setting(next_second)}."
    )


def describe_test(snapshot: Snapshot) -> str:
    if not len(snapshot.test):
        return (
            "No test set: no click after the cut-off has been followed for a whole window. "
            "An earlier dataset.as_of would give one."
        )
    if snapshot.from_totals:
        clicks = snapshot.events.count(snapshot.test)
        return f"Test set: {counted(clicks, 'later click')} with final labels."
    rest = f"; {snapshot.immature_later:,} more are too recent" if snapshot.immature_later else ""
    return f"Test set: {counted(len(snapshot.test), 'later row')} with final labels{rest}."
