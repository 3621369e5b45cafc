"""One prompt over many inputs."""

from multimodal_kit.agent.batch.job import Job, MapOptions

__all__ = ["Job", "MapOptions"]
