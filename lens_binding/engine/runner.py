"""What a lens keeps between calls, from which it sets up an engine for each."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

from tqdm.auto import tqdm

from lens_binding.engine.batching import Budget
from lens_binding.engine.checks import Checked, check_shortcuts
from lens_binding.engine.circuits import check_wiring
from lens_binding.engine.engine import Engine
from lens_binding.engine.heap import keeping_freed_memory
from lens_binding.engine.ranks import Ranks
from lens_binding.engine.shelf import Shelf
from lens_binding.model.adapter import Adapter
from lens_binding.model.fingerprint import fingerprint
from lens_binding.model.loading import adapt
from lens_binding.model.wiring import Wiring
from lens_binding.store import Store

BAR = "{desc}: {percentage:3.0f}%|{bar}| {elapsed}<{remaining}"
FEWEST_STORED = 64  # tokens. For fewer, fingerprinting the weights is about as slow as the pass.


@dataclass
class Runner:
    model: Any
    memory_gb: float | int | None = None
    batch_size: int | None = None
    shortcuts: bool = True
    progress: bool = True
    store: Store | None = None
    ranks: Ranks = field(default_factory=Ranks)
    _checked: tuple[Any, Checked] | None = field(default=None, init=False)
    _wired_under: Any = field(default=None, init=False)
    _shelf: Shelf | None = field(default=None, init=False)

    @contextmanager
    def engine(self, doing: str, prompts: int) -> Iterator[Engine]:
        adapter = adapt(self.model)  # afresh, since the user may have changed the model
        hidden = not self.progress or self.ranks.index > 0
        with (
            adapter.evaluating(),
            tqdm(
                None, doing, prompts, leave=False, disable=hidden, delay=0.5, bar_format=BAR
            ) as bar,
        ):

            def advance(done: float) -> None:
                bar.update(min(done, prompts - bar.n))  # a batch that is retried counts twice

            budget = Budget(adapter, self.memory_gb, self.batch_size)
            engine = Engine(adapter, self.checked(adapter).kept, budget, advance, self.ranks)
            is_heaped = adapter.device.type == "cpu" and self.shortcuts
            with engine.multiplying(), keeping_freed_memory() if is_heaped else nullcontext():
                yield engine

    @contextmanager
    def wired(self, doing: str, prompts: int) -> Iterator[tuple[Engine, Wiring]]:
        with self.engine(doing, prompts) as engine:
            adapter, wiring = engine.adapter, Wiring(engine.adapter)
            if adapter.has_user_hooks() or self._wired_under != adapter.settings():
                check_wiring(engine.alone(), wiring)
                self._wired_under = None if adapter.has_user_hooks() else adapter.settings()
            yield engine, wiring

    def checked(self, adapter: Adapter) -> Checked:
        if not self.shortcuts:
            return Checked.none("switched off")
        if adapter.has_user_hooks():
            return Checked.none("the model has hooks of the user's")
        if self._checked is None or self._checked[0] != adapter.settings():
            self._checked = adapter.settings(), check_shortcuts(adapter)
        return self._checked[1]

    def shelf(self, adapter: Adapter, tokens: int) -> Shelf | None:
        """Where a capture of so many tokens is kept, if anywhere."""
        if not (self.store and self.store.cap and self.shortcuts and tokens >= FEWEST_STORED):
            return None
        if (model := fingerprint(adapter)) is None:
            return None
        if self._shelf is None or self._shelf.model != model:
            self._shelf = Shelf(self.store, model)
        return self._shelf
