"""Which adapter runs: plans, attempts and fallbacks, and arbitration."""

from multimodal_kit.routing._fallback import FallbackChain
from multimodal_kit.routing.arbitration import BestOf
from multimodal_kit.routing.router import ModalityRouter, Models, Plan, Step

__all__ = ["BestOf", "FallbackChain", "ModalityRouter", "Models", "Plan", "Step"]
