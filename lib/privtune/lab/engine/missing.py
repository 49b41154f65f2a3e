"""Missing data, in the terms of someone who is stepping through a notebook."""

from privtune.errors import MissingData
from privtune.lab.engine.records import Store
from privtune.lab.engine.units import Unit


def for_a_reader(error: MissingData, unit: Unit, store: Store) -> MissingData:
    """The error with what changed and how to go on. Jupyter shows those few lines in place of a traceback."""
    name = unit.function.__name__
    if store.find(unit, None):
        lines = [f"{name} has to run again, and that needs its data."]
    elif nearest := store.nearest(unit):
        changed = [f"{setting} = {new!r} (stored: {old!r})" for setting, (old, new) in nearest[0].items()]
        lines = [
            f"This setting has no stored record: {name} with {', '.join(changed[:3]) or 'other code or weights'}.",
            "Undo your change and run the cells again, and the stored results come back.",
        ]
    else:
        lines = [f"{name} has no stored record."]
    lines += [
        'To compute it, edit the first code cell: `data = "FOLDER"` names your data, as --data does, and '
        '`profile = "quick"` needs none.',
        str(error),
    ]
    told = MissingData("\n".join(lines))
    told._render_traceback_ = lambda: lines  # type: ignore[attr-defined]
    return told
