"""The recent output items of /v1/responses, which a client may name by an `item_reference` in place of sending them."""

import collections
import hashlib
import json
import threading

from engine.api.json_response import Json

MOST_BYTES = 32 << 20  # Of all tenants' items, as JSON.
ITEM_OVERHEAD = 200  # Bytes that an item takes besides.


class ItemStore:
    """Any thread may use it. When it is full, the API key that has most loses its least recently used item."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._by_key = collections.defaultdict[str, collections.OrderedDict[bytes, bytes]](collections.OrderedDict)
        self._sizes = collections.Counter[str]()

    def put(self, key: str, name: bytes, data: bytes) -> None:
        with self._lock:
            items = self._by_key[key]
            self._sizes[key] += len(data) - len(items[name]) if name in items else len(data) + ITEM_OVERHEAD
            items[name] = data
            while self._sizes.total() > MOST_BYTES:
                ((largest, _),) = self._sizes.most_common(1)
                _, forgotten = self._by_key[largest].popitem(last=False)
                self._sizes[largest] -= len(forgotten) + ITEM_OVERHEAD

    def get(self, key: str, name: bytes) -> bytes | None:
        with self._lock:
            items = self._by_key[key]
            if name in items:
                items.move_to_end(name)
            return items.get(name)


class TenantItems:
    """One tenant's view of the store. Another's items are as unknown to it as those that never were."""

    def __init__(self, store: ItemStore, key: str, salt: str | None) -> None:
        self._store = store
        self._key = key
        self._salt = salt or ""

    def remember(self, item: Json) -> None:
        self._store.put(self._key, self._name(item["id"]), json.dumps(item).encode())

    def recall(self, identity: str) -> bytes | None:
        """The item's JSON."""
        return self._store.get(self._key, self._name(identity))

    def _name(self, identity: str) -> bytes:
        return hashlib.sha256(ascii((self._salt, identity)).encode()).digest()
