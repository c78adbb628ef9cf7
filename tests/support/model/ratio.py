"""The replay ratio's balance, in steps."""


class Ratio:
    def __init__(self, settings):
        self.samples_per_insert = settings.get("samples_per_insert")
        self.slack = settings.get("slack")
        self.balance = 0
        self.is_warm = False
        self.is_exact = True  # Not after a kill, which may lose the end of the warm-up as well as samples.

    @property
    def holds_writers(self):
        return bool(self.samples_per_insert) and self.balance > self.slack

    def holds_learners(self, after_steps=0):
        return bool(self.samples_per_insert) and self.balance - after_steps < -self.slack

    def charge(self, appended):
        self.is_warm = True
        self.balance += (self.samples_per_insert or 0) * appended
