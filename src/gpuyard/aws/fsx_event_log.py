"""Recognises the lines of FSx's data repository event log which mean that a file may not be in S3.

The codes and messages are those of "Data repository event logs" in the FSx for Lustre guide.
"""

from __future__ import annotations

import re

_HARMLESS = (
    # Imports, whose messages quote a key that can hold any word.
    r"S3Import\w+|NoDiskSpace|Failed to (?:import S3|list S3|delete local|update local|create local)",
    # A file that was being written. The export task runs when nothing can write, and fails unless it gets the file.
    r"S3ExportResourceBusy",
    r"Failed to export file because (?:it is being used by another process|(?:the )?file is in use)",
    # A file outside every data repository association, which is what /fsx/scratch is for.
    r"S3ExportLocalObjectNotMatchDra|Export skipped: local file does not belong to a data repository",
    # The report of someone's own task.
    r"S3CompletionReport\w+|Failed to upload data repository task completion report",
)
_FAILURE = r"S3Export\w+|InternalAutoExportError|Failed to export|Export skipped|Automatic export"
# A message comes before the key that it quotes, so the first match is FSx's own wording.
_KNOWN = re.compile(f"(?P<harmless>{'|'.join(_HARMLESS)})|{_FAILURE}")
_EXPORT_OUTSIDE_A_PATH = re.compile(r"(?<![\w/.-])export(?:s|ed|ing)?(?![\w/-])", re.IGNORECASE)


def is_export_failure(line: str) -> bool:
    if known := _KNOWN.search(line):
        return known["harmless"] is None
    # An unknown message counts as a failure if it mentions exporting, because that errs towards keeping the data.
    return _EXPORT_OUTSIDE_A_PATH.search(line) is not None
