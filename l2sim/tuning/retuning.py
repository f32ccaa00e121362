"""The fastest schedule on one chip."""

from l2sim.tuning.search import list_schedules


def retuned(own, families, model, progress):
    from dataclasses import replace

    from l2sim.cases.chips import analytic_limits

    cases = [own.with_schedule(s) for s in list_schedules(families, own.grid).values()]
    if not model.is_analytic and analytic_limits(own.soc):
        times_us = [replace(model, engine="event", cache="block").totals(c, progress).time_us for c in cases]
    else:
        times_us = [model.estimate_us(c) for c in cases]
    near = [p for p, t in enumerate(times_us) if t <= min(times_us) * 1.03]
    best = [times_us.index(t) for t in sorted(set(times_us))[:3]]
    places = best[:1] if model.is_analytic else sorted({*best, *near[:3]})
    return min(
        ((c, model.totals(c, progress)) for c in [own, *(cases[p] for p in places)]),
        key=lambda p: p[1].time_us,
    )
