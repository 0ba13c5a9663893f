"""A decoder's scheduler, with no vLLM or sidecar."""

from kvlink_connector.identity.absent_media import AbsentMedia
from kvlink_connector.identity.adapters import Adapters
from kvlink_connector.load.claims import Claims
from kvlink_connector.load.scheduler import LoadScheduler
from kvlink_connector.stock import Stock
from rig.cores import Outlet

IMAGE = 9  # The placeholder's token.


class Decoder(LoadScheduler):
    def __init__(self, stock_peers=False, **traits):
        self.outlet, self.absent, self.counted = Outlet(), AbsentMedia([IMAGE]), []
        self.claims, self.counts = Claims(self.outlet), self.outlet.tally
        self.claims.decoder = "D"
        parts = self.claims, Adapters({}, str), self.absent, Stock(stock_peers), self.counts
        super().__init__(*parts, **traits)

    def admit(self, request, stock_count=3):
        return super().admit(request, lambda params: self.counted.append(params) or stock_count)

    def loads(self, request_id="r", cached=0):
        return self.tokens_to_load(request_id, cached, lambda: "as vLLM counts")

    def step(self, reads=None, computing=False, paused=False):
        return self.take_orders(reads or {}, computing, paused, now=100)

    @property
    def outcomes(self):
        return [event.notice.report.outcome for event in self.outlet.urgent]
