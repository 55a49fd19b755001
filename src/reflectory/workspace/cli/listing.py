"""The command `reflectory methods`."""

import json
from collections.abc import Iterator

from reflectory.methods.base import all_methods
from reflectory.methods.guide import GROUPS, RESTS_ON, evidence

NOT_MEASURED = "Not measured."


def list_methods(as_json: bool) -> str:
    measured = evidence()
    listed = {
        name: {
            "name": name,
            "summary": method.__doc__,
            "paper": method.paper,
            "if_you_have": [group.has for group in GROUPS if name in group.methods],
            "rests_on": RESTS_ON[name],
            "evidence": measured.get(name, NOT_MEASURED),
        }
        for name, method in all_methods().items()
    }

    def lines() -> Iterator[str]:
        for group in GROUPS:
            yield f"\nIf you have {group.has}\n{group.advice}"
            for one in map(listed.__getitem__, group.methods):
                yield f"  {one['name']:<21}{one['summary']}"
                yield f"  {'':<21}{one['evidence']} It rests on {one['rests_on']}."

    return json.dumps([*listed.values()], indent=2) if as_json else "\n".join(lines()).lstrip()
