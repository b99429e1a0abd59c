from core.testing import Conformance
from hooktrain_oom import Backoff


class TestConformance(Conformance):
    def plugin(self):
        return Backoff()
