"""When the sites that have described their data are enough to fix its meaning for good."""

from trisafed.common.data.schema import NotEnoughData, Schema, SiteSummary, agree
from trisafed.common.errors import Refused, TrisaFedError
from trisafed.common.settings import Settings

# Sites that are started together should all have a say, even without --min-clients.
_SETTLE_SECONDS = 10
_GONE_SECONDS = 10  # a site that waits asks again at least every 2
_SERVER = "the server's evaluation data"  # no client can have this name


class Agreement:
    def __init__(self, settings: Settings, own: SiteSummary | None) -> None:
        self._data, self._needed = settings.data, settings.schedule.min_clients
        self._sites = {_SERVER: own} if own else {}
        self._heard: dict[str, float] = {}
        self._last_news = 0.0
        self._lack = ""

    @property
    def names(self) -> set[str]:
        return self._sites.keys() - {_SERVER}

    def add(self, name: str, summary: SiteSummary, now: float) -> None:
        if name not in self._sites:
            self._last_news = now
        self._heard[name] = now
        try:
            self._adopt(self._sites | {name: summary})
        except Refused:  # a site that came with the wrong file and left must not shut others out
            gone = {site for site in self.names if now > self._heard[site] + _GONE_SECONDS}
            if not gone:
                raise
            self._adopt({n: s for n, s in self._sites.items() if n not in gone} | {name: summary})

    def _adopt(self, sites: dict[str, SiteSummary]) -> None:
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
