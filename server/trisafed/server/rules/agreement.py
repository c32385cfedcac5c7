"""When the sites that have described their data are enough to fix its meaning for good."""

from trisafed.common.data.schema import NotEnoughData, Schema, SiteSummary, agree
from trisafed.common.errors import Refused, TrisaFedError
from trisafed.common.settings import Settings

# Sites that are started together should all have a say, even without --min-clients.
_SETTLE_SECONDS = 10
_SERVER = "the server's evaluation data"  # no client can have this name


class Agreement:
    def __init__(self, settings: Settings, own: SiteSummary | None) -> None:
        self._data, self._needed = settings.data, settings.schedule.min_clients
        self._sites = {_SERVER: own} if own else {}
        self._last_news = 0.0
        self._lack = ""

    @property
    def names(self) -> set[str]:
        return self._sites.keys() - {_SERVER}

    def add(self, name: str, summary: SiteSummary, now: float) -> None:
        if name not in self._sites:
            self._last_news = now
        sites = self._sites | {name: summary}
        try:
            agree(sites, self._data.classes, self._data.task)
        except NotEnoughData as lack:
            self._lack = str(lack)
        except TrisaFedError as conflict:
            raise Refused(str(conflict)) from conflict
        else:
            self._lack = ""
        self._sites = sites

    def awaiting(self, others: set[str], now: float) -> str | None:
        """`others` are clients that joined without describing their data."""
        count = len(self.names | others)
        if count < self._needed or not self.names:
            return f"sites to describe their data: {count} of {self._needed} have"
        if self._lack:
            return f"more data: {self._lack}"
        if self._needed == 1 and now < self._last_news + _SETTLE_SECONDS:
            return "other sites, for a few seconds, before classes and columns are fixed"
        return None

    def schema(self) -> Schema:
        return agree(self._sites, self._data.classes, self._data.task)
