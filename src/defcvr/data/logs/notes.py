"""Sentences on a cut: where it lies, what was assumed, and which rows were set aside."""

from collections.abc import Iterator

from defcvr.data.logs.cut import Cut, counted
from defcvr.data.times import DAY, SECOND, TICKS, in_words

_SET_ASIDE = (
    (
        "repeated_keys",
        "click",
        "Left out {} with a repeated key; the earliest of each key is kept.",
    ),
    ("conversions_without_click", "conversion", "Left out {} without a click."),
    ("further_conversions", "conversion", "Left out {} after the first of the same click."),
    ("conversions_without_time", "row", "Left out {} of the conversions with no time."),
    ("conversions_of_unclicked", "conversion", "Left out {} of displays that were not clicked."),
    ("clicks_before_period", "click", "Left out {} from before the training period."),
    ("blank_rows", "blank row", "Skipped {}."),
)


def describe(cut: Cut) -> Iterator[str]:
    """The first two are on the cut-off and the window."""
    counts = cut.counts
    zone = f" {cut.log.axis.zone}" if cut.log.axis.zone else ""
    default = cut.plan.as_of is None and cut.cutoff == cut.latest
    tick = f" Times count to the {TICKS[cut.tick]}." if cut.tick in TICKS else ""
    yield (
        f"Cut-off: {cut.spell(cut.cutoff)}{zone}{', the end of the log' if default else ''}. "
        f"Window: {in_words(cut.window)}.{tick}"
    )
    late = counted(counts["conversions_outside_window"], "conversion")
    yield f"Outside the window, so not counted: {late}."
    if cut.observed < cut.cutoff:
        yield _lag(cut)
    elif (gap := cut.cutoff - cut.latest) > DAY and not cut.plan.simulated:
        yield (
            f"The log ends {in_words(gap)} before the cut-off. That time counts as observed, "
            "with no conversions."
        )
    for name, noun, sentence in _SET_ASIDE:
        if counts[name]:
            yield sentence.format(counted(counts[name], noun))
    if cut.weight is not None and len(heavy := cut.train[cut.tempered_weight != cut.weight]):
        yield (
            f"Limited the weight of {counted(len(heavy), 'row')} that would outweigh the log "
            f"({', '.join(map(cut.log.place, heavy[:3]))}). Counts so far include all of it."
        )
    yield from cut.notes


def _lag(cut: Cut) -> str:
    when = f"{cut.spell(cut.observed)}, {in_words(cut.cutoff - cut.observed)} before the cut-off"
    later = cut.counts["clicks_not_followed"]
    effect = f" Not trained on, but forecast: {counted(later, 'later click')}." * bool(later)
    if cut.silence is None:
        return f"Conversions were observed until {when}.{effect}"
    end = -(-cut.wall(cut.cutoff) // SECOND) * SECOND
    return (
        f"Assumed that conversions were observed only until {when}: they stop there, though "
        f"about {cut.silence.due:,.0f} more were due.{effect} If they really stopped, set "
        f"dataset.observed_until={cut.log.axis.setting(end)}."
    )


def describe_test(cut: Cut) -> str:
    if len(cut.test):
        rest = f"; {cut.immature_later:,} more are too recent" if cut.immature_later else ""
        return f"Test set: {counted(len(cut.test), 'later row')} with final labels{rest}."
    return (
        "No test set: no click after the cut-off has been followed for a whole window. "
        "An earlier dataset.as_of would give one."
    )
