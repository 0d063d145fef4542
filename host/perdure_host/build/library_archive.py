"""Stores the files of an app's libraries in a custom section of its component.

componentize-py fails if the guest's memory exceeds 128 MiB at the end of the build. So the guest archives only the
standard library and the app, and the host adds these files when it fetches that archive.
"""

import io
import zipfile
from collections.abc import Mapping

from perdure_host.build.extensions.binary import append_custom_section, find_custom_section

_SECTION_NAME = "perdure:bundle"


def _write_member(archive: zipfile.ZipFile, name: str, content: bytes) -> None:
    archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED, compresslevel=1)


def append_library_archive(component: bytes, files: Mapping[str, bytes]) -> bytes:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name in sorted(files):
            _write_member(archive, name, files[name])
    return append_custom_section(component, _SECTION_NAME, buffer.getvalue())


def merge_library_archive(component: bytes, guest_archive: bytes) -> bytes:
    """Return a zip with the members of `guest_archive`, and those of the component's section if it has one."""
    if (library_archive := find_custom_section(component, _SECTION_NAME)) is None:
        return guest_archive
    buffer = io.BytesIO(library_archive)
    with zipfile.ZipFile(buffer, "a") as merged, zipfile.ZipFile(io.BytesIO(guest_archive)) as guest_files:
        for name in guest_files.namelist():
            _write_member(merged, name, guest_files.read(name))
    return buffer.getvalue()
