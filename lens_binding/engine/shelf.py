"""One model's activations in the store: which shard holds a prompt, and whether it is whole.

A shard is one batch. Its tensors are named by site, and its metadata lists the prompts by hash.
"""

import json
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

import safetensors
import safetensors.torch
import torch
import xxhash
from torch import Tensor

from lens_binding.engine.placement import Token
from lens_binding.stimuli.prompt import Prompt
from lens_binding.store import Store

DAMAGE = (OSError, KeyError, TypeError, ValueError, RuntimeError, safetensors.SafetensorError)
LOOKING = 0.05  # the most of its time that a long run spends listing the folder

Key = tuple[str, int]
"""A hash of a prompt and its chosen tokens, and how many those are."""


def key_of(prompt: Prompt, chosen: Sequence[Token]) -> Key:
    content = repr((prompt.ids, [token.position for token in chosen]))
    return xxhash.xxh3_128_hexdigest(content.encode()), len(chosen)


class Shelf:
    def __init__(self, store: Store, model: str) -> None:
        self.store, self.model = store, model
        self.headers: dict[str, Mapping[str, str]] = {}
        self.holders: dict[Key, list[str]] = defaultdict(list)
        self.next_look = 0.0

    def put(self, keys: Sequence[Key], by_site: Mapping[str, Tensor]) -> None:
        """Each tensor has these keys' tokens, one key after another."""
        tensors = {site: values.cpu().contiguous() for site, values in by_site.items()}
        listed = json.dumps(keys)
        header = {site: _checksum(listed, site, values) for site, values in tensors.items()}
        header["keys"] = listed
        if shard := self.store.write(self.model, safetensors.torch.save(tensors, header)):
            self._index(shard, header)

    def get(
        self, keys: Sequence[Key], sites: Sequence[str]
    ) -> Iterator[dict[Key, dict[str, Tensor]]]:
        """Shard by shard, those of the keys that are stored at all of these sites."""
        if time.monotonic() >= self.next_look:
            self._look()
        wanted = set(keys)
        for shard in dict.fromkeys(shard for key in keys for shard in self.holders.get(key, ())):
            header = self.headers[shard]
            if set(sites) <= set(header) and wanted.intersection(_keys(header)):
                found = {key: own for key, own in self._read(shard, sites).items() if key in wanted}
                wanted -= set(found)
                yield found

    def _look(self) -> None:
        """Index the shards that have appeared, whichever run wrote them."""
        start, present = time.monotonic(), self.store.shards(self.model)
        self.next_look = start + (time.monotonic() - start) / LOOKING
        if len(self.headers) > 2 * len(present):  # most have been trimmed away
            self.headers.clear()
            self.holders.clear()
        for shard in sorted(present - self.headers.keys()):
            try:
                with safetensors.safe_open(self.store.folder / self.model / shard, "pt") as file:
                    self._index(shard, file.metadata())
            except DAMAGE:
                self._forget(shard)

    def _index(self, shard: str, header: Mapping[str, str]) -> None:
        self.headers[shard] = header
        for key in _keys(header):
            self.holders[key].append(shard)

    def _read(self, shard: str, sites: Sequence[str]) -> dict[Key, dict[str, Tensor]]:
        header, keys = self.headers[shard], _keys(self.headers[shard])
        with suppress(*DAMAGE):
            tensors = safetensors.torch.load(self.store.read(self.model, shard))
            if all(_checksum(header["keys"], s, tensors[s]) == header[s] for s in sites):
                rows = zip(*(tensors[s].split([n for _, n in keys]) for s in sites), strict=True)
                return {
                    key: dict(zip(sites, row, strict=True))
                    for key, row in zip(keys, rows, strict=True)
                }
        self._forget(shard)
        return {}

    def _forget(self, shard: str) -> None:
        self.headers[shard] = {}
        self.store.discard(self.model, shard)


def _keys(header: Mapping[str, str]) -> list[Key]:
    return [(digest, count) for digest, count in json.loads(header["keys"])]


def _checksum(keys: str, site: str, values: Tensor) -> str:
    digest = xxhash.xxh3_128(repr((keys, site, values.dtype, values.shape)).encode())
    digest.update(values.flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()
