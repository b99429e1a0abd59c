"""Sweeps. These names are public, and are all that a custom strategy or launcher needs."""

from core.sweep.driver import Sweep as Sweep
from core.sweep.launchers import Launcher as Launcher, Slot as Slot
from core.sweep.trial import Outcome as Outcome, Point as Point, Trial as Trial
