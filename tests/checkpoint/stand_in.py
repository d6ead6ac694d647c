"""A calibrator that runs no model, so that tests can choose what calibration finds."""

import re
import zlib
from collections import defaultdict

import numpy as np

import ferrule
from ferrule.checkpoint.conversion import calibrated
from ferrule.checkpoint.files.io import Buffers
from ferrule.checkpoint.model.families import fused_group
from ferrule.checkpoint.model.tiles import Tile
from ferrule.checkpoint.model.values import read_values


def input_amax(name):
    """Unlike for every weight, so that one with another's scale shows."""
    return 1 + zlib.crc32(name.encode()) % 1000 / 10


def cache_amax(layer):
    return 7.0 + layer, 3.0 + layer


def values_of(weight):
    tiles = (Tile(m, range(weight.rows), range(weight.columns)) for m in range(weight.matrices))
    return np.stack([read_values(weight, tile, Buffers()).to_float32() for tile in tiles])


class StandIn:
    text_digest, warnings = None, ()
    #: Patterns of weights that see too few tokens, and that see none.
    rare = idle = "$^"
    #: The size of the noise that it adds to each weight, relative to the weight's.
    drift = 0.01
    input_amax, cache_amax = staticmethod(input_amax), staticmethod(cache_amax)

    def __init__(self, monkeypatch):
        self.made, self.calls = {}, []
        monkeypatch.setattr(calibrated, "_calibrator", self.create)

    def create(self, model, calibration):
        self.calibration = calibration
        return self

    def cost(self, name):
        """Later layers cost more."""
        return 10.0 ** int(re.search(r"\d+", name)[0])

    def before_group(self, number):
        """A moment at which a test can interrupt."""

    def costs(self, steps, store, progress):
        self.calls.append("costs")
        names = [step.source.name for step in steps if step.target.format]
        return {name: self.cost(name) for name in names if not re.search(self.idle, name)}

    def run(self, steps, store, progress):
        self.calls.append("run")
        groups, reasons = defaultdict(list), {}
        for step in steps:
            name = step.source.name
            if step.target.format and not re.search(self.idle, name):
                store.put_input_amax(name, self.input_amax(name))
                if re.search(self.rare, name):
                    reasons[name] = "it saw too few tokens"
                else:
                    groups[fused_group(step.source.module)].append(step)
        for layer in range(4):
            store.put_cache_amax(layer, *self.cache_amax(layer))
        for number, group in enumerate(groups.values()):
            self.before_group(number)
            progress(number, len(groups))
            if not all(store.has_weight(step.source.name) for step in group):
                self._calibrate(group, store)
        return reasons

    def _calibrate(self, group, store):
        moved = []
        for step in group:
            values = values_of(step.source).reshape(step.source.shape)
            noise = np.random.default_rng(0).standard_normal(values.shape, np.float32)
            moved.append(values + noise * np.float32(self.drift * values.std()))
        amax = 1.5 * max(float(abs(values).max()) for values in moved)
        for step, values in zip(group, moved, strict=True):
            shares = step.shares_scale or step.target.global_scale
            q = ferrule.quantize(values, step.recipe, amax=amax if shares else None)
            self.made[step.source.name] = q
            store.put_weight(step.source.name, q)
