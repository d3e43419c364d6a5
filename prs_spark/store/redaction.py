"""Replacing withdrawn sample IDs in stored text, where they occur as file names or in messages.

Datasets keep only hashes of those IDs, so each substring that could be an ID is hashed and looked up.
"""

import hashlib
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cache
from typing import Any

from prs_spark.store.manifest import DatasetManifest
from prs_spark.store.provenance import GENOTYPE_EXTENSION_PATTERN, is_dataset_input
from prs_spark.store.snapshot import DatasetSnapshot

PLACEHOLDER = "<withdrawn>"

_TOKEN_PATTERN = re.compile(r"[^\W\d_]+|\d+|\S")
_MAX_ID_LENGTH = 64
_MIN_DISTINCTIVE_LENGTH = 4  # a shorter number or word is more likely a count or part of a sentence
# Keys whose values never derive from a sample ID, or must stay exact.
_VERBATIM_KEYS = {"time", "started", "versions", "prs_spark", "spark", "stamp", "digest", "run_records"}


def hash_id(text: str) -> int:
    """Return the stored hash of the FID or IID `text`: 8 bytes of BLAKE2b, as a signed integer."""
    digest = hashlib.blake2b(text.encode(errors="surrogateescape"), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)


class SampleIdRedactor:
    """Replaces the IIDs that have one of `iid_hashes` by PLACEHOLDER."""

    def __init__(self, iid_hashes: Iterable[int]) -> None:
        self.iid_hashes = frozenset(iid_hashes)
        self._redact_cached_component = cache(self._redact_component)

    @staticmethod
    def from_dataset(dataset: DatasetSnapshot) -> "SampleIdRedactor":
        """Return the redactor of the samples that were withdrawn from `dataset`."""
        return SampleIdRedactor(
            dataset.read("withdrawn")["iid_hash"] if "withdrawn" in dataset.manifest.live else ()
        )

    def redact_text(self, text: str) -> str:
        """Return `text` with each withdrawn ID replaced by `PLACEHOLDER`."""
        is_path = "/" in text or GENOTYPE_EXTENSION_PATTERN.search(text) is not None
        return "/".join(self._redact_cached_component(component, is_path) for component in text.split("/"))

    def redact_json(self, value: Any) -> Any:
        """Return the decoded JSON `value` with its strings, and its keys that are paths, redacted."""
        if not self.iid_hashes:
            return value
        if isinstance(value, str):
            return self.redact_text(value)
        if isinstance(value, list | tuple):
            return [self.redact_json(item) for item in value]
        if not isinstance(value, dict):
            return value
        return {
            self.redact_text(key) if "/" in str(key) else key: (
                item if key in _VERBATIM_KEYS else self.redact_json(item)
            )
            for key, item in value.items()
        }

    def redact_manifest(self, manifest: DatasetManifest) -> DatasetManifest:
        """Return `manifest` redacted, except for the values that later commands compute from or open."""
        if not self.iid_hashes:
            return manifest
        provenance = self.redact_json(manifest.provenance)
        provenance["inputs"] = [
            entry if is_dataset_input(entry) else self.redact_json(entry)
            for entry in manifest.provenance["inputs"]
        ]
        provenance["steps"] = [
            re.sub(r"\[.*\]", lambda batch_match: self.redact_text(batch_match[0]), step_fingerprint)
            for step_fingerprint in manifest.provenance["steps"]
        ]
        metadata = dict(manifest.details)
        if "problems" in metadata:
            metadata["problems"] = self.redact_json(metadata["problems"])
        if manifest.kind == "ancestry":
            metadata["reference"] = [
                self.redact_text(path) if GENOTYPE_EXTENSION_PATTERN.search(path) else path
                for path in metadata["reference"]
            ]
        summary = self.redact_json(manifest.summary)
        return replace(manifest, details=metadata, summary=summary, provenance=provenance)

    def _redact_component(self, component: str, is_path: bool) -> str:
        """Redact `component`, a text without slashes. `is_path` is whether it comes from a file path."""
        segments = []
        position = 0
        for start, stop in _find_candidate_spans(component):
            is_withdrawn = start >= position and hash_id(component[start:stop]) in self.iid_hashes
            if is_withdrawn and _is_plausible_id(component, start, stop, is_path):
                segments += [component[position:start], PLACEHOLDER]
                position = stop
        return "".join([*segments, component[position:]])


def _find_candidate_spans(text: str) -> Iterator[tuple[int, int]]:
    """Yield the spans of consecutive tokens of `text` with at most one space: by start, longest first."""
    token_spans = [
        token.span() for token in _TOKEN_PATTERN.finditer(text.replace(PLACEHOLDER, " " * len(PLACEHOLDER)))
    ]
    for index, (start, _) in enumerate(token_spans):
        stops = []
        for _, stop in token_spans[index : index + _MAX_ID_LENGTH]:
            if stop - start > _MAX_ID_LENGTH or text.count(" ", start, stop) > 1:
                break
            stops.append(stop)
        yield from ((start, stop) for stop in reversed(stops))


def _is_plausible_id(text: str, start: int, stop: int, is_path: bool) -> bool:
    """Return whether `text[start:stop]`, which equals a withdrawn ID, is used as an ID there."""
    candidate = text[start:stop]
    is_whole_word = not (text[max(start - 1, 0) : start].isalnum() or text[stop : stop + 1].isalnum())
    if len(candidate) >= _MIN_DISTINCTIVE_LENGTH:
        return is_whole_word or is_path
    is_file_name = GENOTYPE_EXTENSION_PATTERN.search(re.split(r"\s", text[stop:], maxsplit=1)[0]) is not None
    is_bracketed = text[start - 1 : start] + text[stop : stop + 1] == "[]"  # a pipeline's batch
    return is_whole_word and (
        is_file_name or is_bracketed or not (candidate.isdigit() or candidate.isalpha())
    )
