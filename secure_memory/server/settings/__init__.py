"""How an installation is set up: one TOML file, under the environment, under flags."""

from secure_memory.server.settings.model import Allowance, Settings
from secure_memory.server.settings.reading import secret
from secure_memory.server.settings.sources import PREFIX, Sources

__all__ = ["PREFIX", "Allowance", "Settings", "Sources", "secret"]
