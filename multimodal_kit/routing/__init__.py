"""Which adapter runs: plans, attempts and fallbacks, and arbitration."""

from multimodal_kit.routing.arbitration import BestOf
from multimodal_kit.routing.attempts import Attempts
from multimodal_kit.routing.plan import Plan, Step
from multimodal_kit.routing.router import ModalityRouter, Models

__all__ = ["Attempts", "BestOf", "ModalityRouter", "Models", "Plan", "Step"]
