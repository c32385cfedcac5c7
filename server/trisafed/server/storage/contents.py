"""What run.db says that a run consists of, at one instant."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any, Self

from pydantic import Field, TypeAdapter

from trisafed.common.layout import LAYOUT, Layout
from trisafed.common.settings import Settings
from trisafed.server.rules.facts import Fact, RoundClosed, Update
from trisafed.server.rules.state import State
from trisafed.server.storage.database import Database
from trisafed.server.storage.folder import Folder
from trisafed.server.storage.migration import upgraded_record, upgraded_state
from trisafed.server.storage.model_files import ModelFiles
from trisafed.server.storage.stored_settings import stored_settings

FACT: TypeAdapter[Fact] = TypeAdapter(Annotated[Fact, Field(discriminator="kind")])
STATE = TypeAdapter(State)


def stored_layout(database: Database) -> Layout | None:
    stored = database.get("layout")
    return None if stored is None else LAYOUT.validate_python(stored)


@dataclass(frozen=True)
class Contents:
    settings: Settings
    layout: Layout
    files: ModelFiles
    snapshot_state: dict[str, Any]
    facts: tuple[Fact, ...]  # since the snapshot

    @classmethod
    def read(cls, folder: Folder, database: Database, with_journal: bool = True) -> Self | None:
        """Call it in a transaction. A run that has no model yet has no contents."""
        if (layout := stored_layout(database)) is None:
            return None
        records = map(upgraded_record, database.facts() if with_journal else ())
        return cls(
            stored_settings(database),
            layout,
            ModelFiles.read(folder.models, database),
            upgraded_state(database.get("snapshot")["state"]),
            tuple(map(FACT.validate_python, records)),
        )

    def first_state(self) -> State:
        return STATE.validate_python(self.snapshot_state)

    def last_state(self) -> State:
        state = self.first_state()
        for fact in self.facts:
            state.apply(fact)
        return state

    def rounds(self) -> Iterator[tuple[RoundClosed | None, list[Update]]]:
        """The rounds since the snapshot with their updates, and last the open one, as None."""
        updates = [update for _, update in self.first_state().buffer]
        for fact in self.facts:
            if isinstance(fact, Update):
                updates.append(fact)
            elif isinstance(fact, RoundClosed):
                yield fact, updates
                updates = []
        yield None, updates

    def uploads(self) -> list[Update]:
        return [update for _, updates in self.rounds() for update in updates]
