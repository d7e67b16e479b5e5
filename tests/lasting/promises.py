"""An interface as plain text, and the rule for whether a program written against one works with another.

An interface maps each heading (a function, class, command, route or schema) to its members (parameters, fields,
flags), and each member to its traits. A trait is a promise, which may be added and never removed, unless it is one of
the DEMANDS on the caller, which may be removed and never added.
"""

DEMANDS = ("required", "may be None", "limit ", "needs ")
# The member that holds the traits of the heading itself.
ITSELF = "(itself)"
_INDENT, _AFTER_MEMBER, _BETWEEN_TRAITS = "    ", " :: ", " ; "


def giving(choices, nothing):
    """The traits of a result. It may gain a fixed value, such as a state, but not another type."""
    values = [choice for choice in choices if choice.endswith(("'", '"'))]
    types = sorted(set(choices) - {*values, nothing})
    given = [" | ".join(types)] * bool(types) + values
    # What gives nothing at all may begin to give something.
    return [f"gives {choice}" for choice in given] + ["may be None"] * bool(given and nothing in choices)


def to_text(interface):
    lines = []
    for heading, members in sorted(interface.items()):
        lines.append(heading)
        lines += [_INDENT + _line(name, traits) for name, traits in members.items()]
    return "\n".join(lines) + "\n"


def _line(name, traits):
    return name + _AFTER_MEMBER + _BETWEEN_TRAITS.join(traits) if traits else name


def from_text(text):
    interface = {}
    for line in text.splitlines():
        if line.startswith(_INDENT):
            name, _, traits = line.removeprefix(_INDENT).partition(_AFTER_MEMBER)
            interface[next(reversed(interface))][name] = traits.split(_BETWEEN_TRAITS) if traits else []
        else:
            interface[line] = {}
    return interface


def broken(old, new):
    """A sentence for each change that could stop a program written against `old`."""
    return [fault for heading, members in old.items() for fault in _faults(heading, members, new.get(heading))]


def _faults(heading, old, new):
    if new is None:
        yield f"{heading} is gone"
        return
    for name, traits in new.items():
        if name not in old and "required" in traits:
            yield f"{heading}: {name} is new and required"
    for name, traits in old.items():
        if name not in new:
            yield f"{heading}: {name} is gone"
            continue
        for trait in traits:
            if trait not in new[name] and not trait.startswith(DEMANDS):
                yield f"{heading}: {name} lost `{trait}`"
        for trait in new[name]:
            if trait not in traits and trait.startswith(DEMANDS):
                yield f"{heading}: {name} gained `{trait}`"
