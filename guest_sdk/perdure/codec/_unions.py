"""The codec for unions. The order of the members in the annotation never matters.

Untagged JSON is read by the first member, by rank, that it matches; a value of any other member is tagged. Matching
inspects only one level, so a recursive union is not searched again at every level. Members that differ only at deeper
levels are tried in order, and none is tried twice on a value that it rejected.
"""

from collections.abc import Callable, Sequence
from typing import Any

from ._core import Codec, Rank, Schema, Traversal
from ._errors import CodecError, TooDeep, UnsupportedType
from ._tags import TYPE, VALUE, build_tagged_schema, get_tag, wrap_in_tag


def _try_member(
    member: Codec, step: Callable[[Any, int, Traversal], Any], subject: Any, depth: int, traversal: Traversal
) -> Any:
    """Run `step` and cache its failure. Without the cache, each level of a recursive union would double the work."""
    key = member, id(subject)
    if key in traversal.cached_failures:
        raise CodecError(*traversal.cached_failures[key][1:])
    try:
        return step(subject, depth, traversal)
    except CodecError as error:
        traversal.cached_failures[key] = subject, error.reason, error.path
        raise


class Union(Codec):
    """A union, or a recursive alias, which is created before its members. `finalize_members` completes it."""

    tag = ""

    def __init__(self, name: str, parts: Sequence[Codec], *, is_alias: bool = False) -> None:
        self.name, self.parts, self._is_alias = name, parts, is_alias

    def finalize_members(self) -> None:
        self._members = sorted(
            self._flatten_members([]), key=lambda member: (member.rank, [p.rank for p in member.parts], member.name)
        )
        if not self._members:
            raise UnsupportedType(f"{self.name} refers only to itself")
        self._by_name: dict[str, Codec] = {}
        self._by_class: dict[type, list[Codec]] = {}
        self._by_kind: dict[type, list[Codec]] = {}
        for member in self._members:
            if self._by_name.setdefault(member.name, member) is not member:
                raise UnsupportedType(f"two members of {self.name} are named {member.name}; rename one")
            for cls in member.classes:
                self._by_class.setdefault(cls, []).append(member)
            for kind in member.kinds:
                self._by_kind.setdefault(kind, []).append(member)
        tags = [member.tag for member in self._members]
        self._members_sharing_tag = {member for member in self._members if tags.count(member.tag) > 1}
        self.classes, self.kinds = tuple(self._by_class), frozenset(self._by_kind)
        self.plain = frozenset().union(*(member.plain for member in self._members))

    @property
    def is_optional(self) -> bool:
        return type(None) in self.classes

    def _flatten_members(self, visited: list[Codec]) -> list[Codec]:
        members: list[Codec] = []
        for part in self.parts:
            if part not in visited:
                visited.append(part)
                members += part._flatten_members(visited) if isinstance(part, Union) else [part]
        return members

    def write(self, value: Any, depth: int, traversal: Traversal) -> Any:
        if type(value) in self.plain:
            return value
        members = self._by_class.get(type(value)) or [m for m in self._members if isinstance(value, m.classes)]
        if len(members) > 1:
            members = [member for member in members if member.accepts_value(value)] or members
        seen_count, errors = len(traversal.seen), []
        for member in members:
            try:
                if len(members) == 1:
                    data = member.write(value, depth, traversal)
                else:
                    data = _try_member(member, member.write, value, depth, traversal)
            except TooDeep:
                raise
            except CodecError as error:
                traversal.truncate_seen(seen_count)
                errors.append(error)
                continue
            if self._needs_no_tag(member, data, traversal):
                return data
            return wrap_in_tag(member.name, data) if member in self._members_sharing_tag else member.add_tag(data)
        raise self._select_error(errors, value)

    def _needs_no_tag(self, member: Codec, data: Any, traversal: Traversal) -> bool:
        if get_tag(data) is not None:
            return False
        candidates = self._by_kind[type(data)]
        if len(candidates) == 1:
            return True
        if member.rank is not Rank.NAMED:
            return not any(candidate.matches_shape(data) for candidate in candidates[: candidates.index(member)])
        # A class's fields can change after a save, so state is tagged even if it is unambiguous now.
        return not (traversal.state or (traversal.exact and member.has_state_form)) and not any(
            candidate is not member and candidate.matches_shape(data) for candidate in candidates
        )

    def read(self, data: Any, depth: int, traversal: Traversal) -> Any:
        if type(data) in self.plain:
            return data
        tag = get_tag(data)
        if tag is None:
            members = self._by_kind.get(type(data), [])
            if len(members) > 1:
                members = self._select_members(members, data)
        elif named := self._by_name.get(tag):
            return named.read(data if tag == named.tag else data[VALUE], depth, traversal)
        else:
            members = self._find_members_for_tag(tag, data[VALUE])
        if len(members) == 1:
            return members[0].read(data, depth, traversal)
        errors = []
        for member in members:
            try:
                return _try_member(member, member.read, data, depth, traversal)
            except TooDeep:
                raise
            except CodecError as error:
                errors.append(error)
        raise self._select_error(errors, data)

    def _find_members_for_tag(self, tag: str, inner: Any) -> list[Codec]:
        members = [member for member in self._members if member.tag == tag]
        if not members:
            members = [m for m in self._by_kind.get(type(inner), []) if m.accepts_tag(tag)]
            if len(members) > 1:
                return self._select_members(members, inner)
        return members

    def _select_members(self, members: list[Codec], data: Any) -> list[Codec]:
        """Return the members to try. If none matches `data`, return those that give the most useful error."""
        matching = [member for member in members if member.matches_shape(data)]
        if len(matching) > 1 and matching[0].rank is Rank.NAMED:
            raise CodecError(
                f"this could be {' or '.join(member.name for member in matching)}; "
                f'say which, as in {{"{TYPE}": "{matching[0].name}", "{VALUE}": ...}}'
            )
        if matching:
            return [member for member in matching if member.rank is matching[0].rank]
        if members[0].rank is Rank.NAMED:
            likely = [member for member in members if member.is_likely_match(data)]
            if len(likely) != 1:
                raise CodecError(f"{self.create_mismatch_error(data)}, which fits none of them")
            return likely
        return [member for member in members if member.rank is members[0].rank]

    def _select_error(self, errors: list[CodecError], found: Any) -> CodecError:
        """Return the error with the longest path, or a general mismatch if none has a path."""
        if len(errors) == 1 or any(error.path for error in errors):
            return max(errors, key=lambda error: len(error.path))
        return self.create_mismatch_error(found)

    def accepts_json_kind(self, data: Any) -> bool:
        return get_tag(data) in self._by_name or any(member.accepts_json_kind(data) for member in self._members)

    def build_schema(self, definitions: dict[str, Schema]) -> Schema:
        if self._is_alias:
            return self.add_definition(definitions, lambda: self._build_definition(definitions))
        return self._build_definition(definitions)

    def _may_need_tag(self, member: Codec) -> bool:
        candidates = [
            candidate for kind in member.kinds for candidate in self._by_kind[kind] if candidate is not member
        ]
        return member.rank is not Rank.PLAIN and any(candidate.rank <= member.rank for candidate in candidates)

    def list_tagged_members(self) -> list[Codec]:
        return list(filter(self._may_need_tag, self._members))

    def _build_definition(self, definitions: dict[str, Schema]) -> Schema:
        options = []
        for member in self._members:
            options.append(schema := member.build_schema(definitions))
            if self._may_need_tag(member):
                options.append(
                    build_tagged_schema(member.name if member in self._members_sharing_tag else member.tag, schema)
                )
        return options[0] if len(options) == 1 else {"anyOf": options}
