"""Several stores as one."""

from collections.abc import Mapping

import numpy as np

from tomlm.core.formats.stores import Store


class JoinedStore(Store):
    """The tensors of each store, with that store's prefix before their names."""

    def __init__(self, stores: Mapping[str, Store]) -> None:
        self._stores = stores
        self._homes = {prefix + name: (store, name) for prefix, store in stores.items() for name in store.headers}
        self.headers = {joined: store.headers[name] for joined, (store, name) in self._homes.items()}

    def read(self, name: str) -> np.ndarray:
        store, own_name = self._homes[name]
        return store.read(own_name)

    def mapped(self) -> Store:
        return JoinedStore({prefix: store.mapped() for prefix, store in self._stores.items()})

    def sample(self, name: str) -> bytes:
        store, own_name = self._homes[name]
        return store.sample(own_name)
