"""The agent that this instance runs. One instance holds at most one."""

from typing import TYPE_CHECKING

from perdure._introspection.object_graph import ObjectGraphSnapshot

if TYPE_CHECKING:
    from perdure.definitions.definition import Definition

is_sealed = False
"""False while the app's module-level code runs at build time, when no host is available."""

instance: object | None = None
definition: Definition | None = None


def capture_fields() -> ObjectGraphSnapshot:
    """Capture the agent's attributes, for comparison with a later capture through `find_difference`.

    Transient fields are excluded. Writes to a database field count as changes.
    """
    if definition is None or instance is None:
        return ObjectGraphSnapshot({})
    return ObjectGraphSnapshot({"self": definition.get_persistent_attributes(instance)})
