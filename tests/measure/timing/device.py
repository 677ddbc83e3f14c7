from fused.measure.timing.timer import wall_clock


class Device:
    """A clock that counts queued work only once it has been waited for."""

    now = queued = 0.0

    def launch(self, seconds):
        self.queued += seconds

    def synchronize(self):
        self.now, self.queued = self.now + self.queued, 0.0

    def stopwatch(self, _=None):
        return wall_clock(self.synchronize, lambda: self.now)
